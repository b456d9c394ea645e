"""What compression costs a small real model, in WikiText-2 perplexity, and what it saves on disk.

python -m benchmarks.compression TEST TEXT                      # the table of all methods
python -m benchmarks.compression TEST TEXT --recipe published   # the same by their authors' recipes
python -m benchmarks.compression TEST TEXT --gpt2 --cases 20    # GPT-2, as Basis Sharing's authors measure it

TEST is wiki.test.raw. TEXT calibrates and trains; the documented figures use wiki.valid.tokens.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

Spec = dict[str, Any]

WINDOW = 1024
PUBLISHED = "The authors' code gives 30.81 for the original, and 44.89 with 107,394,816 parameters at 20%."
CASES = ("20", "40", "control", "int4", "int3", "int2")
RARELY = {"evaluation": {"every_steps": 10**9}, "checkpoint": {"every_steps": 10**9, "keep": 1}}


@dataclass
class Bench:
    folder: Path
    model: str
    precision: str

    def blocks(self, path: Path, *, joined: bool) -> torch.Tensor:
        """Rows joined by two newlines and tokenized once, or else tokenized apart, as the authors calibrate."""
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        rows = [line if line.strip() else "" for line in path.read_text(encoding="utf-8").splitlines(keepends=True)]
        encoded = tokenizer(["\n\n".join(rows)] if joined else rows, verbose=False).input_ids
        ids = torch.tensor([token for row in encoded for token in row])
        return ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)

    def write(self, name: str, blocks: torch.Tensor) -> None:
        (self.folder / name).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in blocks.tolist()))

    def run(self, name: str, spec: Spec, training: Spec) -> Spec:
        """A finished run is not repeated, so an interrupted benchmark goes on in the same folder."""
        data = {"train": "train.jsonl", "eval": "test.jsonl", "max_length": WINDOW}
        training = {"precision": self.precision} | training
        path, output = self.folder / f"{name}.yaml", self.folder / name
        text = json.dumps({"model": self.model, "data": data, "training": training} | RARELY | spec)
        # The data's sizes are part of what must not have changed.
        text += "".join(f"\n# {each.name}: {each.stat().st_size}" for each in sorted(self.folder.glob("*.jsonl")))
        if path.exists() and path.read_text() != text:
            shutil.rmtree(output, ignore_errors=True)
        path.write_text(text)
        if not (output / "summary.json").exists():
            subprocess.run(
                [sys.executable, "-m", "tuneyard", "train", path, "--output", output], check=True, stdout=sys.stderr
            )
        result = "compression_report.json" if "compression" in spec else "summary.json"
        return json.loads((output / result).read_text())


def calibration_seconds(output: Path) -> float:
    return sum(map(float, re.findall(r"Calibration took ([\d.]+) s", (output / "train.log").read_text())))


def case_spec(case: str, model: str, options: argparse.Namespace) -> tuple[Spec, float]:
    """With its learning rate."""
    common = {"calibration": {"data": "calibration.jsonl"}} | ({"recipe": options.recipe} if options.recipe else {})
    if case.startswith("int"):
        common = {"clip": False} if options.plain else common
        compression = {"type": "quantize", "format": case, "group_size": options.group_size} | common
        return {"compression": compression, "loss": {"type": "distill"}}, options.distillation_rate
    published = ["c_attn"] if "gpt2" in model else ["q_proj", "v_proj"]
    adapter = {"targets": "all" if options.adapt_all else published}
    if case == "control":  # Recovery also adapts a model to the text.
        return {"adapter": adapter}, options.recovery_rate
    compression = {"type": "basis_sharing", "reduction": int(case) / 100} | common
    return {"compression": compression, "adapter": adapter}, options.recovery_rate


def rows(bench: Bench, options: argparse.Namespace) -> Iterator[str]:
    for case in options.cases:
        spec, rate = case_spec(case, bench.model, options)
        training = {"max_steps": options.steps, "batch_size": 1, "warmup_ratio": 0.1, "learning_rate": rate}
        report = bench.run(case, spec, training)
        if case == "control":
            yield f"| Original, with the same LoRA | | | | {report['final_eval']['eval_perplexity']:,.2f} | | |"
            continue
        original, compressed, trained = (report[stage] for stage in ("original", "compressed", "trained"))
        if case == options.cases[0]:
            yield f"| Original | {size_of(original)} | {original['eval_perplexity']:,.2f} | | | |"
        speeds = (report["speed"]["export"][name] / each for name, each in report["speed"]["original"].items())
        yield (
            f"| {case if case.startswith('int') else f'Basis Sharing, {case}%'} | {size_of(trained)} "
            f"| {compressed['eval_perplexity']:,.2f} | {trained['eval_perplexity']:,.2f} "
            f"| {calibration_seconds(bench.folder / case):.0f} | {', '.join(f'{each:.2f}' for each in speeds)} |"
        )


def size_of(stage: Spec) -> str:
    return f"{stage['parameters']:,} | {stage['bytes'] / 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES, help="Basis Sharing's reductions in percent, and formats")
    parser.add_argument("--recipe", choices=["published"], help="in place of the default")
    parser.add_argument("--adapt-all", action="store_true", help="LoRA on every layer, not only queries and values")
    parser.add_argument("--plain", action="store_true", help="round without calibration")
    parser.add_argument("--gpt2", action="store_true", help="in fp32")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--windows", type=int, help=f"of {WINDOW} test tokens, from the start: 8, or 16 with --gpt2")
    parser.add_argument("--steps", type=int, default=32, help=f"each of {WINDOW} tokens")
    parser.add_argument("--distillation-rate", type=float, default=1e-4)
    parser.add_argument("--recovery-rate", type=float, default=2e-4)
    parser.add_argument("--output", type=Path, help="keep the runs here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, precision = ("openai-community/gpt2", "fp32") if options.gpt2 else (options.model, options.precision)
        bench = Bench((options.output or Path(scratch)).resolve(), model, precision)
        bench.folder.mkdir(parents=True, exist_ok=True)
        windows = options.windows or (16 if options.gpt2 else 8)
        bench.write("test.jsonl", bench.blocks(options.test, joined=True)[:windows])
        text = bench.blocks(options.text, joined=False)
        chosen = torch.randperm(len(text), generator=torch.Generator().manual_seed(2023))[:24]
        bench.write("calibration.jsonl", text[chosen])
        bench.write("train.jsonl", bench.blocks(options.text, joined=True))

        print("| Model | Parameters | MB on disk | Perplexity | Trained | Calibration, s | Reading, writing speed |")
        print("|---" * 7 + "|")
        for line in rows(bench, options):
            print(line, flush=True)
    if options.gpt2:
        print(f"\n{PUBLISHED}")


if __name__ == "__main__":
    main()
