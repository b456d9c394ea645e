"""GRPO beside TRL's trainer, on prompts of random words."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks.kit.findings import Finding, Item
from benchmarks.kit.setting import Kit
from benchmarks.kit.table import judged
from benchmarks.processes import apart
from benchmarks.rewards import Comparison, write_random_prompts

_AIM = 1.5


def _compare(kit: Kit) -> Iterator[Finding]:
    (bench := kit.bench("1b")).prepare()
    with tempfile.TemporaryDirectory(dir=kit.work) as scratch:
        apart(write_random_prompts, bench.workload, (bench.folder / "model").resolve(), Path(scratch))
        comparison = Comparison(bench.workload, Path(scratch), kit.forks.train)
        ours = comparison.ours()
        yield Finding("ok", f"{ours}.", asdict(ours))
        plain = comparison.ours(metadata={"ideas": {"graphs:decode_without_graphs": []}})
        yield Finding("ok", f"Without CUDA graphs, {plain}.", asdict(plain))
        peer = max(comparison.peers(), key=lambda each: each.samples_per_second, default=None)
    if peer is None:
        yield Finding("failed", "The peer failed. Its error is printed above.")
        return
    ratio = ours.samples_per_second / peer.samples_per_second
    text = f"{ratio:.3f} times the speed; {ours} against TRL's {peer}, with {peer.setting}."
    yield judged(kit, ratio >= _AIM, text, f"{_AIM} times", ratio=ratio, ours=asdict(ours), peer=asdict(peer))


ITEMS = [Item("grpo", _compare)]
