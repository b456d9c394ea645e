"""The held-out reward of SmolLM2-135M before and after GRPO, on sorting real questions into a few categories.

python -m benchmarks.reward_learning QUESTIONS.csv  # Rows of text and category, such as Banking77's

The model is shown no answer. It earns 1 if the first category that it names is the right one.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.processes import train
from benchmarks.workloads import chat_model_folder
from tuneyard.core.runs import Summary

_CATEGORIES = {"card_arrival": "delivery", "exchange_rate": "currency", "passcode_forgotten": "password"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()
    question = f"Is this about {', '.join([*_CATEGORIES.values()][:-1])} or {[*_CATEGORIES.values()][-1]}?"
    with options.data.open(newline="") as file:
        rows = [
            {"prompt": f"{row['text']}\n\n{question}", "answer": _CATEGORIES[row["category"]]}
            for row in csv.DictReader(file)
            if row["category"] in _CATEGORIES
        ]
    reward = {"type": "regex", "pattern": "|".join(_CATEGORIES.values()), "group": 0}
    spec = {
        "model": str(chat_model_folder()),
        "data": {"train": "train.json", "eval_fraction": 0.4},
        "loss": {"type": "grpo", "rewards": [reward], "max_new_tokens": 8, "group_size": 16},
        "training": {"max_steps": options.steps, "batch_size": 3, "learning_rate": options.learning_rate},
        "evaluation": {"every_steps": options.steps},
        "checkpoint": {"every_steps": options.steps},
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.json").write_text(json.dumps(rows))
        steps = train(spec, Path(scratch, "run"))
        summary = Summary.model_validate_json(Path(scratch, "run/summary.json").read_text())
    first, last = (fmean(row["reward"] for row in part) for part in (steps[:5], steps[-5:]))
    score = summary.scores["regex"]
    print(f"Sampled answers earned {first:.2f} in the first five steps and {last:.2f} in the last five.")
    print(f"On {score.count} held-out questions: {score.describe(base=True)} before, {score.describe()} after.")
    print(f"The run took {summary.run_seconds:.0f} s.")


if __name__ == "__main__":
    main()
