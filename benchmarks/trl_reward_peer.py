"""The peer: TRL's GRPOTrainer, with the same loss and reward. Run by `benchmarks.rewards`."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rapidfuzz import fuzz
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import Stopwatch, read_examples, training_arguments
from benchmarks.rewards import GROUP_SIZE, SIZES
from benchmarks.workloads import Workload
from tuneyard.trainer.runtime.libraries import import_bitsandbytes


def main() -> None:
    import_bitsandbytes()
    from trl import GRPOConfig, GRPOTrainer

    parser = argparse.ArgumentParser()
    parser.add_argument("workload", type=lambda text: Workload(**json.loads(text)))
    parser.add_argument("batch", type=int)
    parser.add_argument("engine", choices=["generate", "continuous"])
    parser.add_argument("inputs", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    workload, stopwatch = options.workload, Stopwatch(options.output)
    prompts, tokens = SIZES[workload.on_gpu]

    def likeness(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        stopwatch.others["answer_length"] = fmean(map(len, completion_ids))
        return [fuzz.ratio(each[0]["content"], wanted) / 100 for each, wanted in zip(completions, answer, strict=True)]

    # On a CPU it cannot size its cache by itself.
    cache = None if workload.on_gpu else {"num_blocks": 160, "block_size": 32, "max_batch_tokens": 512}
    config = GRPOConfig(
        num_generations=GROUP_SIZE,
        max_completion_length=tokens,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=prompts * GROUP_SIZE // options.batch,
        epsilon_high=0.28,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        use_liger_kernel=workload.on_gpu,
        use_transformers_continuous_batching=options.engine == "continuous",
        transformers_continuous_batching_config=cache,
        **training_arguments(workload, options.output),
    )
    folder, dtype = options.inputs / "model", torch.bfloat16 if workload.on_gpu else torch.float32
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder, dtype=dtype),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
        reward_funcs=likeness,
        args=config,
        train_dataset=read_examples(options.inputs),
        callbacks=[stopwatch],
    ).train()


if __name__ == "__main__":
    main()
