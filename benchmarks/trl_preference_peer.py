"""The peer: TRL's DPOTrainer and KTOTrainer, with a precomputed reference. Run by `benchmarks.preferences`."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import Stopwatch, padded_batches, read_examples, training_arguments
from benchmarks.preferences import REFERENCE_TIMES
from benchmarks.trl_peer import require_liger
from benchmarks.workloads import Workload
from tuneyard.trainer.runtime.libraries import import_bitsandbytes


def main() -> None:
    import_bitsandbytes()
    import trl

    parser = argparse.ArgumentParser()
    parser.add_argument("loss", choices=["dpo", "kto"])
    parser.add_argument("workload", type=lambda text: Workload(**json.loads(text)))
    parser.add_argument("batch", type=int)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    workload, name = options.workload, options.loss.upper()

    class Timed(getattr(trl, f"{name}Trainer")):
        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            began, dataset = time.time(), super()._precompute_ref_logps(*arguments)
            (options.output / REFERENCE_TIMES).write_text(json.dumps([began, time.time()]))
            return dataset

    config = getattr(trl, f"{name}Config")(
        max_length=None,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        precompute_ref_log_probs=True,
        train_sampling_strategy="sequential",
        use_liger_kernel=workload.on_gpu,
        **training_arguments(workload, options.output),
        **padded_batches(workload, options.batch),
    )
    folder, dtype = options.inputs / "model", torch.bfloat16 if workload.on_gpu else torch.float32
    trainer = Timed(
        model=AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to("cuda" if workload.on_gpu else "cpu"),
        processing_class=AutoTokenizer.from_pretrained(folder),
        args=config,
        train_dataset=read_examples(options.inputs),
        callbacks=[Stopwatch(options.output)],
    )
    if workload.on_gpu:
        trainer.model.register_forward_pre_hook(require_liger)
    trainer.train()


if __name__ == "__main__":
    main()
