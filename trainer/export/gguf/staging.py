"""A view of a model's folder that the converter can read: plain weights, and no code that was not trusted."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tuneyard.core.inputs.exportable import architecture_of, packed_bits
from tuneyard.core.inputs.model_folders import SAFETENSORS
from tuneyard.core.launch.watchdog import note_work
from tuneyard.models._layers import Layout

from ..older_readers import edit_json

_SHARD_BYTES = 1 << 30
_PACKED_PARTS = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape")

Tensors = Iterator[tuple[str, torch.Tensor]]


def stage(folder: Path, staged: Path, *, trust_remote_code: bool) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    is_compressed = bool(quantization) or "basis_sharing" in config
    staged.mkdir()
    for path in folder.iterdir():
        is_replaced = is_compressed and ".safetensors" in path.suffixes
        if path.name in ("config.json", "tokenizer_config.json"):
            shutil.copyfile(path, staged / path.name)
        elif not (path.name.startswith(".") or is_replaced or (path.suffix == ".py" and not trust_remote_code)):
            (staged / path.name).symlink_to(path.resolve())
    if not trust_remote_code:  # For some families the converter would run a tokenizer's code unasked.
        for name in ("config.json", "tokenizer_config.json"):
            edit_json(staged / name, lambda settings: settings.pop("auto_map", None))
    if is_compressed:
        stored = _Stored(folder)
        bits = packed_bits(quantization)
        _save(_unpacked(stored, bits) if bits else _multiplied_out(stored, config), staged)
        edit_json(staged / "config.json", _as_uncompressed)


class _Stored:
    """Reads one tensor at a time, so that a model larger than memory converts."""

    def __init__(self, folder: Path) -> None:
        single, index = (folder / name for name in SAFETENSORS)
        names = [single.name] if single.exists() else sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        self.files: dict[str, Any] = {}
        for name in names:
            file: Any = safe_open(folder / name, "pt")
            self.files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self.files[name].get_tensor(name)
        return tensor


def _unpacked(stored: _Stored, bits: int) -> Tensors:
    """The converter's own unpacking takes no width that does not divide 32."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    for name in stored.files:
        layer, _, part = name.rpartition(".")
        if part not in _PACKED_PARTS:
            yield name, stored[name]
        elif part == "weight_packed":
            shape, scales = torch.Size(stored[f"{layer}.weight_shape"].tolist()), stored[f"{layer}.weight_scale"]
            codes = unpack_from_int32(stored[name], bits, shape).to(scales.dtype).unflatten(1, (scales.shape[1], -1))
            if (zero_points := f"{layer}.weight_zero_point") in stored.files:
                codes -= unpack_from_int32(stored[zero_points], bits, scales.shape, packed_dim=0)[..., None]
            yield f"{layer}.weight", (codes * scales[..., None]).flatten(1)


def _multiplied_out(stored: _Stored, config: dict[str, Any]) -> Tensors:
    layout = Layout.from_config(config["basis_sharing"])
    for name in stored.files:
        layer, is_factor, part = name.rpartition(".coefficients.")
        if not is_factor:
            if not name.endswith(".basis"):
                yield name, stored[name]
        elif part == "bias":
            yield f"{layer}.bias", stored[name]
        else:
            block, _, path = layer.removeprefix(f"{layout.blocks}.").partition(".")
            owner = int(block) - int(block) % layout.projections[path].layers_per_basis
            basis = stored[f"{layout.blocks}.{owner}.{path}.basis"]
            weight = (stored[name].float() @ basis.float().T).to(basis.dtype)
            yield f"{layer}.weight", weight.T if config["model_type"].endswith("gpt2") else weight


def _save(tensors: Tensors, staged: Path) -> None:
    shard: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(files):06d}.safetensors"
        save_file(shard, staged / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        note_work()
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            flush()
        shard[name] = tensor.contiguous()
    flush()
    (staged / SAFETENSORS[1]).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _as_uncompressed(config: dict[str, Any]) -> None:
    for each in (config, config.get("text_config") or {}):
        each.pop("quantization_config", None)
    if config.pop("basis_sharing", None):
        config["architectures"] = [architecture_of(config)]
        config["model_type"] = config["model_type"].removeprefix("basis_sharing_")
