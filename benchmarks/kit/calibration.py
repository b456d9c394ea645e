"""How long each method's default recipe calibrates, beside the published one."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.compression import calibration_seconds
from benchmarks.kit.findings import Finding, Item
from benchmarks.kit.setting import Kit

_MOST_RATIO = 3


def _calibration(kind: str, kit: Kit) -> Iterator[Finding]:
    (bench := kit.bench("1b")).prepare()
    seconds = []
    for recipe in ({}, {"recipe": "published"}):
        changes = {"compression": {"type": kind} | recipe, "adapter": {}, "resources": {"compile": False}}
        with tempfile.TemporaryDirectory(dir=bench.folder) as output:
            kit.forks.train(bench.workload.spec(changes), Path(output), bench.workload.gpu_id, 1)
            seconds.append(calibration_seconds(Path(output)))
    default, published = seconds
    text = (
        f"{default:.1f} s, and {published:.1f} s by the published recipe. The goal is at most {_MOST_RATIO} times that."
    )
    status = "ok" if default <= _MOST_RATIO * published else "missed"
    yield Finding(status, text, {"seconds": default, "published_seconds": published})


ITEMS = [Item("gptq", partial(_calibration, "quantize")), Item("weighted", partial(_calibration, "basis_sharing"))]
