"""What each recipe costs on a graded task: a model learns to route questions, and is compressed without training.

python -m benchmarks.compressed_classifier QUESTIONS.csv  # Rows of text and category, such as Banking77's
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from benchmarks.compression import calibration_seconds
from benchmarks.processes import train
from tuneyard.core.runs import Summary

CASES = {
    "int3": {"type": "quantize", "format": "int3"},
    "Basis Sharing, 30%": {"type": "basis_sharing", "reduction": 0.3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--categories", type=int, default=12, help="the file's first")
    options = parser.parse_args()
    with options.data.open(newline="") as file:
        table = list(csv.DictReader(file))
    kept = list(dict.fromkeys(row["category"] for row in table))[: options.categories]
    rows = [
        {"prompt": f"{row['text']}\nIntent:", "completion": f" {row['category']}"}
        for row in table
        if row["category"] in kept
    ]
    shared = {
        "data": {"train": "rows.json", "eval_fraction": 0.25},
        "evaluation": {"graders": [{"type": "exact_match"}], "every_steps": 10**9},
        "checkpoint": {"every_steps": 10**9},
    }

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.json").write_text(json.dumps(rows))

        def run(name: str, spec: dict[str, object]) -> str:
            train(shared | spec, Path(scratch, name))
            [score] = Summary.model_validate_json(Path(scratch, name, "summary.json").read_text()).scores.values()
            return f"{score.describe()} of {score.count}"

        training = {"precision": "bf16", "epochs": 2, "batch_size": 16, "learning_rate": 2e-4}
        print(f"Before compression: {run('tuned', {'model': options.model, 'training': training})}.\n", flush=True)
        print("| Compression | Recipe | Exact match | Calibration, s |\n|---|---|---|---|")
        for title, compression in CASES.items():
            for recipe in ({}, {"recipe": "published"}):
                name = f"{compression['type']}{len(recipe)}"
                spec = {"model": "tuned/model", "compression": compression | recipe}
                score = run(name, spec | {"training": {"precision": "bf16", "max_steps": 0}})
                seconds = calibration_seconds(Path(scratch, name))
                print(f"| {title} | {recipe.get('recipe', 'default')} | {score} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
