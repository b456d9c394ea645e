"""Specs that the first release stored, in format 1. They keep the defaults of their time."""

import json
from pathlib import Path
from typing import Any

from .. import runs
from ..spec import AnySpec, Spec

Document = dict[str, Any]

# The first release gave this to a spec that had none, and lowered it to a shorter context.
FIRST_MAX_LENGTH = 2048


def with_first_defaults(spec: Document) -> Document:
    """Write down each key that the spec leaves out, and whose default was another or did not exist."""
    is_distilled = (spec.get("loss") or {}).get("type") == "distill"
    defaults: Document = {
        "data": {"max_length": FIRST_MAX_LENGTH, "columns": {"ignore": ["*"]}, "max_dropped_fraction": 1},
        "training": {"epochs": 1, "batch_size": 32},
        "evaluation": {"metric": "eval_objective" if is_distilled else "eval_loss", "graders": []},
    }
    if compression := spec.get("compression"):
        defaults["compression"] = first_compression(compression)
    return dict(_filled(spec, defaults))


def first_compression(options: Document) -> Document:
    """The same for a spec's `compression` alone."""
    defaults: dict[str, Document] = {
        "quantize": {"format": "int2", "group_size": 128, "recipe": "published", "calibration": {"examples": 128}},
        "basis_sharing": {"recipe": "published"},
    }
    return dict(_filled(options, defaults.get(options.get("type", ""), {})))


def as_first_read(spec: AnySpec) -> AnySpec:
    """What the first release made of the document that `spec` was parsed from, or `spec` if it refused that."""
    if not isinstance(spec, Spec):
        return spec
    try:
        return Spec.model_validate(with_first_defaults(spec.model_dump(mode="json", exclude_unset=True)))
    except ValueError:  # Such as GRPO, which cannot be judged by that release's metric.
        return spec


def from_format_1(record: Any, **changes: Any) -> Any:
    """A job's record or a `resolved_spec.json` in format 2, for a validator. Anything else is left to that."""
    if not isinstance(record, dict) or record.get("format_version") != 1 or not isinstance(record.get("spec"), dict):
        return record
    return record | {"format_version": 2, "spec": with_first_defaults(record["spec"])} | changes


def holds_first_release_work(output: Path) -> bool:
    """Whether the first release began the run in this folder, and there is something to lose."""
    try:
        resolved = json.loads((output / runs.RESOLVED_SPEC).read_bytes())
    except (OSError, ValueError):
        return False
    is_old = isinstance(resolved, dict) and resolved.get("first_format", resolved.get("format_version")) == 1
    return is_old and (runs.has_results(output) or any(output.glob(f"{runs.PRECOMPUTED}/*")))


def _filled(given: Any, defaults: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(defaults, dict):
        return given
    return given | {key: _filled(given.get(key, default), default) for key, default in defaults.items()}
