"""What a model's folder may hold. Some of its files name others, which the libraries would open anywhere."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import runs
from ..spec.model import names_hub_kernel
from ..storage.blobs import is_plain_name
from ..storage.places import Place, holds, read_start

# Each as one file, and as an index of shards. transformers tries them in this order.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")

MODEL_CARD = "README.md"
# As patterns. They and the card's header say on what terms a model, and so its export, may be passed on.
LICENCE_FILES = (
    *("*LICEN[CS]E*", "*[Ll]icen[cs]e", "*[Ll]icen[cs]e.*", "COPYING*"),
    *("*NOTICE*", "[Nn]otice", "[Nn]otice.*", "*US*E_POLICY*", "*TERMS_OF_USE*"),
)

NEEDS_SAFETENSORS = "has no safetensors weights, which TUNEYARD_REQUIRE_SAFETENSORS asks for; convert it to them"

_LARGEST_DESCRIPTION = 64 << 20
# Published models often have stale paths under these keys, which transformers replaces with the folder's own files.
_REPLACED = frozenset({"tokenizer_file", "vocab_file", "special_tokens_map_file", "added_tokens_file"})
_TOKENIZER_PATHS = frozenset({"vocab", "merges", "init_inputs"})


class Base(NamedTuple):
    """What a checkpoint was trained from: its name in that run's spec, and its path on that run's machine."""

    name: str
    folder: str | None


def has_weights(folder: Place) -> bool:
    return any(holds(folder, name) for name in (*SAFETENSORS, *PICKLED))


def is_checkpoint(folder: Place) -> bool:
    return holds(folder, runs.MANIFEST) and not has_weights(folder)


def base_of(folder: Place) -> Base | None:
    """None for a folder that is no checkpoint, or one so damaged that the trainer will not open it."""
    source = section(document(folder, runs.MANIFEST), "recipe", "source") if is_checkpoint(folder) else {}
    name, path = source.get("name"), source.get("folder")
    return Base(name, path) if isinstance(name, str) and isinstance(path, str | None) else None


def find_flaw(folder: Place, *, require_safetensors: bool) -> str | None:
    """Why it must not be loaded, in words that follow its name."""
    try:
        return next(_flaws(folder, require_safetensors), None)
    except RecursionError:
        return "has a config.json that is nested too deeply to be one; replace it"
    except TooLargeError as error:
        return f"has a {error} of over {_LARGEST_DESCRIPTION >> 20} MiB, which is too large to be one; replace it"


def _flaws(folder: Place, require_safetensors: bool) -> Iterator[str]:
    if holds(folder, "adapter_config.json"):
        yield "holds an adapter; merge that into its model, or remove adapter_config.json"
    config = document(folder, "config.json")
    for key in ("transformers_weights", "configuration_files"):
        if config.get(key) not in (None, SAFETENSORS[0]):
            yield f"names other files under {key} in its config.json; give those the usual names, and remove the key"
    if names_hub_kernel(config):
        yield "names a kernel on the hub in its config.json, which would run as code; remove that setting"
    for name, path in _named_files(folder):
        if not is_plain_name(path):
            yield f"names a file outside itself in its {name}; put that file in the folder, and name it there"
        if require_safetensors and name == SAFETENSORS[1] and not path.endswith(".safetensors"):
            yield NEEDS_SAFETENSORS
    if require_safetensors and has_weights(folder) and not any(holds(folder, name) for name in SAFETENSORS):
        yield NEEDS_SAFETENSORS


def _named_files(folder: Place) -> Iterator[tuple[str, str]]:
    """Each with the file that names it."""
    for name in (SAFETENSORS[1], PICKLED[1]):
        yield from ((name, str(shard)) for shard in section(document(folder, name), "weight_map").values())
    for name, replaced in (("tokenizer_config.json", _REPLACED), ("special_tokens_map.json", frozenset())):
        for key, value in document(folder, name).items():
            if key not in replaced and (key in _TOKENIZER_PATHS or key.endswith(("_file", "_files"))):
                values = value if isinstance(value, list | dict) and key not in ("vocab", "merges") else [value]
                yield from ((name, each) for each in values if each and isinstance(each, str))
    if is_checkpoint(folder):
        yield from ((runs.MANIFEST, path) for path in section(document(folder, runs.MANIFEST), "files"))


class TooLargeError(Exception):
    pass


def document(folder: Place, name: str) -> dict[str, Any]:
    """Empty if it is missing or broken. Whatever needs the file reports that."""
    content = read_start(folder, name, _LARGEST_DESCRIPTION + 1) or b""
    if len(content) > _LARGEST_DESCRIPTION:
        raise TooLargeError(name)
    try:
        return section(json.loads(content))
    except (ValueError, RecursionError):
        return {}


def section(value: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    return section(value.get(keys[0]), *keys[1:]) if keys else value
