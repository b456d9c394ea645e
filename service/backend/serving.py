"""From a model's name to the `serve` job that holds it."""

import re
from typing import NamedTuple

from tuneyard.core import runs
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.jobs.projects import LimitReachedError
from tuneyard.core.jobs.records import JobRecord, Status, new_id, parse_job_reference
from tuneyard.core.spec import ModelOptions, Resources, ServeSpec
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.store.job_store import UnknownJobError

from ..access.caller import Caller
from ..access.limits import check_queue
from ..http.chat_errors import ChatError
from .aliasing import Resolver
from .context import Backend

# `job:<id>` and an alias both have one colon, so `bot:base` is an alias and `bot:live:base` the base of one.
_NAME = re.compile(r"([^:@]+:[^:@]+)(?:@([0-9]{1,10}))?(:base)?")
_SERVED = re.compile(r"job:[^@]+(@[1-9][0-9]*)?")


class Served(NamedTuple):
    job: JobRecord
    step: int | None = None
    of_base: bool = False

    @property
    def name(self) -> str:
        """The one spelling by which its server is known."""
        return f"job:{self.job.id}" + ("" if self.step is None else f"@{self.step}")


def find_model(name: str, caller: Caller, backend: Backend) -> Served:
    """The one place where a chat's `model` is read."""

    def not_found(why: str) -> ChatError:
        return ChatError(404, "model_not_found", why, "model")

    unknown = not_found(f"There is no model {name[:100]!r}. Name one of GET /v1/models, such as job:<id>.")
    if (found := _NAME.fullmatch(name)) is None:
        raise unknown
    try:
        job_id, _ = parse_job_reference(Resolver(backend.store, caller.project).name(found[1])) or ("", None)
        job = backend.store.get(job_id)
    except (UnknownJobError, SpecError):
        raise unknown from None
    if not caller.sees(job.project):
        raise unknown
    if job.spec.result != runs.MODEL:
        raise not_found(f"{job.id} is of the kind {job.spec.kind}, which makes no model. Name another job.")
    served = Served(job, None if found[2] is None else int(found[2]), found[3] is not None)
    if served.step is None and job.status is Status.SUCCEEDED:
        return served
    if served.step in (steps := backend.storage.outputs.checkpoint_steps(job)):
        return served
    lack = f"is {job.status}, and has no model" if served.step is None else f"has no checkpoint at step {served.step}"
    kept = ", ".join(f"job:{job.id}@{step}" for step in steps[-10:]) or "none"
    raise not_found(f"{job.id} {lack}. The checkpoints that it keeps: {kept}.")


def server_for(served: Served, backend: Backend) -> JobRecord:
    """The one that it has, or a new one. The store lets only one of several replicas add it."""
    job, store = served.job, backend.store
    store.require_whole()
    if server := store.server_of(served.name, job.project):
        return server
    trusts, resources = job.spec.model_options.trust_remote_code, job.spec.resources
    spec = ServeSpec(
        name=f"Chat with {job.name or job.id}"[:256],
        model=ModelOptions(name=served.name, trust_remote_code=True) if trusts else served.name,
        idle_seconds=backend.settings.chat_idle_seconds,
        resources=Resources(pool=resources.pool, device=resources.device),
    )
    try:
        Locator(backend.settings, backend.storage, store).locate(spec, job.project)
        check_queue(store.count_waiting(job.project), job.project, backend.directory)
    except SpecError as error:
        raise ChatError(409, "model_unsupported", f"The model cannot be served. {error}", "model") from error
    except LimitReachedError as error:
        if server := store.server_of(served.name, job.project):  # Which may be what has filled the queue.
            return server
        raise ChatError(503, "limit_reached", f"No server can be queued. {error}") from error
    return store.submit(new_id("job"), spec, None, job.project)


def check_server(spec: ServeSpec) -> None:
    """For one that a user submits. Under any other name, no chat would find it."""
    if not _SERVED.fullmatch(spec.model_options.name):
        raise SpecError.at("model", "should be job:<id>, job:<id>@<step> or an alias, as only a job's model is served")
