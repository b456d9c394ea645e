"""The peer for quantized distillation: padded batches, full logits, and weights rounded in every pass."""

from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from benchmarks.cases import GAMMA, GROUP_SIZE
from benchmarks.peers import Stopwatch, padded_batches, peer_parser, read_examples, training_arguments
from tests.support.plain_compression import layers_of, plain_quantize
from tuneyard.trainer.objectives.distill import divergence


class Rounded(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> Any:
        return plain_quantize(weight, "int2", GROUP_SIZE)


def main() -> None:
    options = peer_parser().parse_args()
    workload, folder = options.workload, options.inputs / "model"
    arguments = TrainingArguments(
        **training_arguments(workload, options.output), **padded_batches(workload, int(options.batch))
    )
    dtype = torch.bfloat16 if workload.on_gpu else torch.float32
    student, teacher = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for _ in range(2))
    teacher.to(arguments.device)
    for layer in layers_of(student).values():
        parametrize.register_parametrization(layer, "weight", Rounded())
    stopwatch = Stopwatch(options.output)
    student.register_forward_pre_hook(stopwatch.count, with_kwargs=True)

    class Distiller(Trainer):
        def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
            labels = inputs.pop("labels")[:, 1:].flatten()
            with torch.no_grad():
                taught = teacher(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
            logits = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1).float()
            return divergence(logits, labels, taught, kind="cakld", gamma=GAMMA)[labels >= 0].mean()

    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(folder))
    Distiller(student, arguments, collator, read_examples(options.inputs), callbacks=[stopwatch]).train()


if __name__ == "__main__":
    main()
