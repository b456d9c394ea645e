"""Cross-entropy beside GEM on a small real model: held-out loss, entropy, and the diversity of sampled answers.

python -m benchmarks.gem DATA.jsonl    # rows of "question" and "answer", such as GSM8K's
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

LOSSES = {"Cross-entropy": {"type": "cross_entropy"}, "GEM": {"type": "gem"}}
HELD_OUT, PROMPTS, SAMPLES, NEW_TOKENS = 60, 12, 8, 64


def distinct_share(answers: list[list[str]], size: int) -> float:
    """Of all runs of `size` words in one prompt's answers, the share that are different."""
    grams = [tuple(words[start : start + size]) for words in answers for start in range(len(words) - size + 1)]
    return len(set(grams)) / max(1, len(grams))


def diversity(folder: str, questions: list[str]) -> list[float]:
    """Distinct 2-grams and 4-grams at temperature 1, averaged over the questions."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    groups = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
        ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, num_return_sequences=SAMPLES)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        groups.append([text.split() for text in texts])
    return [statistics.mean(distinct_share(answers, size) for answers in groups) for size in (2, 4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=128, help="the first rows train; the last 60 are held out")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()
    lines = options.data.read_text().splitlines()
    if len(lines) < options.examples + HELD_OUT:
        parser.error(f"{options.data} has {len(lines)} rows; {options.examples + HELD_OUT} are needed")
    questions = [json.loads(line)["question"] for line in lines[-PROMPTS:]]
    logging.disable_progress_bar()

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.jsonl").write_text("\n".join(lines[: options.examples]))
        (folder / "eval.jsonl").write_text("\n".join(lines[-HELD_OUT:]))
        for name, loss in LOSSES.items():
            spec = {
                "model": options.model,
                "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
                "loss": loss,
                "training": {"epochs": options.epochs, "batch_size": 8, "learning_rate": options.learning_rate},
                "evaluation": {"every_steps": 10**9},
                "checkpoint": {"every_steps": 10**9},
            }
            (folder / "spec.json").write_text(json.dumps(spec))
            train = [sys.executable, "-m", "tuneyard", "train", folder / "spec.json", "--output", folder / name]
            subprocess.run(train, check=True, stdout=sys.stderr)
            summary = json.loads((folder / name / "summary.json").read_text())
            if not results:
                results["Before training"] = (summary["initial_eval"], diversity(options.model, questions))
            results[name] = (summary["final_eval"], diversity(str(folder / name / "model"), questions))

    print("| Model | Held-out loss | Entropy | Token accuracy | Distinct 2-grams | Distinct 4-grams |")
    print("|---|---|---|---|---|---|")
    for name, (scores, shares) in results.items():
        figures = [scores["eval_loss"], scores["eval_entropy"], scores["eval_accuracy"], *shares]
        print(f"| {name} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
