"""Resolving aliases. A job is queued with `job:<id>` in their place, so that moving one changes no job."""

from tuneyard.core.jobs.aliases import UnknownAliasError, alias_in, aliases_of, as_job_reference, with_jobs
from tuneyard.core.spec import AnySpec
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.store.alias_store import AliasStore


class Resolver:
    """For one request. Each alias is looked up once, so that all of a sweep's members get the same job."""

    def __init__(self, store: AliasStore, project: str) -> None:
        self._store, self._project = store, project
        self.jobs: dict[str, str] = {}

    def name(self, model_name: str, key: str = "model") -> str:
        """As `job:<id>[@<step>]` if it is an alias. `key` is what an error is told of."""
        if (alias := alias_in(model_name)) and alias not in self.jobs:
            try:
                self.jobs[alias] = str(self._store.alias(self._project, alias).job)
            except UnknownAliasError as error:
                raise SpecError.at(key, f"there is no alias {alias}; `tuneyard aliases list` shows them") from error
        return as_job_reference(model_name, self.jobs)

    def spec(self, spec: AnySpec) -> AnySpec:
        for key, alias in aliases_of(spec).items():
            self.name(alias, key)
        return with_jobs(spec, self.jobs)
