"""The workloads: a model shape with random weights, and random tokens of realistic lengths or real chats."""

import argparse
import json
import math
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.processes import Rows, apart
from tuneyard.core.hardware import visible_gpus

WARM_UP_STEPS = 3
TIMED_STEPS = 7
STEPS = WARM_UP_STEPS + TIMED_STEPS
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHAT_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PROMPT_SHARE = 0.35


@dataclass(frozen=True)
class Workload:
    description: str
    shape: dict[str, Any]
    precision: str
    median_length: int
    longest: int
    examples_per_step: int
    micro_batch_tokens: int
    # The peer's ways to batch, of which the fastest counts: "packed" in micro-batches like ours, "wide" in ones half
    # as large again, or a number of examples per padded pass.
    peer_batches: tuple[str, ...] = ("packed",)
    shortest: int = 16
    shared_prefix: int = 0  # How many tokens all examples begin with.
    resources: dict[str, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.precision == "bf16"

    @property
    def gpu_id(self) -> str:
        return visible_gpus()[0].id if self.on_gpu else ""

    def lengths(self, seed: int = 0) -> Iterator[int]:
        rng = random.Random(seed)
        while True:
            yield min(max(round(rng.lognormvariate(math.log(self.median_length), 0.9)), self.shortest), self.longest)

    def spec(self, changes: dict[str, Any]) -> dict[str, Any]:
        """For a `workload_folder`."""
        sections: dict[str, dict[str, Any]] = {
            "data": {"train": "train.jsonl", "max_length": self.longest},
            "training": {"max_steps": STEPS, "batch_size": self.examples_per_step, "precision": self.precision},
            "resources": {"micro_batch_tokens": self.micro_batch_tokens, "gradient_checkpointing": False},
            "checkpoint": {"every_steps": STEPS, "every_minutes": None},
        }
        sections["resources"] |= ({"zero_stage": 2} if self.on_gpu else {}) | self.resources
        return {"model": "model"} | changes | {name: each | changes.get(name, {}) for name, each in sections.items()}


def llama(width: int, mlp: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


_ONE_B = Workload("Llama-3.2-1B's shape", llama(2048, 8192, 16, 32, 8, 128_256), "bf16", 450, 4096, 72, 16_384)
# As in a job of any length. In ten steps it would not repay its compiling, and `auto` would leave it off.
_ONE_B = replace(_ONE_B, resources={"trim_last_block": True})
_EIGHT_B_SHAPE = llama(4096, 14_336, 32, 32, 8, 128_256) | {"tie_word_embeddings": False}
WORKLOADS = {
    "1b": replace(_ONE_B, peer_batches=("packed", "wide")),
    "8b": replace(_ONE_B, description="Llama-3.1-8B's shape", shape=_EIGHT_B_SHAPE, micro_batch_tokens=8192),
    "long": replace(_ONE_B, shortest=65_536, longest=65_536, examples_per_step=1, peer_batches=()),
    "cpu": Workload(
        "SmolLM2-135M's shape", llama(576, 1536, 30, 9, 3, 49_152), "fp32", 110, 320, 16, 1024, ("1", "packed")
    ),
    "small": Workload("A 14M shape", llama(256, 1024, 6, 8, 2, 32_768), "fp32", 110, 320, 8, 1024, ("1", "packed")),
    "smoke": Workload("A toy shape", llama(64, 64, 2, 4, 2, 512), "fp32", 30, 64, 8, 128),
}


def workload_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b" if visible_gpus() else "cpu")
    return parser


def chosen_workload(options: argparse.Namespace) -> Workload:
    workload = WORKLOADS[options.workload]
    if workload.on_gpu and not visible_gpus():
        sys.exit("This machine has no GPU. Use --workload cpu.")
    return workload


@contextmanager
def workload_folder(workload: Workload, chats: Path | None = None) -> Iterator[Path]:
    """Holds `model/` and `train.jsonl`, which every trainer then reads."""
    with tempfile.TemporaryDirectory() as scratch:
        if chats is None:
            apart(write_model, "llama", workload.shape, Path(scratch, "model"), workload.on_gpu)
            write_random_examples(workload, Path(scratch, "train.jsonl"))
        else:
            apart(_write_chats, workload, Path(scratch), chats.resolve())
        yield Path(scratch)


def write_weights(family: str, shape: dict[str, Any], folder: Path, on_gpu: bool) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{"tie_word_embeddings": True, "max_position_embeddings": 131_072} | shape)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model.save_pretrained(folder)


def write_model(family: str, shape: dict[str, Any], folder: Path, on_gpu: bool = False) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    write_weights(family, shape, folder, on_gpu)
    vocabulary = ["<pad>", "<s>", "</s>", *map(str, range(3, shape["vocab_size"]))]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)


def write_random_examples(workload: Workload, path: Path) -> None:
    rng, lengths = random.Random(0), workload.lengths()
    prefix = [rng.randrange(3, workload.shape["vocab_size"]) for _ in range(workload.shared_prefix)]
    with path.open("w") as file:
        # Twice what the steps need, so that the peer's packing has enough to fill every row.
        for _ in range(2 * STEPS * workload.examples_per_step):
            ids = [rng.randrange(3, workload.shape["vocab_size"]) for _ in range(next(lengths))]
            prompt, ids = len(prefix) + int(PROMPT_SHARE * len(ids)), [*prefix, *ids][: workload.longest]
            file.write(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}) + "\n")


def chat_model_folder() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(CHAT_MODEL, revision=_CHAT_COMMIT, allow_patterns=["*.json", "model.safetensors"]))


def _write_chats(workload: Workload, folder: Path, chats: Path) -> None:
    """With the real model. The chats are tokenized here, so that all get the same targets."""
    (folder / "model").symlink_to(chat_model_folder())
    model = {"name": CHAT_MODEL, "revision": _CHAT_COMMIT}
    spec = {"model": model, "data": {"train": str(chats), "max_length": workload.longest}}
    rows, _ = tokenize(spec, {str(chats): chats}, folder)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def tokenize(spec: dict[str, Any], locations: dict[str, Path], scratch: Path) -> tuple[Rows, Rows]:
    """The spec's training and held-out examples."""
    from tuneyard.core.runs import RunRequest
    from tuneyard.core.settings import Settings
    from tuneyard.core.spec import Stage
    from tuneyard.core.spec.parsing import parse_spec
    from tuneyard.trainer.preparation.resolving import resolve_run

    cache = Settings().cache_settings
    request = RunRequest(stage=Stage.PREPARE, spec=parse_spec(spec), output=scratch, locations=locations, cache=cache)
    data = resolve_run(request, precision="fp32", on_progress=lambda *_: None).data

    def rows(examples: Any) -> Rows:
        taken = [] if examples is None else examples.take(list(range(len(examples.lengths))))
        return [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in taken]

    return rows(data.train), rows(data.eval)
