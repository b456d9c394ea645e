"""What compression costs a small real model, in WikiText-2 perplexity, and what it saves on disk.

python -m benchmarks.compression TEST TEXT             # the table of all methods
python -m benchmarks.compression TEST TEXT --published # GPT-2 beside the figures from Basis Sharing's own code

TEST is wiki.test.raw. TEXT calibrates and trains; the documented figures use wiki.valid.tokens.
"""

import argparse
import json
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
        if "compression" in spec:
            return json.loads((output / "compression_report.json").read_text())
        return json.loads((output / "summary.json").read_text())


def row(title: str, stage: Spec) -> str:
    return f"| {title} | {stage['parameters']:,} | {stage['bytes'] / 1e6:.1f} | {stage['eval_perplexity']:,.2f} |"


def basis_sharing_rows(bench: Bench, percents: list[int], training: Spec) -> Iterator[str]:
    """Each with LoRA recovery. That also adapts a model to the text, so the original gets the same as a control."""
    adapter = {"adapter": {"targets": ["c_attn"] if "gpt2" in bench.model else ["q_proj", "v_proj"]}}
    for percent in percents:
        compression = {
            "type": "basis_sharing",
            "reduction": percent / 100,
            "calibration": {"data": "calibration.jsonl"},
        }
        report = bench.run(f"basis-{percent}", {"compression": compression} | adapter, training)
        if percent == percents[0]:
            yield row("Original", report["original"])
            control = bench.run("control", adapter, training)["final_eval"]
            yield row("Original, with the same LoRA training", report["original"] | control)
        yield row(f"Basis Sharing, {percent}%", report["compressed"])
        yield row(f"Basis Sharing, {percent}%, recovered", report["trained"])


def quantization_rows(bench: Bench, group_size: int, training: Spec) -> Iterator[str]:
    for bits in (2, 3, 4):
        compression = {"type": "quantize", "format": f"int{bits}", "group_size": group_size}
        rounded = bench.run(f"int{bits}-rounded", {"compression": compression | {"clip": False}}, {"max_steps": 0})
        yield row(f"int{bits}, rounded", rounded["compressed"])
        calibration = {"calibration": {"data": "calibration.jsonl"}}
        report = bench.run(
            f"int{bits}", {"compression": compression | calibration, "loss": {"type": "distill"}}, training
        )
        yield row(f"int{bits}, clipped", report["compressed"])
        yield row(f"int{bits}, clipped and distilled", report["trained"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument(
        "--windows", type=int, help=f"of {WINDOW} test tokens, from the start: 8, or 16 with --published"
    )
    parser.add_argument("--steps", type=int, default=32, help=f"each of {WINDOW} tokens")
    parser.add_argument("--distillation-rate", type=float, default=1e-4)
    parser.add_argument("--recovery-rate", type=float, default=2e-4)
    parser.add_argument("--output", type=Path, help="keep the runs here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, precision = ("openai-community/gpt2", "fp32") if options.published else (options.model, "bf16")
        bench = Bench((options.output or Path(scratch)).resolve(), model, precision)
        bench.folder.mkdir(parents=True, exist_ok=True)
        windows = options.windows or (16 if options.published else 8)
        bench.write("test.jsonl", bench.blocks(options.test, joined=True)[:windows])
        text = bench.blocks(options.text, joined=False)
        chosen = torch.randperm(len(text), generator=torch.Generator().manual_seed(2023))[:24]
        bench.write("calibration.jsonl", text[chosen])
        bench.write("train.jsonl", bench.blocks(options.text, joined=True))

        training = {"max_steps": options.steps, "batch_size": 1, "warmup_ratio": 0.1}
        recovery = training | {"learning_rate": options.recovery_rate}
        if options.published:
            lines = list(basis_sharing_rows(bench, [20], recovery))
        else:
            distillation = training | {"learning_rate": options.distillation_rate}
            quantized = list(quantization_rows(bench, options.group_size, distillation))
            lines = [*basis_sharing_rows(bench, [20, 40], recovery), *quantized]
    print("| Model | Parameters | MB on disk | Perplexity |", "|---|---|---|---|", *lines, sep="\n")
    if options.published:
        print(f"\n{PUBLISHED}")


if __name__ == "__main__":
    main()
