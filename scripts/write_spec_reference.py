"""Rewrites the tables of docs/spec.md from the spec's models: `python scripts/write_spec_reference.py`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tuneyard.core.spec.parsing import spec_schema

PAGE = Path(__file__).parents[1] / "docs/spec.md"
MARKER = "<!-- The rest is written by scripts/write_spec_reference.py, from the docstrings of the spec's models. -->"

_GUIDES = {
    "ModelOptions": "[Supported models](models.md)",
    "ContextExtension": "[LongAlign](methods.md#longalign)",
    "Data": "[Preparing data](data.md)",
    "Source": "[Mixing datasets](data.md#mixing-datasets)",
    "Columns": "[Mapping columns](data.md#mapping-columns)",
    "FromTeacher": "[Data written by the teacher](compression.md#data-written-by-the-teacher)",
    "GemLoss": "[GEM](methods.md#gem)",
    "DpoLoss": "[Learning from preferences](preferences.md)",
    "SimpoLoss": "[Learning from preferences](preferences.md)",
    "OrpoLoss": "[Learning from preferences](preferences.md)",
    "KtoLoss": "[Learning from preferences](preferences.md)",
    "DistillLoss": "[Distillation](compression.md#distillation)",
    "GrpoLoss": "[Learning from rewards](rewards.md)",
    "Lora": "[LoRA](methods.md#lora)",
    "Quantize": "[Quantization](compression.md#quantization)",
    "Calibration": "[Calibration](compression.md#calibration)",
    "BasisSharing": "[Basis Sharing](compression.md#basis-sharing)",
    "Training": "[Choosing settings](choosing-settings.md)",
    "Checkpointing": "[Checkpoints](outputs.md#checkpoints)",
    "Evaluation": "[Evaluating a model](evaluation.md)",
    "EvaluateSpec": "[Evaluating without training](evaluation.md#evaluating-without-training)",
    "ServeSpec": "[Chatting with a model](chat.md#servers)",
    "ExportSpec": "[Exporting](exporting.md)",
    "ToGguf": "[GGUF](exporting.md#gguf)",
    "ToHub": "[The hub](exporting.md#the-hub)",
    "Resources": "[GPUs and memory](choosing-settings.md#gpus-and-memory) and [Scheduling](scheduling.md)",
    "Profile": "[Output files](outputs.md)",
}
# Objects that share a key, and have no `type` to tell them apart.
_UNTYPED = {"HubDataset": "hub dataset", "Source": "source"}
# Upper limits from here on only keep out nonsense, and would clutter each row.
_NO_REAL_LIMIT = 10**6

Schema = dict[str, Any]


class _Place(NamedTuple):
    """Where an object first appears in a spec."""

    path: tuple[str, ...] = ()
    type: str | None = None

    @property
    def title(self) -> str:
        return f"`{'.'.join(self.path)}`" + (f" ({self.type})" if self.type else "")

    @property
    def anchor(self) -> str:
        return "#" + re.sub(r"[^\w -]", "", self.title).replace(" ", "-")


class _Reference:
    def __init__(self, spec: Schema) -> None:
        self._objects = spec["$defs"]
        training, *kinds = map(_object_name, _choices(spec))
        self._spec = self._objects[training]
        self._places: dict[str, _Place] = {}
        self._place_objects(self._spec, _Place())
        for name in kinds:
            kind = self._objects[name]["properties"]["kind"]["const"]
            self._places[name] = _Place(("kind",), kind)
            self._place_objects(self._objects[name], _Place((), kind))

    def lines(self) -> Iterator[str]:
        yield from ("## The top level", "", *self._table(self._spec))
        for name, place in self._places.items():
            section = self._objects[name]
            yield from ("", f"{'##' if len(place.path) == 1 else '###'} {place.title}", "")
            guide = f"See {_GUIDES[name]}." if name in _GUIDES else ""
            if lead := f"{_description(section)} {guide}".strip():
                yield from (lead, "")
            yield from self._table(section)

    def _place_objects(self, section: Schema, parent: _Place) -> None:
        inherited = None if parent.type in _UNTYPED.values() else parent.type
        for key, field in section["properties"].items():
            names = [name for name in map(_object_name, _choices(field) + _typed_items(field)) if name]
            for name in (name for name in names if name not in self._places):
                own_type = self._type(name) if len(names) > 1 else inherited
                self._places[name] = _Place((*parent.path, key), own_type)
                self._place_objects(self._objects[name], self._places[name])

    def _type(self, name: str) -> str | None:
        return self._objects[name]["properties"].get("type", {}).get("const") or _UNTYPED.get(name)

    def _table(self, section: Schema) -> Iterator[str]:
        yield from ("| Key | Accepts | Default | Meaning |", "|---|---|---|---|")
        is_other_kind = section is not self._spec and "kind" in section["properties"]
        for key, field in section["properties"].items():
            if is_other_kind and field == self._spec["properties"].get(key):
                continue
            if key == "type":
                yield f"| `type` | `{field['const']}` | | |"
                continue
            if not _description(field):
                raise ValueError(f"{section['title']}.{key} has no docstring; write one, for its row in {PAGE.name}")
            takes = _either([each for choice in _choices(field) for each in self._takes(choice)])
            default = "required" if key in section.get("required", ()) else _default(field["default"])
            yield f"| `{key}` | {takes} | {default} | {_description(field)} |"

    def _takes(self, choice: Schema) -> list[str]:
        if name := _object_name(choice):
            return [f"[{self._type(name) or 'object'}]({self._places[name].anchor})"]
        if "enum" in choice or "const" in choice:
            return [f"`{value}`" for value in choice.get("enum") or [choice["const"]]]
        if choice["type"] in ("integer", "number"):
            return [_number(choice)]
        if members := [each for item in _typed_items(choice) for each in self._takes(item)]:
            return [f"list of {_either(members)}"]
        plain = {"string": ["text"], "boolean": ["true", "false"], "array": ["list"], "object": ["any object"]}
        return plain.get(choice["type"], [choice["type"]])


def _choices(field: Schema) -> list[Schema]:
    members = field.get("anyOf") or field.get("oneOf")
    return [choice for member in members for choice in _choices(member)] if members else [field]


def _typed_items(field: Schema) -> list[Schema]:
    """The members of a list whose entries each have a `type`."""
    items = [item for choice in _choices(field) if "items" in choice for item in _choices(choice["items"])]
    return [item for item in items if item.get("required") == ["type"]]


def _object_name(choice: Schema) -> str:
    return str(choice.get("$ref", "").rpartition("/")[2])


def _description(schema: Schema) -> str:
    return " ".join(schema.get("description", "").split()).replace("|", r"\|")


def _either(choices: list[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def _number(choice: Schema) -> str:
    if "minimum" in choice and choice["minimum"] == choice.get("maximum"):
        return str(choice["minimum"])
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [
        f"{sign}\N{NO-BREAK SPACE}{choice[key]:g}"
        for key, sign in signs.items()
        if choice.get(key, _NO_REAL_LIMIT) < _NO_REAL_LIMIT
    ]
    return f"{choice['type']} {' and '.join(bounds)}".strip()


def _default(value: object) -> str:
    if isinstance(value, dict):
        return f"`{value['type']}`" if "type" in value else ""
    return f"`{value}`" if isinstance(value, str) else json.dumps(value).replace("e-0", "e-")


def updated_page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return "\n".join([introduction + MARKER, "", *_Reference(spec_schema()).lines(), ""])


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
