"""The speed benchmark's workloads: a model shape with random weights, and random tokens of realistic lengths."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 3
TIMED_STEPS = 7
STEPS = WARM_UP_STEPS + TIMED_STEPS
_PROMPT_SHARE = 0.35


@dataclass(frozen=True)
class Workload:
    description: str
    shape: dict[str, int]
    precision: str
    median_length: int
    longest: int
    examples_per_step: int
    micro_batch_tokens: int
    # The peer's settings, of which the fastest counts: "packed", or a number of examples per padded micro-batch.
    peer_settings: tuple[str, ...]

    @property
    def on_gpu(self) -> bool:
        return self.precision == "bf16"


def _llama(width: int, mlp: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


WORKLOADS = {
    "gpu": Workload(
        "Llama-3.2-1B's shape", _llama(2048, 8192, 16, 32, 8, 128_256), "bf16", 450, 4096, 72, 16_384, ("packed",)
    ),
    "cpu": Workload(
        "SmolLM2-135M's shape", _llama(576, 1536, 30, 9, 3, 49_152), "fp32", 110, 320, 16, 1024, ("1", "packed")
    ),
    "smoke": Workload("a toy shape", _llama(32, 64, 2, 4, 2, 512), "fp32", 30, 64, 8, 128, ("packed",)),
}


def write_model(family: str, shape: dict[str, Any], folder: Path, *, on_gpu: bool = False) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **shape, tie_word_embeddings=True, max_position_embeddings=131_072)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model.save_pretrained(folder)
    vocabulary = ["<pad>", "<s>", "</s>", *map(str, range(3, config.vocab_size))]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)


def write_workload(workload: Workload, folder: Path) -> None:
    """Writes `model/` and `train.jsonl`, which both trainers then read."""
    write_model("llama", workload.shape, folder / "model", on_gpu=workload.on_gpu)
    rng = random.Random(0)
    with (folder / "train.jsonl").open("w") as file:
        # Twice what the steps need, so that the peer's packing has enough to fill every row.
        for _ in range(2 * STEPS * workload.examples_per_step):
            length = min(max(round(rng.lognormvariate(math.log(workload.median_length), 0.9)), 16), workload.longest)
            ids = [rng.randrange(3, workload.shape["vocab_size"]) for _ in range(length)]
            prompt = int(_PROMPT_SHARE * length)
            file.write(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}) + "\n")
