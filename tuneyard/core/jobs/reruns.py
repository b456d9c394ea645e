"""The spec of a rerun: the first run's, with whatever came from the hub held to its commit."""

from typing import Any

from ..provenance import Recorded
from ..spec import AnySpec
from ..spec.editing import with_value
from ..spec.parsing import parse_spec

# In a rerun's folder in storage: what the first run recorded.
REPEATED = "repeated.json"


def pinned(spec: AnySpec, recorded: Recorded) -> AnySpec:
    document = spec.model_dump(mode="json")
    for key, model in recorded.models.items():
        if model.commit is not None:
            document = with_value(document, f"{key}.revision", model.commit)
    for key in spec.data_sources:
        sources: Any = document
        for part in key.split("."):
            sources = sources[part]
        document = with_value(document, key, _at_commits(sources, recorded.data_revisions))
    return parse_spec(document)


def _at_commits(sources: Any, commits: dict[str, str]) -> Any:
    if isinstance(sources, list):
        return [_at_commits(each, commits) for each in sources]
    if not isinstance(sources, dict):
        return sources
    if "source" in sources:
        return sources | {"source": _at_commits(sources["source"], commits)}
    dataset, revision = sources["dataset"], sources["revision"]
    return sources | {"revision": commits.get(f"{dataset}@{revision}" if revision else dataset, revision)}
