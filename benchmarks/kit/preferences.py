"""DPO and KTO beside TRL's trainers, on random words of realistic lengths."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.kit.findings import Finding, Item
from benchmarks.kit.setting import Kit
from benchmarks.kit.table import judged
from benchmarks.preferences import Comparison, write_random_rows
from benchmarks.processes import apart


def _compare(loss: str, aim: float, kit: Kit, *, in_less_memory: bool = False) -> Iterator[Finding]:
    (bench := kit.bench("1b")).prepare()
    with tempfile.TemporaryDirectory(dir=kit.work) as scratch:
        apart(write_random_rows, loss, bench.workload, (bench.folder / "model").resolve(), Path(scratch))
        comparison = Comparison(loss, bench.workload, Path(scratch), kit.forks.train)
        ours = comparison.ours()
        yield Finding("ok", f"{comparison.tokens:,} tokens took {ours}, the reference included.", asdict(ours))
        peer = min(comparison.peers(), key=lambda each: each.seconds, default=None)
    if peer is None:
        yield Finding("failed", "The peer failed. Its error is printed above.")
        return
    ratio = peer.seconds / ours.seconds
    text = f"{ratio:.3f} times the speed; {ours} against TRL's {peer}, with {peer.setting}."
    is_met = ratio >= aim and not (in_less_memory and ours.peak_gib >= peer.peak_gib)
    wanted = f"{aim} times{', in less memory' if in_less_memory else ''}"
    yield judged(kit, is_met, text, wanted, ratio=ratio, ours=asdict(ours), peer=asdict(peer))


ITEMS = [Item("dpo", partial(_compare, "dpo", 2.0, in_less_memory=True)), Item("kto", partial(_compare, "kto", 1.5))]
