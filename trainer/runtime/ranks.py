"""The process group, and the few collectives that the trainer needs beside DeepSpeed's."""

import operator
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tuneyard.core import runs

from .gpus import open_gpu
from .transport import NcclTransport, capture_nccl_log

T = TypeVar("T")

# Ranks wait for one another through downloads and data preparation. A dead rank is the launcher's to notice.
TIMEOUT = timedelta(hours=24)
_POLL_SECONDS = 0.02


def _meet(scratch: Path, index: int, count: int) -> Any:
    """The ranks of one node meet in a file, and need no port."""
    if not (address := os.environ.get(runs.RENDEZVOUS)):
        return dist.HashStore() if count == 1 else dist.FileStore(str(scratch / "rendezvous"), count)  # type: ignore[attr-defined]
    rendezvous = runs.Rendezvous.model_validate_json(address)
    # Rank 0 serves on a socket that its worker has held since choosing the port, so no other job can take it.
    listener = int(os.environ[runs.LISTENER_FD]) if index == 0 else None
    return dist.TCPStore(  # type: ignore[attr-defined]
        rendezvous.address, rendezvous.port, count, is_master=index == 0, timeout=TIMEOUT, master_listen_fd=listener
    )


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device
    store: Any = field(default_factory=dist.HashStore)  # type: ignore[attr-defined]
    nccl_log: Path | None = None

    @classmethod
    def join(cls, device_type: str, scratch: Path) -> "Ranks":
        import deepspeed  # Here, so that the stages without a process group never import it.

        index, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device, nccl_log = torch.device("cpu"), None
        if device_type == "cuda":
            device = open_gpu(int(os.environ["LOCAL_RANK"]))
            nccl_log = capture_nccl_log(scratch / f"nccl-{index}.log")
        # Otherwise DeepSpeed's first start on a CPU spends minutes compiling an all-reduce, and needs a compiler.
        # It reads no other entry of this table, and filling the table in would take seconds more.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        backend = "nccl" if device_type == "cuda" else "gloo"
        store, bound = _meet(scratch, index, count), device if device_type == "cuda" else None
        dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=TIMEOUT, device_id=bound)
        # DeepSpeed adopts the process group.
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, rank=index, world_size=count, timeout=TIMEOUT)
        return cls(index, count, device, store, nccl_log)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, values: torch.Tensor) -> torch.Tensor:
        """Overwrite the values with the main rank's."""
        if self.count > 1:
            dist.broadcast(values, 0)
        return values

    def wait(self) -> None:
        """Until every rank is here."""
        self.any(False)

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.sum(torch.tensor(int(flag), device=self.device)))

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the main rank alone; the others wait for its result."""
        result: list[Any] = [compute() if self.is_main else None]
        if self.count > 1:
            dist.broadcast_object_list(result)
        return result[0]  # type: ignore[no-any-return]

    def gather(self, value: T) -> list[T]:
        """Each rank's, on all of them."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def tensors_of(self, source: int, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """That rank's tensors, on each rank's device."""
        tensors = {name: each.to(self.device).contiguous() for name, each in own.items() if self.index == source}
        if self.count > 1:
            described: list[Any] = [{name: (each.shape, each.dtype) for name, each in tensors.items()}]
            dist.broadcast_object_list(described, source)
            for name, (shape, dtype) in described[0].items():
                if self.index != source:
                    tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
                dist.broadcast(tensors[name], source)
        return tensors

    def transport(self) -> NcclTransport | None:
        """What all ranks use, or None without NCCL. Collective."""
        if self.nccl_log is None:
            return None
        self.wait()
        return reduce(operator.or_, self.gather(NcclTransport.read(self.nccl_log)))

    def post(self, key: str, text: str) -> None:
        """Leave a text for `collect`. Unlike the collectives, these two may be used from any thread."""
        self.store.set(key, text)

    def collect(self, key: str, *, and_forget: bool = False) -> bytes:
        # The store's own wait would hold its lock against other threads.
        while not self.store.check([key]):
            time.sleep(_POLL_SECONDS)
        text: bytes = self.store.get(key)
        if and_forget:
            self.store.delete_key(key)
        return text

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.wait()
        yield
        if self.is_main:
            self.wait()
