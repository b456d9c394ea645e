"""The job store with aliases. An alias and the deletion of its job each watch what the other writes."""

from datetime import UTC, datetime

from ..jobs.aliases import Alias, UnknownAliasError
from ..jobs.records import Status
from ..jobs.transitions import JobStateError
from ..redis import keys
from ..redis.types import Pipeline
from ..storage.blobs import side_by_side
from . import aliases
from .aliases import StoredAliases
from .durable_store import DurableStore
from .job_store import job_key


class AliasStore(DurableStore):
    def move_alias(self, project: str, name: str, job_id: str | None, key_id: str) -> Alias:
        """To a job that the caller knows to be of `project`, or with None to none. It is in storage on return."""

        def body(pipe: Pipeline) -> Alias:
            before = aliases.find(pipe, project, name)
            if job_id is None and (before is None or before.job is None):
                raise UnknownAliasError(name)
            if job_id is not None:
                pipe.watch(job_key(job_id))
                if (job := self._find(pipe, job_id) or self._miss(job_id)).status is not Status.SUCCEEDED:
                    raise JobStateError(f"{job_id} is {job.status}. An alias can point only at a job that succeeded.")
            if before is not None and before.job == job_id:
                return before
            revision, now = before.revision + 1 if before else 1, datetime.fromtimestamp(keys.now(pipe), UTC)
            alias = Alias(name=name, project=project, job=job_id, revision=revision, changed_at=now, changed_by=key_id)
            pipe.multi()
            aliases.write(pipe, alias, before)
            pipe.sadd(keys.UNSAVED_ALIASES, alias.model_dump_json())
            return alias

        # Or a full disk would have the change refused, and yet in force.
        self._storage.require_present()
        self._storage.blobs.require_writable()
        alias = self._transaction(body, keys.aliases(project))
        self.save_aliases()
        return alias

    def save_aliases(self) -> None:
        """Bring storage up to date with every change, also those of a process that died."""
        for stored in self._redis.smembers(keys.UNSAVED_ALIASES):
            self._storage.require_present()
            StoredAliases(self._storage).write(Alias.model_validate_json(stored))
            self._redis.srem(keys.UNSAVED_ALIASES, stored)

    def alias(self, project: str, name: str) -> Alias:
        if (alias := self._latest_change(project, name)).job is None:
            raise UnknownAliasError(name)
        return alias

    def _latest_change(self, project: str, name: str) -> Alias:
        self.require_whole()
        if (alias := aliases.find(self._redis, project, name)) is None:
            self.require_whole()
            raise UnknownAliasError(name)
        return alias

    def aliases(self, project: str) -> list[Alias]:
        """By name."""
        self.require_whole()
        latest = map(Alias.model_validate_json, self._redis.hvals(keys.aliases(project)))
        return sorted((alias for alias in latest if alias.job is not None), key=lambda alias: alias.name)

    def aliases_of(self, job_id: str) -> list[str]:
        return sorted(self._redis.smembers(keys.aliases_of(job_id)))

    def alias_history(self, project: str, name: str, below: int | None, count: int) -> tuple[list[Alias], int]:
        """Newest first, also of one that was removed. With the oldest revision that was looked for."""
        latest, stored = self._latest_change(project, name), StoredAliases(self._storage)
        newest = latest.revision if below is None else min(latest.revision, below - 1)
        revisions = range(newest, max(newest - count, 0), -1)
        found = side_by_side(lambda at: latest if at == latest.revision else stored.read(project, name, at), revisions)
        return list(filter(None, found)), min(revisions, default=1)
