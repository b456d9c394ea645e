"""Whether a job with `model.context`, split between two ranks, lowers the held-out loss beyond the old context.

python -m benchmarks.longer_context TEST TEXT

TEST is wiki.test.raw. TEXT trains; the documented figures use wiki.valid.tokens.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import train


@torch.no_grad()
def losses_by_position(model: str | Path, windows: torch.Tensor) -> torch.Tensor:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    each = (F.cross_entropy(loaded(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in windows)
    return torch.stack(list(each)).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--factor", type=int, default=2, help="the new context over the old")
    parser.add_argument("--steps", type=int, default=12, help="each of one example")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    options = parser.parse_args()
    old = AutoConfig.from_pretrained(options.model).max_position_embeddings
    new, tokenizer = options.factor * old, AutoTokenizer.from_pretrained(options.model)

    def windows(path: Path, length: int) -> torch.Tensor:
        ids = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
        return ids[: len(ids) // length * length].view(-1, length)

    held_out = windows(options.test, new)[: options.windows]

    def show(title: str, model: str | Path) -> None:
        within, beyond = losses_by_position(model, held_out).tensor_split([old - 1])
        print(f"| {title} | {within.mean():.3f} | {beyond.mean():.3f} |", flush=True)

    print(f"| Model | Loss up to {old:,} tokens | From there to {new:,} |\n|---|---|---|")
    show("As published", options.model)
    extended = {"name": options.model, "context": {"length": new}}
    training = {"max_steps": options.steps, "batch_size": 1, "learning_rate": options.learning_rate}
    cases = {
        "Extended, untrained": (new, extended, {"max_steps": 0}, {}),
        "Extended, and trained on two ranks": (new, extended, training, {"gpus_per_node": 2, "sequence_parallel": 2}),
        # Training also adapts a model to the text.
        "Trained within its old context": (old, options.model, training | {"batch_size": options.factor}, {}),
    }
    for title, (length, model, steps, resources) in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            rows = (json.dumps({"input_ids": ids}) + "\n" for ids in windows(options.text, length).tolist())
            Path(scratch, "train.jsonl").write_text("".join(rows))
            spec = {"model": model, "data": {"train": "train.jsonl"}, "training": steps, "resources": resources}
            train(spec, Path(scratch, "run"))
            show(title, Path(scratch, "run/model"))


if __name__ == "__main__":
    main()
