"""The peer: TRL's SFTTrainer. On a GPU it has Liger's kernels and ZeRO-2. Run by `benchmarks.speed`."""

import json
import os
import socket
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.workloads import STEPS, WORKLOADS, Workload
from tuneyard.trainer.modeling.attention import Options, Packing, plain_kernel
from tuneyard.trainer.modeling.kernels import torch_kernel


def packed_attention(_module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any) -> tuple[Any, None]:
    """Lends the peer our attention kernel, so that its packing needs neither flash-attn nor a dense mask."""
    boundaries = options["cu_seq_lens_q"]
    lengths = boundaries if query.is_cuda else boundaries.unique().diff()  # Only the plain kernel reads them.
    kernel = torch_kernel if query.is_cuda else plain_kernel
    packing = Packing(boundaries, options["max_length_q"], lengths)
    parts = (part[0].transpose(0, 1) for part in (query, key, value))
    return kernel(*parts, packing, Options(options["scaling"]))[None], None


class Stopwatch(TrainerCallback):
    """Writes a row per step, in the form of our `metrics.jsonl`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        row = {"tokens": self.tokens}
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            row["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        with self.path.open("a") as file:
            file.write(json.dumps(row | {"time": time.time()}) + "\n")
        self.tokens = 0


def batching(workload: Workload, setting: str, dataset: Dataset) -> dict[str, Any]:
    """Steps of as near as possible the same number of tokens as ours."""
    if setting != "packed":
        size = int(setting)
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": workload.examples_per_step // size}
    step_tokens = workload.examples_per_step * statistics.mean(map(len, dataset["input_ids"]))
    return {
        "packing": True,
        "padding_free": True,
        "per_device_train_batch_size": workload.micro_batch_tokens // workload.longest,
        "gradient_accumulation_steps": round(step_tokens / workload.micro_batch_tokens),
    }


def on_gpu() -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    from_arguments = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    deepspeed = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}} | dict.fromkeys(from_arguments, "auto")
    return {"use_liger_kernel": True, "deepspeed": deepspeed}


def main(workload: Workload, setting: str, inputs: Path, output: Path) -> None:
    AttentionInterface.register("packed", packed_attention)
    dataset = Dataset.from_list([json.loads(line) for line in (inputs / "train.jsonl").read_text().splitlines()])
    config = SFTConfig(
        output_dir=str(output),
        max_steps=STEPS,
        max_length=workload.longest,
        pad_to_multiple_of=None,
        bf16=workload.on_gpu,
        use_cpu=not workload.on_gpu,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **batching(workload, setting, dataset),
        **on_gpu() if workload.on_gpu else {},
    )
    attention = "packed" if setting == "packed" else "sdpa"
    stopwatch = Stopwatch(output / "metrics.jsonl")

    class CountingTrainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            mask = inputs.get("attention_mask")
            stopwatch.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            return super().training_step(model, inputs, *rest)

    CountingTrainer(
        model=AutoModelForCausalLM.from_pretrained(inputs / "model", attn_implementation=attention),
        processing_class=AutoTokenizer.from_pretrained(inputs / "model"),
        args=config,
        train_dataset=dataset,
        callbacks=[stopwatch],
    ).train()


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
