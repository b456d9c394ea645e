"""Measuring our trainer and its peers on one workload, each setting once however many cases ask for it."""

import hashlib
import json
import platform
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.processes import Rows, TrainerError, peak_gib, run_trainer, train
from benchmarks.workloads import STEPS, WARM_UP_STEPS, Workload

_LIBRARIES = ("torch", "triton", "transformers", "deepspeed", "peft", "torchao", "trl", "liger-kernel", "flash-attn")
_NOTABLE = re.compile(r"(?:Path:|Resources:|Estimated|out of memory).*")


def versions() -> str:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    libraries = (f"{name} {library.version}" for name, library in found.items() if library)
    return ", ".join([f"Python {platform.python_version()}", *libraries])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Result:
    setting: str
    rows: Rows
    log: str

    @property
    def tokens_per_second(self) -> float:
        """By the wall clock from one step's end to the next, so loading and logging count."""
        timed = pairwise(self.rows[WARM_UP_STEPS - 1 :])
        return statistics.median(row["tokens"] / (row["time"] - before["time"]) for before, row in timed)

    @property
    def peak_gib(self) -> float:
        return peak_gib(self.rows)

    @property
    def estimate_gib(self) -> float:
        return float(re.findall(r"Estimated peak memory: ([\d.]+) GiB", self.log)[-1])


@dataclass
class Bench:
    """A measurement is None if its run failed, and `errors` says why."""

    name: str  # The workload's, as the peers know it.
    workload: Workload
    folder: Path  # Holds `model/` and `train.jsonl` once `prepare` has been called, and the results.
    prepare: Callable[[], None] = lambda: None
    train: Callable[..., Rows] = train
    say: Callable[[str], None] = field(default_factory=lambda: partial(print, file=sys.stderr))
    keep_log: Callable[[str], None] = lambda _: None
    errors: dict[str, str] = field(default_factory=dict)
    last_error: str = ""

    def ours(self, changes: dict[str, Any]) -> Result | None:
        spec = self.workload.spec(changes)
        run = partial(self.train, spec, gpu_id=self.workload.gpu_id, stop_after=STEPS)
        return self._measure(digest(spec), "Tuneyard", json.dumps(changes), run)

    def peer(self, module: str, batch: str, *flags: str) -> Result | None:
        def run(output: Path) -> Rows:
            arguments: list[object] = [f"benchmarks.{module}", self.name, batch, self.folder, output, *flags]
            return run_trainer(arguments, output, self.workload.gpu_id, STEPS)

        return self._measure(digest([module, batch, flags]), " ".join([module, *flags]), batch, run)

    def _measure(self, key: str, trainer: str, setting: str, run: Callable[[Path], Rows]) -> Result | None:
        kept = self.folder / f"result-{key}.json"
        if not kept.exists() and key not in self.errors:
            self.say(f"{trainer} {setting}")
            try:
                result = self.run_once(setting, run)
            except TrainerError as error:
                self.errors[key] = str(error)
                self.say(str(error))
            else:
                for line in _NOTABLE.findall(result.log):
                    self.say(f"  {line}")
                self.say(f"  {result.tokens_per_second:,.0f} tokens/s, {result.peak_gib:.1f} GiB")
                kept.with_suffix(".partial").write_text(json.dumps(asdict(result)))
                kept.with_suffix(".partial").rename(kept)
        if key in self.errors:
            self.last_error = self.errors[key].strip().rpartition("\n")[2]
            return None
        return Result(**json.loads(kept.read_text()))

    def run_once(self, setting: str, run: Callable[[Path], Rows]) -> Result:
        """In a folder that is removed after it, as it may hold most of a checkpoint."""
        self.prepare()
        output = self.folder / "run"
        shutil.rmtree(output, ignore_errors=True)
        try:
            rows = run(output)
        finally:
            logs = [path for path in (output / "train.log", output.with_suffix(".log")) if path.exists()]
            self.keep_log(log := logs[0].read_text(errors="replace") if logs else "")
            shutil.rmtree(output, ignore_errors=True)
        return Result(setting, rows, log)

    def best_peer(self, case: Case, batches: Sequence[str] | None = None) -> Result | None:
        if case.against == "full":
            return self.ours({})
        if case.against == "trl":
            peers = [self.peer("trl_peer", batch, *case.peer_flags) for batch in batches or self.workload.peer_batches]
        else:
            peers = [self.peer("plain_distillation", batch) for batch in ("1", "2", "4")]
        return max(filter(None, peers), key=lambda peer: peer.tokens_per_second, default=None)

    def compare(self, case: Case, batches: Sequence[str] | None = None) -> tuple[Result | None, Result | None]:
        """Ours, and the peer at the best of its `batches`."""
        peer, ours = self.best_peer(case, batches), self.ours(case.ours)
        for quarters in (3, 2, 1):
            if case.within_peer_memory and peer and ours and ours.peak_gib > peer.peak_gib:
                tokens = self.workload.micro_batch_tokens * quarters // 4
                ours = self.ours({"resources": {"micro_batch_tokens": tokens}})
        return ours, peer
