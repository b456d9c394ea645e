"""Looking at this machine without importing torch."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class Gpu(BaseModel):
    id: str = Field(description="As `CUDA_VISIBLE_DEVICES` takes it.")
    model: str
    memory_mib: int | None


class Machine(BaseModel):
    """What one node of a job would have."""

    model_config = ConfigDict(frozen=True)

    gpu: str | None = Field(description="The GPUs' model, or null for a CPU.")
    gpu_memory_mib: int | None = Field(description="Of each GPU, if it is known.")
    host_memory_mib: int = Field(description="The job's share, for all its ranks on the node.")


def host_memory_mib(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of this process's control groups, of either version."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        # A container may be shown its own group as the tree's root, under the name that it has outside.
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # No limit is spelled "max".
                limits.append(int((root / "sys/fs/cgroup" / tree / folder.relative_to("/") / name).read_text()))
    return min(limits) >> 20


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory: in this container, or else on the machine."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(counters).read_text(), re.MULTILINE):
                return int(found[1])
    return 0


def visible_gpus() -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return _select(listing.stdout, visible) if listing.returncode == 0 else []


def _select(listing: str, visible: str | None) -> list[Gpu]:
    # Named by UUID, because CUDA and nvidia-smi may number the cards differently.
    by_index = {}
    for line in listing.splitlines():
        index, uuid, memory, model = (part.strip() for part in line.split(",", 3))
        by_index[index] = Gpu(id=uuid, model=model, memory_mib=int(memory) if memory.isdecimal() else None)
    if visible is None:
        return list(by_index.values())
    selected = []
    for name in map(str.strip, visible.split(",")):
        if name.startswith("MIG-"):
            selected.append(Gpu(id=name, model="MIG instance", memory_mib=None))
        elif found := [gpu for index, gpu in by_index.items() if name == index or (name and gpu.id.startswith(name))]:
            selected.append(found[0])
        else:
            break  # CUDA too ignores everything from the first name that it doesn't know.
    return selected
