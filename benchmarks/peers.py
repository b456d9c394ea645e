"""What the peers share: their arguments, their data, and a clock that writes rows as our trainer does."""

import argparse
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.workloads import STEPS, WORKLOADS, Workload
from tuneyard.trainer.metrics.throughput import peak_memory_bytes


def peer_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", type=WORKLOADS.__getitem__)
    parser.add_argument("batch")
    parser.add_argument("inputs", type=Path)
    parser.add_argument("output", type=Path)
    return parser


def read_examples(inputs: Path) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in (inputs / "train.jsonl").read_text().splitlines()])


class Stopwatch(TrainerCallback):
    def __init__(self, output: Path) -> None:
        self.path = output / "metrics.jsonl"
        self.tokens = 0
        self.others: dict[str, float] = {}  # Further figures of the step in hand.

    def count(self, _model: Any, _arguments: Any, inputs: dict[str, Any]) -> None:
        """As a hook before the model's forward pass. The count stays on the device until the step ends."""
        mask = inputs.get("attention_mask")
        self.tokens += inputs["input_ids"].numel() if mask is None else mask.sum()

    def on_step_end(self, arguments: Any, *_: Any, **__: Any) -> None:
        if arguments.device.type == "cuda":
            torch.cuda.synchronize()
        row = {"kind": "train", "tokens": int(self.tokens), "peak_memory_bytes": peak_memory_bytes(arguments.device)}
        with self.path.open("a") as file:
            file.write(json.dumps(row | self.others | {"time": time.time()}) + "\n")
        self.tokens = 0


def padded_batches(workload: Workload, size: int) -> dict[str, Any]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": workload.examples_per_step // size}


def training_arguments(workload: Workload, output: Path, zero_stage: int = 2) -> dict[str, Any]:
    """For transformers' Trainer. On a GPU it runs under DeepSpeed, as ours does."""
    arguments: dict[str, Any] = {
        "output_dir": str(output),
        "max_steps": STEPS,
        "bf16": workload.on_gpu,
        "use_cpu": not workload.on_gpu,
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if workload.on_gpu:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which can halve a peer's speed.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        from_arguments = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        # Otherwise the GPU idles while each step's batches are collated, and each loss is read back for a check.
        arguments |= {"dataloader_num_workers": 2, "logging_nan_inf_filter": False}
        deepspeed = {"bf16": {"enabled": True}, "zero_optimization": {"stage": zero_stage}}
        arguments["deepspeed"] = deepspeed | dict.fromkeys(from_arguments, "auto")
    return arguments
