"""The measures of docs/performance.md, each beside its aim, and each run's memory estimate beside its peak."""

import re
import shutil
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.bench import Bench, Result
from benchmarks.cases import CASES
from benchmarks.kit.findings import Finding, Item, describe, speed
from benchmarks.kit.setting import Kit
from benchmarks.processes import Rows, TrainerError
from benchmarks.workloads import WORKLOADS, Workload

_PEERS = {"trl": "TRL's", "full": "cross-entropy in full:", "plain distillation": "padded full logits:"}
_LARGEST_TRACE = 15 << 20
_CARD_BYTES = 80e9
_START_SECONDS = 15
_WAIT_SECONDS = 10
# A checkpoint's buffers are set aside during the first steps, long before a real run needs them.
_SAVED_STEP = 30


def judged(kit: Kit, is_met: bool, text: str, aim: str | None, **figures: object) -> Finding:
    if kit.is_rehearsal or aim is None:
        return Finding("ok", text, figures)
    return Finding("ok" if is_met else "missed", f"{text} The aim: {aim}.", figures)


def _memory(ours: Result) -> str:
    return f"The estimate was {ours.estimate_gib:.2f} GiB, {ours.estimate_gib / ours.peak_gib - 1:+.0%}."


def _compare(name: str, aim: float | None, kit: Kit, workload: str = "1b") -> Iterator[Finding]:
    bench, case, batches = kit.bench(workload), CASES[name], None
    if case.peer_flags and workload == "1b" and (plain := bench.best_peer(CASES["full"])):
        batches = [plain.setting]  # There is no time to try each again.
    if (ours := bench.ours(case.ours)) is None:
        yield Finding("failed", f"Our run failed. {bench.last_error}")
        return
    yield Finding("ok", f"{describe(ours)}. {_memory(ours)}", speed(ours) | {"estimate_gib": ours.estimate_gib})
    ours, peer = bench.compare(case, batches)
    if ours is None or peer is None:
        yield Finding("failed", f"{'The peer' if ours else 'A smaller run'} failed. {bench.last_error}")
        return
    ratio = ours.tokens_per_second / peer.tokens_per_second
    setting = "" if case.against == "full" else f", batched as `{peer.setting}`"
    text = f"{ratio:.3f} times the speed; {describe(ours)} against {_PEERS[case.against]} {describe(peer)}{setting}."
    is_met = ratio >= (aim or 0) and not (case.within_peer_memory and ours.peak_gib > peer.peak_gib)
    wanted = aim and f"{aim} times{', in no more memory' if case.within_peer_memory else ''}"
    yield judged(kit, is_met, text, wanted, ratio=ratio, ours=speed(ours), peer=speed(peer))


def _train(bench: Bench, changes: dict[str, object], steps: int, output: Path) -> Rows:
    return bench.train(bench.workload.spec(changes), output, bench.workload.gpu_id, steps)


def profile(kit: Kit) -> Iterator[Finding]:
    def trace(output: Path) -> Rows:
        rows = _train(kit.bench("1b"), {"profile": {"first_step": 4, "steps": 1}}, 5, output)
        shutil.copyfile(output / "profile/summary.txt", kit.report.folder / "profile.txt")
        if (output / "profile/trace.json.gz").stat().st_size <= _LARGEST_TRACE:
            shutil.copyfile(output / "profile/trace.json.gz", kit.report.folder / "trace.json.gz")
        return rows

    kit.bench("1b").run_once("traced", trace)
    totals = re.findall(r"^Self .* total: .*", (kit.report.folder / "profile.txt").read_text(), re.M)
    yield Finding("ok", f"profile.txt has one step's operators. {'. '.join(totals)}.")


def lora_8b(kit: Kit) -> Iterator[Finding]:
    try:
        yield from _compare("lora", 1.3, kit, "8b")
    finally:
        kit.remove_model("8b")


def long_example(kit: Kit) -> Iterator[Finding]:
    bench = kit.bench("long")
    ours = bench.run_once("auto", partial(_train, bench, CASES["auto"].ours, 2))
    text = f"An example of {ours.rows[-1]['tokens']:,} tokens trained in {ours.peak_gib:.1f} GiB. {_memory(ours)}"
    figures = {"peak_gib": ours.peak_gib, "estimate_gib": ours.estimate_gib}
    yield judged(kit, ours.peak_gib * 2**30 < _CARD_BYTES, text, "80 GB", **figures)


def start(kit: Kit) -> Iterator[Finding]:
    """All of a worker's way from claim to first step but its calls to Redis and storage."""
    bench, seconds = kit.bench("one-example", tries_compiler=True), []
    kit.forks.server.await_imports()
    kit.forks.complaints.clear()

    def first_step(output: Path) -> Rows:
        began = time.time()
        rows = _train(bench, {"metadata": {}}, 1, output)
        seconds.append(rows[0]["time"] - began)
        return rows

    for _ in range(3):
        bench.run_once("start", first_step)
    text = "From the fork to the first step's end: {1:.1f} and {2:.1f} s, after {0:.1f} s to fill the cache."
    if kit.forks.complaints:
        yield Finding("failed", f"{text.format(*seconds)} {kit.forks.complaints[0]}", {"seconds": seconds})
    else:
        is_met = max(seconds[1:]) < _START_SECONDS
        yield judged(kit, is_met, text.format(*seconds), f"under {_START_SECONDS} s", seconds=seconds)


def _parameters(workload: Workload) -> int:
    shape = workload.shape
    width, tables = shape["hidden_size"], 1 if shape.get("tie_word_embeddings", True) else 2
    key_width = width * shape["num_key_value_heads"] // shape["num_attention_heads"]
    block = width * (2 * width + 2 * key_width + 3 * shape["intermediate_size"] + 2)
    return shape["num_hidden_layers"] * block + width * (tables * shape["vocab_size"] + 1)


def _checkpoint_wait(kit: Kit, name: str) -> Finding:
    """By the clock between steps of equal size, so that any wait counts, wherever it falls."""
    bench = kit.bench(name)
    changes = {
        "training": {"max_steps": 2 * _SAVED_STEP},
        "checkpoint": {"every_steps": _SAVED_STEP},
        "resources": {"compile": False, "gradient_checkpointing": True, "offload": "none"},
    }
    rows = bench.run_once("saving", partial(_train, bench, changes, _SAVED_STEP + 4)).rows
    seconds = [after["time"] - before["time"] for before, after in pairwise(rows)]
    usual, (first, *later) = statistics.median(seconds[-11:-4]), seconds[-4:]
    wait, slowed, parameters = first - usual, sum(later) - len(later) * usual, _parameters(bench.workload)
    for_8b = wait * _parameters(WORKLOADS["8b"]) / parameters
    text = (
        f"{bench.workload.description}, {12 * parameters / 2**30:.1f} GiB: training waited {wait:.2f} s, and the next "
        f"three steps lost {slowed:.2f} s."
    )
    text += "" if kit.is_rehearsal else f" Extrapolated to 8B on one GPU, not measured: {for_8b:.1f} s."
    return judged(
        kit, for_8b < _WAIT_SECONDS, text, f"under {_WAIT_SECONDS} s for 8B", wait=wait, parameters=parameters
    )


def checkpoint(kit: Kit) -> Iterator[Finding]:
    """For the largest shape that the machine can hold."""
    for name in ("even-3b", "even-1b"):
        workload = kit.workload(name)
        # Weights of 2 bytes and a checkpoint of 12, with some to spare.
        if shutil.disk_usage(kit.work).free < 15 * _parameters(workload):
            yield Finding("skipped", f"{workload.description}: the disk has no room for a checkpoint.")
            continue
        try:
            yield _checkpoint_wait(kit, name)
            return
        except TrainerError as error:
            yield Finding("failed", f"{workload.description}: {error}")
        finally:
            kit.remove_model(name)


HEADLINE = [Item("headline", partial(_compare, "full", 1.3)), Item("profile", profile)]
ITEMS = [
    Item("equal-memory", partial(_compare, "equal-memory", 1.0)),
    Item("fp8", partial(_compare, "fp8", 1.5)),
    Item("gem", partial(_compare, "gem", 0.95)),
    Item("long", long_example),
    Item("start", start),
    Item("lora", partial(_compare, "lora", 1.3)),
    Item("zero3", partial(_compare, "zero3", 1.15)),
    Item("checkpointing", partial(_compare, "checkpointing", 1.15)),
    Item("checkpoint", checkpoint),
    Item("auto", partial(_compare, "auto", 1.3)),
    Item("lora-8b", lora_8b),
    Item("distillation", partial(_compare, "distillation", 3.0)),
    Item("qlora", partial(_compare, "qlora", None)),
]
