"""A job as a user runs it, with a real tokenizer and chats: killed, resumed, and held against a plain loop."""

import json
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.bench import digest
from benchmarks.kit.findings import Finding, Item, check, largest_gap
from benchmarks.kit.setting import Kit, write_once
from benchmarks.processes import Rows, TrainerError, alongside, apart, kill_family, read_rows, read_steps, started
from benchmarks.workloads import tokenize, write_weights
from tuneyard.core import runs

_STEPS, _EVERY = 24, 8
# Against fp32, by precision. Rounding sends two runs apart in time, so only the first steps' norms are compared.
_LOSS_TOLERANCES = {"bf16": 0.03, "fp32": 1e-3}
_NORM_TOLERANCES = {"bf16": 0.05, "fp32": 1e-3}
_NORM_STEPS = 4


def _spec(kit: Kit) -> dict[str, Any]:
    workload = kit.workload("135m", tries_compiler=True)
    model = kit.work / f"model-{digest([workload.shape, workload.precision, kit.tokenizer])}"
    write_once(model, lambda folder: apart(_write_model, kit.tokenizer, workload.shape, folder, workload.on_gpu))
    batch_size, rate = (2, 3e-3) if kit.is_rehearsal else (8, 3e-4)
    return {
        "model": str(model),
        "data": {"train": str(kit.chats), "max_examples": 8 * batch_size, "eval_fraction": 0.1, "max_length": 1024}
        | {"shuffle": False},
        "training": {"max_steps": _STEPS, "batch_size": batch_size, "learning_rate": rate, "warmup_ratio": 0.2}
        # This eps keeps Adam from magnifying the rounding in gradients that are all but 0.
        | {"eps": 1e-6, "weight_decay": 0.1, "precision": workload.precision},
        "evaluation": {"every_steps": _STEPS, "prompts": ["Who are you?"], "sampling": {"max_new_tokens": 16}},
        "checkpoint": {"every_steps": _EVERY},
        "resources": workload.resources,
    }


def _write_model(name: str, shape: dict[str, Any], folder: Path, on_gpu: bool) -> None:
    """Its weights are random: trained ones would not fit in the kit."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    write_weights("llama", shape | ids | {"vocab_size": len(tokenizer)}, folder, on_gpu)
    tokenizer.save_pretrained(folder)


def _train(kit: Kit, output: Path, *, kill: bool) -> tuple[Rows, str]:
    """The steps so far, and what this attempt logged."""
    command, log = ["tuneyard", "train", output.with_suffix(".json"), "--output", output], output.with_suffix(".log")
    try:
        with log.open("wb") as file, started(command, file) as process:
            while process.poll() is None:
                if kill and (saved := runs.checkpoint_steps(output)) and len(read_steps(output)) > saved[-1]:
                    kill_family(process.pid)
                    return read_steps(output), log.read_text()
                time.sleep(0.02)
    finally:
        kit.report.log(log.read_text())
    if process.returncode:
        raise TrainerError(f"`tuneyard train` ended with status {process.returncode}: {log.read_text()[-400:]}")
    return read_steps(output), log.read_text()


def _follow_plainly(spec: dict[str, Any], output: Path, device: str) -> None:
    """With transformers and PyTorch alone, in fp32: the same training, and the export's held-out loss."""
    import torch

    from tests.support.plain_loop import load_plain, plain_train, target_logits

    locations = {name: Path(name) for name in (spec["model"], spec["data"]["train"])}
    (rows, held_out), size = tokenize(spec, locations, output), spec["training"]["batch_size"]
    batches = ([rows[start : start + size] for start in range(0, len(rows), size)] * _STEPS)[:_STEPS]
    start, exported = (load_plain(folder).to(device) for folder in (spec["model"], output / runs.MODEL))
    with torch.device(device):
        with torch.no_grad():
            logits, targets = map(torch.cat, zip(*(target_logits(exported, row) for row in held_out), strict=True))
        found = {"exported_loss": torch.nn.functional.cross_entropy(logits, targets).item()}
        found |= plain_train(start, rows, spec, batches)
    (output / "plain.json").write_text(json.dumps(found))


def _column(rows: Rows, name: str) -> list[float]:
    return [row[name] for row in rows]


def _path_taken(kit: Kit, log: str) -> Finding:
    """From the last start, as a run whose fast path fails starts again without it."""
    path, resources = (re.findall(rf"{name}: .*", log)[-1] for name in ("Path", "Resources"))
    is_fast = ("compiled blocks" in path) == kit.may_compile and (kit.is_rehearsal or "plain attention" not in path)
    return check(is_fast and ("x cuda" in resources) != kit.is_rehearsal, f"{path} {resources}")


def _job(kit: Kit, spec: dict[str, Any], output: Path) -> Iterator[Finding]:
    precision = spec["training"]["precision"]
    tolerance = _LOSS_TOLERANCES[precision]
    before, log = _train(kit, output, kill=True)
    yield _path_taken(kit, log)
    steps, log = _train(kit, output, kill=False)

    losses = _column(steps, "loss")
    first, last = statistics.mean(losses[:3]), statistics.mean(losses[-3:])
    yield check(last < 0.9 * first, f"The loss went from {first:.3f} to {last:.3f} in {_STEPS} steps.", losses=losses)

    resumed = int(next(iter(re.findall(r"Resuming after step (\d+)", log)), 0))
    twice = [_column(rows[resumed : len(before)], "loss") for rows in (steps, before)]
    if 0 < resumed < len(before):
        text = f"Killed after step {len(before)}, it resumed after step {resumed}"
        gap = largest_gap(*twice)
        is_whole = _column(steps, "step") == list(range(1, _STEPS + 1))
        yield check(is_whole and gap <= tolerance / 3, f"{text}. The repeated losses differ by {gap:.1e}.", gap=gap)
    else:
        yield Finding("failed", f"No step was taken twice: {len(before)} came before the kill, {resumed} were kept.")

    apart(_follow_plainly, spec, output, "cpu" if kit.is_rehearsal else "cuda")
    plain = json.loads((output / "plain.json").read_text())
    loss_gap = largest_gap(losses, plain["loss"])
    norm_gap = largest_gap(_column(steps, "grad_norm")[:_NORM_STEPS], plain["grad_norm"][:_NORM_STEPS])
    yield check(
        loss_gap <= tolerance and norm_gap <= _NORM_TOLERANCES[precision],
        f"Against a plain loop in fp32, the losses differ by {loss_gap:.1e} and the first norms by {norm_gap:.1e}.",
        losses=plain["loss"],
    )
    logged = [row["eval_loss"] for row in read_rows(output / runs.METRICS) if row["kind"] == "eval"][-1]
    yield check(
        largest_gap([plain["exported_loss"]], [logged]) <= tolerance / 3,
        f"The export loads in transformers, with a held-out loss of {plain['exported_loss']:.4f}. "
        f"The run said {logged:.4f}, and answered {read_rows(output / runs.SAMPLES)[-1]['response']!r}.",
    )


def job(kit: Kit) -> Iterator[Finding]:
    output = kit.work / "job"
    shutil.rmtree(output, ignore_errors=True)

    def prepare_headline() -> None:
        kit.bench("1b").prepare()

    try:
        with alongside(prepare_headline):  # Nothing is timed here.
            output.with_suffix(".json").write_text(json.dumps(spec := _spec(kit)))
            yield from _job(kit, spec, output)
    finally:
        shutil.rmtree(output, ignore_errors=True)


ITEMS = [Item("job", job, share=0.6)]
