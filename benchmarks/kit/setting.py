"""What the stages share: the machine, the workloads at its size, and a folder that outlasts each stage."""

import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, digest, versions
from benchmarks.kit.findings import Report
from benchmarks.kit.forks import Forks
from benchmarks.processes import apart
from benchmarks.workloads import WORKLOADS, Workload, llama, write_model, write_random_examples
from tuneyard.core.hardware import Gpu

ROOT = Path(__file__).parents[2]
_ONE_B = WORKLOADS["1b"]
_TOY = replace(WORKLOADS["smoke"], resources=_ONE_B.resources)


def _even(workload: Workload, length: int, examples: int, **changes: Any) -> Workload:
    return replace(workload, shortest=length, longest=length, examples_per_step=examples, resources={}, **changes)


_THREE_B = replace(_ONE_B, description="Llama-3.2-3B's shape", shape=llama(3072, 8192, 28, 24, 8, 128_256))
_SMALL = replace(WORKLOADS["cpu"], precision="bf16", examples_per_step=64, micro_batch_tokens=2048)
# Each at full size, and for a rehearsal.
_WORKLOADS = {
    "1b": (_ONE_B, _TOY),
    "8b": (WORKLOADS["8b"], _TOY),
    "long": (WORKLOADS["long"], _even(_TOY, 512, 1)),
    "135m": (_SMALL, WORKLOADS["smoke"]),
    "prefixed": (replace(_ONE_B, shared_prefix=256), replace(_TOY, shared_prefix=16)),
    "one-example": (_even(_ONE_B, 32, 1), _even(_TOY, 32, 1)),
    "even-1b": (_even(_ONE_B, 2048, 8, micro_batch_tokens=4096), _even(_TOY, 32, 4)),
    "even-3b": (_even(_THREE_B, 2048, 4, micro_batch_tokens=4096), _even(_TOY, 32, 4)),
}


@dataclass
class Kit:
    gpus: list[Gpu]
    work: Path
    tokenizer: str
    chats: Path
    compile: bool | None  # None is all runs on a GPU, and in a rehearsal those that are about the compiler.
    report: Report
    forks: Forks
    _benches: dict[str, Bench] = field(default_factory=dict)

    @property
    def is_rehearsal(self) -> bool:
        return not self.gpus

    @property
    def may_compile(self) -> bool:
        return self.compile is not False

    def workload(self, name: str, *, tries_compiler: bool = False) -> Workload:
        workload = _WORKLOADS[name][self.is_rehearsal]
        if self.is_rehearsal or not self.may_compile:
            compiles = tries_compiler if self.compile is None else self.compile
            return replace(workload, resources=workload.resources | {"compile": compiles, "zero_stage": 2})
        return workload

    @cached_property
    def measured(self) -> Path:
        """A measurement is used again only on this machine, with this code."""
        parts = ("benchmarks", "trainer", "tuneyard/core", "tuneyard/models")
        code = [path.read_text() for part in parts for path in sorted((ROOT / part).rglob("*.py"))]
        return self.work / "measured" / digest([code, versions(), socket.gethostname(), str(self.gpus)])

    def bench(self, name: str, *, tries_compiler: bool = False) -> Bench:
        workload = self.workload(name, tries_compiler=tries_compiler)
        if (key := digest(str(workload))) not in self._benches:
            folder, log = self.measured / key, self.report.log
            folder.mkdir(parents=True, exist_ok=True)
            known_as, prepare = "smoke" if self.is_rehearsal else name, partial(self._prepare, workload, folder)
            self._benches[key] = Bench(known_as, workload, folder, prepare, self.forks.train, log, log)
        return self._benches[key]

    def _prepare(self, workload: Workload, folder: Path) -> None:
        model = self._model_folder(workload)
        write_once(model, lambda partial: apart(write_model, "llama", workload.shape, partial, workload.on_gpu))
        write_once(folder / "train.jsonl", partial(write_random_examples, workload))
        if not (folder / "model").is_symlink():
            (folder / "model").symlink_to(model)

    def _model_folder(self, workload: Workload) -> Path:
        return self.work / f"model-{digest([workload.shape, workload.precision])}"

    def remove_model(self, name: str) -> None:
        """To make room on the disk. The main workload's stays."""
        if (folder := self._model_folder(self.workload(name))) != self._model_folder(self.workload("1b")):
            shutil.rmtree(folder, ignore_errors=True)


def write_once(path: Path, write: Callable[[Path], None]) -> None:
    """Whole or not at all, as time may run out meanwhile."""
    if not path.exists():
        unfinished = path.with_name(f"{path.name}.partial")
        try:
            write(unfinished)
            unfinished.rename(path)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
