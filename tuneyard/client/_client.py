"""A method for each thing that the service does."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from tuneyard.core.credentials import API_KEY_PREFIX
from tuneyard.core.export_report import EXPORT_REPORT, GgufReport, HubReport
from tuneyard.core.jobs.aliases import Alias, is_alias
from tuneyard.core.jobs.lineage import Children, Lineage
from tuneyard.core.jobs.projects import DEFAULT_PROJECT, ApiKey, NewApiKey, Project
from tuneyard.core.jobs.records import Artifact, Status, StoredFile
from tuneyard.core.settings import Settings

from . import _transfers
from ._chats import stream_answer
from ._connection import Connection, route
from ._errors import ConflictError, InvalidRequestError, NotFoundError
from ._events import follow_events
from ._results import Answer, Event, Job, Result, Sweep, SweepSummary, Worker, parse
from ._transfers import OnProgress

_Watched = TypeVar("_Watched", Job, Sweep)


def _ignore(*_: int) -> None:
    pass


def _within(project: str | None) -> dict[str, str]:
    return {"project": project} if project else {}


def _watch(read: Callable[[], _Watched], interval: float) -> Iterator[_Watched]:
    while not (state := read()).status.has_ended:
        yield state
        time.sleep(interval)
    yield state


def _last(states: Iterator[_Watched], timeout: float | None) -> _Watched:
    began = time.monotonic()
    for state in states:
        if not state.status.has_ended and timeout is not None and time.monotonic() - began >= timeout:
            raise TimeoutError(f"{state.id} is still {state.status} after {timeout:g} s.")
    return state


class Client:
    def __init__(self, url: str | None = None, *, api_key: str | None = None, patience: float = 120) -> None:
        """The defaults are `TUNEYARD_URL` and `TUNEYARD_API_KEY`.

        Once the service has answered, a break of up to `patience` seconds is waited out. With 0 nothing is repeated.
        """
        settings = Settings()
        self._connection = Connection(url or settings.url, (api_key or settings.api_key or "").strip(), patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def upload(self, path: str | os.PathLike[str], *, on_progress: OnProgress | None = None) -> StoredFile:
        """`on_progress` is given the bytes that are done, and their total."""
        self._greet()
        return parse(StoredFile, _transfers.upload(self._connection, Path(path), on_progress or _ignore))

    def files(self) -> Iterator[StoredFile]:
        """All uploads, newest first, fetched as they are consumed."""
        return self._list(StoredFile, "/files")

    def delete_file(self, file_id: str) -> None:
        self._delete(route("files", file_id))

    def validate(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Check a spec as `submit` would, and return it with its defaults. Neither model nor data is read."""
        return dict(self._connection.call("POST", "/jobs/validate", json=dict(spec))["spec"])

    def submit(self, spec: Mapping[str, Any], *, idempotency_key: str | None = None) -> Job:
        """It makes one job, however often it is repeated. Give a key of your own to extend that over runs."""
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        self._greet()
        return parse(Job, self._connection.call("POST", "/jobs", json=dict(spec), headers=headers))

    def job(self, job_id: str) -> Job:
        return parse(Job, self._connection.call("GET", route("jobs", job_id)))

    def jobs(
        self,
        *,
        status: Status | str | None = None,
        name: str | None = None,
        model: str | None = None,
        project: str | None = None,
        id_prefix: str | None = None,
        tag: str | None = None,
    ) -> Iterator[Job]:
        """The jobs that the key sees, newest first, fetched as they are consumed. `name` is a part, in any case."""
        filters = {"status": status, "name": name, "model": model, "project": project, "id_prefix": id_prefix}
        return self._list(Job, "/jobs", tag=tag, **filters)

    def watch(self, job_id: str, *, interval: float = 0.5) -> Iterator[Job]:
        """The job every `interval` seconds. The last one has ended."""
        return _watch(lambda: self.job(job_id), interval)

    def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job once it has ended, however it ended. A paused job has not. After `timeout` seconds, TimeoutError."""
        return _last(self.watch(job_id), timeout)

    def events(self, job_id: str) -> Iterator[Event]:
        """What has happened to the job, and then what happens, until it ends."""
        return follow_events(self._connection, job_id)

    def cancel(self, job_id: str) -> Job:
        return parse(Job, self._connection.call("POST", route("jobs", job_id, "cancel")))

    def pause(self, job_id: str) -> Job:
        return parse(Job, self._connection.call("POST", route("jobs", job_id, "pause")))

    def resume(self, job_id: str, *, resources: Mapping[str, Any] | None = None) -> Job:
        """Go on with a paused, failed or cancelled job. `resources` holds the keys to change."""
        path, body = route("jobs", job_id, "resume"), {"resources": dict(resources or {})}

        def if_resumed(refusal: Exception) -> Job:
            job = self.job(job_id)
            if job.status is Status.FAILED or job.pause_requested or job.cancel_requested:
                raise refusal
            return job

        return self._connection.retrying(
            lambda: parse(Job, self._connection.call_once("POST", path, json=body)), if_done={ConflictError: if_resumed}
        )

    def delete(self, job_id: str) -> None:
        self._delete(route("jobs", job_id))

    def edit(
        self,
        job_id: str,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: Sequence[str] | None = None,
        add_tags: Sequence[str] = (),
        remove_tags: Sequence[str] = (),
    ) -> Job:
        """What is None stays as it is. An empty `name` removes the name, and `tags` replaces all tags."""
        given = {"notes": notes, "tags": tags, "add_tags": add_tags, "remove_tags": remove_tags}
        body = {key: value for key, value in given.items() if value is not None}
        named = {} if name is None else {"name": name or None}
        return parse(Job, self._connection.call("PATCH", route("jobs", job_id), json=body | named))

    def rerun(self, job_id: str, *, idempotency_key: str | None = None) -> Job:
        """A new job on the same inputs. It is refused if one is gone, and fails if one has changed."""
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        self._greet()
        return parse(Job, self._connection.call("POST", route("jobs", job_id, "rerun"), headers=headers))

    def lineage(self, job_id: str) -> Lineage:
        """A job's aliases, parents, files and children."""
        return parse(Lineage, self._connection.call("GET", route("jobs", job_id, "lineage")))

    def file_lineage(self, file_id: str) -> Children:
        """The jobs that name an upload."""
        return parse(Children, self._connection.call("GET", route("files", file_id, "lineage")))

    def set_alias(self, name: str, job_id: str, *, project: str | None = None) -> Alias:
        """Make an alias such as `tickets:production`, or move it. Only an admin key can name another `project`."""
        path, body = route("aliases", name), {"job": job_id}
        return parse(Alias, self._connection.call("PUT", path, json=body, params=_within(project)))

    def alias(self, name: str, *, project: str | None = None) -> Alias:
        return parse(Alias, self._connection.call("GET", route("aliases", name), params=_within(project)))

    def aliases(self, *, project: str | None = None) -> list[Alias]:
        return list(self._list(Alias, "/aliases", project=project))

    def alias_history(self, name: str, *, project: str | None = None) -> Iterator[Alias]:
        """Its changes, newest first, fetched as they are consumed."""
        return self._list(Alias, route("aliases", name, "history"), project=project)

    def delete_alias(self, name: str, *, project: str | None = None) -> None:
        self._delete(route("aliases", name), params=_within(project))

    def logs(self, job_id: str, *, tail: int | None = None) -> bytes:
        """The log so far, or its last `tail` lines."""
        return self._log(job_id, 0, tail)[0]

    def follow_logs(self, job_id: str, *, tail: int | None = None) -> Iterator[bytes]:
        """The same, and then each new piece, until the job ends."""
        offset = 0
        for _ in self.watch(job_id):
            content, end = self._log(job_id, offset, tail)
            offset, tail = max(offset, end), None
            if content:
                yield content

    def metrics(self, job_id: str) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        rows: list[dict[str, Any]] = []
        step = 0
        while step is not None:
            page = self._connection.call("GET", route("jobs", job_id, "metrics"), params={"from_step": step})
            rows += page["data"]
            step = page["next_step"]
        return rows

    def artifacts(self, job_id: str) -> list[Artifact]:
        return list(self._list(Artifact, route("jobs", job_id, "artifacts")))

    def download(
        self,
        job_id: str,
        folder: str | os.PathLike[str],
        *,
        paths: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> list[Path]:
        """Fetch the artifacts at or under `paths` into `folder`; by default, all but what only resuming needs."""
        available = self.artifacts(job_id)
        chosen = _transfers.choose(job_id, available, [paths] if isinstance(paths, str) else paths)
        _transfers.refuse_to_mix(Path(folder), available, chosen)
        return _transfers.download(self._connection, job_id, chosen, Path(folder), on_progress or _ignore)

    def chat(
        self,
        model: str,
        messages: Sequence[Mapping[str, Any]],
        *,
        on_text: Callable[[str], None] | None = None,
        **options: Any,
    ) -> Answer:
        """The text that `job:<id>` answers. `on_text` gets it as it comes. It is not repeated after an error.

        `options` are the other keys of `POST /v1/chat/completions`. For tool calls, use OpenAI's SDK.
        """
        if options.get("tools"):
            raise InvalidRequestError("This gives only text. For tools, use OpenAI's SDK.", code="invalid_request")
        body = {"model": model, "messages": list(map(dict, messages))} | options
        return stream_answer(self._connection, body, on_text)

    def export(self, job_id: str, to: Mapping[str, Any], *, trust_remote_code: bool = False) -> Job:
        """Submit a job that exports another's model, or that of `<id>@<step>`. It gets that job's name.

        An alias can stand for the id.
        """
        named, has_step, step = job_id.partition("@")
        job = self.job(str(self.alias(named).job) if is_alias(named) else named)
        name, reference = job.name, f"job:{job.id}{has_step}{step}"
        model = {"name": reference, "trust_remote_code": True} if trust_remote_code else reference
        return self.submit({"kind": "export", "name": name, "model": model, "to": dict(to)})

    def export_report(self, job_id: str) -> GgufReport | HubReport:
        """What an export that has succeeded made."""
        report = self._connection.call("GET", route("jobs", job_id, "artifacts", EXPORT_REPORT))
        return parse(GgufReport, report) if report["type"] == "gguf" else parse(HubReport, report)

    def submit_sweep(
        self, spec: Mapping[str, Any], vary: Mapping[str, Any], *, idempotency_key: str | None = None, **options: Any
    ) -> Sweep:
        """A job for each combination of the values in `vary`. `options` are the other keys of `POST /sweeps`."""
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        body = {"spec": dict(spec), "vary": dict(vary)} | options
        self._greet()
        return parse(Sweep, self._connection.call("POST", "/sweeps", json=body, headers=headers))

    def sweep(self, sweep_id: str) -> Sweep:
        return parse(Sweep, self._connection.call("GET", route("sweeps", sweep_id)))

    def sweeps(self, *, project: str | None = None) -> Iterator[SweepSummary]:
        """The sweeps that the key sees, newest first, fetched as they are consumed."""
        return self._list(SweepSummary, "/sweeps", project=project)

    def watch_sweep(self, sweep_id: str, *, interval: float = 1) -> Iterator[Sweep]:
        """As `watch`. A sweep has ended once all its members have."""
        return _watch(lambda: self.sweep(sweep_id), interval)

    def wait_for_sweep(self, sweep_id: str, *, timeout: float | None = None) -> Sweep:
        """As `wait`."""
        return _last(self.watch_sweep(sweep_id), timeout)

    def cancel_sweep(self, sweep_id: str) -> Sweep:
        return parse(Sweep, self._connection.call("POST", route("sweeps", sweep_id, "cancel")))

    def delete_sweep(self, sweep_id: str) -> None:
        """With all its members and their models."""
        self._delete(route("sweeps", sweep_id))

    def workers(self) -> list[Worker]:
        return list(self._list(Worker, "/workers"))

    def projects(self) -> list[Project]:
        """The key's own project; for an admin key, all."""
        return list(self._list(Project, "/projects"))

    # The rest need an admin key.

    def drain(self, worker: str, *, finish: bool = False) -> Worker:
        """Offer a worker no more jobs. Those that it has save a checkpoint and move, or are left to `finish`."""
        query = {"jobs": "finish" if finish else "move"}
        return parse(Worker, self._connection.call("POST", route("workers", worker, "drain"), params=query))

    def undrain(self, worker: str) -> Worker:
        return parse(Worker, self._connection.call("DELETE", route("workers", worker, "drain")))

    def create_key(self, project: str = DEFAULT_PROJECT, *, name: str | None = None, admin: bool = False) -> NewApiKey:
        """Its `secret` cannot be asked for again. A repeat could leave a key that nobody knows of, so none is made."""
        body = {"project": project, "name": name, "admin": admin}
        return parse(NewApiKey, self._connection.call_once("POST", "/keys", json=body))

    def keys(self) -> list[ApiKey]:
        return list(self._list(ApiKey, "/keys"))

    def revoke_key(self, key_id: str) -> None:
        if key_id.startswith(API_KEY_PREFIX):
            # It would go into the URL, which proxies log.
            message = "That is a key's secret. Give its id, from `tuneyard keys list`."
            raise InvalidRequestError(message, code="invalid_request")
        self._delete(route("keys", key_id))

    def set_limits(self, project: str, **limits: int | None) -> Project:
        """Set `gpu_quota` or `max_priority`. None lifts a limit, and one that is not named stays."""
        return parse(Project, self._connection.call("PATCH", route("projects", project), json=limits))

    def _greet(self) -> None:
        """Only a service that has answered is waited for. And a wrong key is refused before a long upload."""
        if not self._connection.has_answered:
            self._connection.call("GET", "/files", params={"limit": 1})

    def _list(self, kind: type[Result], path: str, **filters: str | None) -> Iterator[Result]:
        query = {name: str(value) for name, value in filters.items() if value}
        while True:
            page = self._connection.call("GET", path, params=query)
            yield from (parse(kind, each) for each in page["data"])
            if not page.get("has_more"):
                return
            query["cursor"] = page["next_cursor"]

    def _log(self, job_id: str, offset: int, tail: int | None) -> tuple[bytes, int]:
        """With the offset of its end."""
        path, query = route("jobs", job_id, "logs"), {"offset": offset} | ({} if tail is None else {"tail": tail})
        response = self._connection.retrying(lambda: self._connection.read("GET", path, params=query))
        return response.content, int(response.headers["X-Next-Offset"])

    def _delete(self, path: str, **options: Any) -> None:
        self._connection.retrying(
            lambda: self._connection.call_once("DELETE", path, **options), if_done={NotFoundError: lambda _: None}
        )
