"""Where aliases are kept. Redis has each one's latest change and decides races, and storage has all changes.

records/aliases/<project>/<name>/<label>/<revision>.json     never replaced, and kept when the alias is removed
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from ..jobs.aliases import Alias, is_alias
from ..redis import keys
from ..redis.types import Commands, Pipeline
from ..storage import Storage
from ..storage.blobs import Blobs, side_by_side

log = logging.getLogger(__name__)


class _Record(Alias):
    format_version: Literal[1] = 1


@dataclass(frozen=True)
class StoredAliases:
    storage: Storage

    def _folder(self, project: str, name: str) -> Blobs:
        return self.storage.records("aliases").below(f"{project}/{name.replace(':', '/')}")

    def write(self, alias: Alias) -> None:
        folder, file = self._folder(alias.project, alias.name), f"{alias.revision:08d}.json"
        if folder.read(file) is None:
            folder.write(file, _Record(**dict(alias)).model_dump_json())

    def read(self, project: str, name: str, revision: int) -> Alias | None:
        stored = self._folder(project, name).read(f"{revision:08d}.json")
        try:
            return None if stored is None else Alias(**dict(_Record.model_validate_json(stored)))
        except ValueError:
            log.error("Change %d of the alias %s in %s is damaged, or from a newer release.", revision, name, project)
            return None

    def latest(self) -> Iterator[Alias]:
        root = self.storage.records("aliases")
        found = [
            (project, f"{name}:{label}")
            for project in root.names()
            for name in root.below(project).names()
            for label in root.below(f"{project}/{name}").names()
        ]
        return filter(None, side_by_side(lambda pair: self._latest(*pair), found))

    def _latest(self, project: str, name: str) -> Alias | None:
        """If that cannot be read the alias counts as removed, since an earlier change would name the wrong job."""
        stems = [file.removesuffix(".json") for file in self._folder(project, name).names()]
        if not (revision := max((int(stem) for stem in stems if stem.isdecimal()), default=0)):
            return None
        return self.read(project, name, revision) or Alias(
            name=name, project=project, job=None, revision=revision, changed_at=datetime.now(UTC), changed_by=""
        )


def find(client: Commands, project: str, name: str) -> Alias | None:
    """Its latest change, which may have removed it."""
    stored = client.hget(keys.aliases(project), name) if is_alias(name) else None
    return None if stored is None else Alias.model_validate_json(stored)


def write(pipe: Pipeline, alias: Alias, before: Alias | None) -> None:
    pipe.hset(keys.aliases(alias.project), alias.name, alias.model_dump_json())
    if before is not None and before.job is not None:
        pipe.srem(keys.aliases_of(before.job), alias.name)
    if alias.job is not None:
        pipe.sadd(keys.aliases_of(alias.job), alias.name)


def pointing_at(pipe: Pipeline, job_id: str) -> list[str]:
    """What it reads is watched."""
    pipe.watch(keys.aliases_of(job_id))
    return sorted(pipe.smembers(keys.aliases_of(job_id)))
