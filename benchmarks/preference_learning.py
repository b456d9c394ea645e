"""Held-out preference accuracy of SmolLM2-135M before and after each method.

python -m benchmarks.preference_learning PAIRS.json     # Pairs, in any shape that a job takes
python -m benchmarks.preference_learning QUESTIONS.csv  # Rows of text and category, such as Banking77's

A question's chosen answer is its category, and its rejected answer another row's. For KTO, each pair gives one of its
answers, so half the rows are desirable.
"""

import argparse
import csv
import json
import math
import random
import resource
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.preferences import real_rows
from benchmarks.processes import train
from benchmarks.workloads import chat_model_folder

LOSSES = ("dpo", "simpo", "orpo", "kto")


def labelled_pairs(path: Path, rng: random.Random) -> list[dict[str, Any]]:
    with path.open(newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ").lower()) for row in csv.DictReader(file)]
    # Drawn from the rows, a category is rejected as often as it is chosen, so only the question tells them apart.
    wrong = (next(other for _, other in iter(lambda: rng.choice(rows), None) if other != own) for _, own in rows)
    return [{"prompt": text, "chosen": own, "rejected": other} for (text, own), other in zip(rows, wrong, strict=True)]


def unpaired(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"prompt": pair["prompt"], "completion": pair["rejected" if at % 2 else "chosen"], "label": not at % 2}
        for at, pair in enumerate(pairs)
    ]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--losses", choices=LOSSES, nargs="+", default=LOSSES)
    parser.add_argument("--pairs", type=int, default=480, help="the most to train on")
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-length", type=int, default=256, help="longer pairs are passed over")
    parser.add_argument("--characters", type=int, help="of each answer's start to keep")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, help="in place of each method's default")
    parser.add_argument("--beta", type=float, help="likewise")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    rng = random.Random(0)
    if options.data.suffix == ".csv":
        pairs = labelled_pairs(options.data, rng)
    else:
        rows = real_rows("dpo", options.data, options.max_length, options.characters)
        pairs = [row for row in rows if row["chosen"] != row["rejected"]]
    rng.shuffle(pairs)
    sides = {"eval": pairs[: options.held_out], "train": pairs[options.held_out :][: options.pairs]}
    if not sides["train"]:
        parser.error(f"{options.data} has {len(pairs)} pairs that fit; lower --held-out, or raise --max-length")

    print(f"{len(sides['train'])} pairs to train on, and {len(sides['eval'])} held out.\n")
    print("| Loss | Learning rate | Accuracy before | After | Its standard error | Held-out loss | CPU seconds |")
    print("|---" * 7 + "|")
    for loss in options.losses:
        with tempfile.TemporaryDirectory() as scratch:
            folder, began = Path(scratch), cpu_seconds()
            for side, rows in sides.items():
                (folder / f"{side}.json").write_text(json.dumps(unpaired(rows) if loss == "kto" else rows))
            training = {
                "epochs": options.epochs,
                "batch_size": options.batch_size,
                "learning_rate": options.learning_rate or "auto",
            }
            spec = {
                "model": str(chat_model_folder()),
                "data": {"train": "train.json", "eval": "eval.json"},
                "loss": {"type": loss} | ({} if options.beta is None else {"beta": options.beta}),
                "training": training | {"precision": options.precision},
                "evaluation": {"graders": []},
                "resources": {"share_prefixes": True},
            }
            rate = max(row["learning_rate"] for row in train(spec, folder / "run"))
            summary = json.loads((folder / "run/summary.json").read_text())
        scores = summary["initial_eval"], summary["final_eval"]
        before, after = (each["eval_preference_accuracy"] for each in scores)
        error = math.sqrt(after * (1 - after) / len(sides["eval"]))
        losses = " to ".join(f"{each['eval_objective']:.3f}" for each in scores)
        figures = f"{before:.3f} | {after:.3f} | {error:.3f} | {losses} | {cpu_seconds() - began:.0f}"
        print(f"| {loss} | {rate:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
