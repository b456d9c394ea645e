"""The process group, and the few collectives that the trainer needs beside DeepSpeed's."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError

T = TypeVar("T")

# Ranks wait for one another through downloads and data preparation. A dead rank is the launcher's to notice.
_TIMEOUT = timedelta(hours=24)


def _meet(rendezvous: runs.Rendezvous, index: int, count: int) -> Any:
    """Rank 0 serves on a socket that its worker has held since choosing the port, so no other job can take it."""
    listener = int(os.environ[runs.LISTENER_FD]) if index == 0 else None
    return dist.TCPStore(  # type: ignore[attr-defined]
        rendezvous.address, rendezvous.port, count, is_master=index == 0, timeout=_TIMEOUT, master_listen_fd=listener
    )


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device

    @classmethod
    def join(cls, device_type: str, scratch: Path) -> "Ranks":
        index, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if device_type == "cuda":
            if not torch.cuda.is_available():
                raise RunError(
                    ErrorCode.TRAINER_CRASHED,
                    f"This machine has GPUs, but torch {torch.__version__} cannot use them. Install a CUDA build of "
                    "torch that suits the driver, or set CUDA_VISIBLE_DEVICES to an empty value to train on the CPU.",
                )
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        # Otherwise DeepSpeed's first start on a CPU spends minutes compiling an all-reduce, and needs a compiler.
        # It reads no other entry of this table, and filling the table in would take seconds more.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        backend = "nccl" if device_type == "cuda" else "gloo"
        if rendezvous := os.environ.get(runs.RENDEZVOUS):
            store = _meet(runs.Rendezvous.model_validate_json(rendezvous), index, count)
            bound = device if device_type == "cuda" else None
            dist.init_process_group(
                backend, store=store, rank=index, world_size=count, timeout=_TIMEOUT, device_id=bound
            )
        # DeepSpeed adopts a process group that exists. The ranks of one node meet in a file, and need no port.
        deepspeed.init_distributed(
            backend,
            auto_mpi_discovery=False,
            init_method=(scratch / "rendezvous").as_uri(),
            rank=index,
            world_size=count,
            timeout=_TIMEOUT,
        )
        return cls(index, count, device)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.sum(torch.tensor(int(flag), device=self.device)))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the main rank alone; the others wait for its result."""
        result: list[Any] = [compute() if self.is_main else None]
        dist.broadcast_object_list(result)
        return result[0]  # type: ignore[no-any-return]

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            dist.barrier()
        yield
        if self.is_main:
            dist.barrier()
