"""A folder of finished pieces of slow work. Each appears whole and never changes, so attempts can share them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from tuneyard.core.files import make_subfolder, write_atomically

_TENSORS = ".safetensors"


@dataclass(frozen=True)
class ResultStore:
    folder: Path

    def names(self) -> set[str]:
        """The pieces of tensors that open. One that was cut short counts as missing, and is made again."""
        return {path.name.removesuffix(_TENSORS) for path in self.folder.glob(f"[!.]*{_TENSORS}") if _opens(path)}

    def get(self, name: str) -> dict[str, torch.Tensor]:
        return load_file(self.folder / f"{name}{_TENSORS}")

    def put(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self._write(f"{name}{_TENSORS}", save({key: value.cpu().contiguous() for key, value in tensors.items()}))

    def remove(self, name: str) -> None:
        (self.folder / f"{name}{_TENSORS}").unlink()

    def get_note(self, name: str) -> Any:
        """A piece of JSON, or None."""
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def put_note(self, name: str, value: Any) -> None:
        self._write(f"{name}.json", json.dumps(value).encode())

    def _write(self, name: str, content: bytes) -> None:
        make_subfolder(self.folder, self.folder.parents[1])
        write_atomically(self.folder / name, content)


def _opens(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except SafetensorError:
        return False
