"""The model card's account of what the model was made from."""

import re
from collections.abc import Sequence

from tuneyard.core import runs
from tuneyard.core.provenance import Ancestor, DataInput, ModelInput, Trace

_MOST_FILES = 50


def plain(text: str) -> str:
    """Users' text, as text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>&|~#!])", r"\\\1", " ".join(text.split()))


def named(model: ModelInput) -> str:
    if model.commit:
        return plain(f"{model.name} at commit {model.commit}")
    what = "the model" if model.step is None else f"step {model.step}"
    if model.job:
        return plain(f"{what} of {model.job}" + (f" (by the alias {model.alias})" if model.alias else ""))
    return plain(f"{what} in {model.name}")


def lineage(trace: Trace) -> list[str]:
    maker = trace.job or "a run of `tuneyard train`"
    repeated = f", a rerun of {trace.rerun_of}" if trace.rerun_of else ""
    facts = [f"- `{key}`: {named(model)}" for key, model in trace.models.items()]
    if trace.ancestors:
        facts += [f"- Trained before by {_ancestor(each)}" for each in trace.ancestors]
        facts.append(f"- The original base model: {named(trace.base_model)}")
    opening = f"It was made by {maker}{repeated}. `{runs.PROVENANCE}` has these facts for programs."
    return [opening, "\n".join(facts), *_files(trace.data)]


def _ancestor(run: Ancestor) -> str:
    return plain(f"{run.job or 'a local run'}{f' ({run.name})' if run.name else ''}, up to step {run.step}")


def _files(data: Sequence[DataInput]) -> list[str]:
    rows = [
        f"| `{each.key}` | {plain(each.name)}{f' at commit {each.commit}' if each.commit else ''} | `{each.sha256}` |"
        for each in data[:_MOST_FILES]
    ]
    rest = [f"`{runs.PROVENANCE}` lists {len(data) - _MOST_FILES:,} more files."] if len(data) > _MOST_FILES else []
    return ["\n".join(["| Used as | File | SHA-256 |", "|---|---|---|", *rows]), *rest] if rows else []
