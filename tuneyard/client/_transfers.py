"""Files to and from the service, in constant memory."""

import hashlib
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from tuneyard.core import runs
from tuneyard.core.files import replacing, write_atomically
from tuneyard.core.jobs.records import Artifact
from tuneyard.core.runs import RESUMING_FOLDERS

from ._connection import Connection, Outage, route
from ._errors import ClientError, ConflictError, InvalidRequestError, NotFoundError, UnavailableError

# Given the bytes that are done, and their total.
OnProgress = Callable[[int, int], object]

_READ_BY_LOADERS = (".safetensors", ".bin", ".json", ".jinja")
_ADAPTER_CONFIG, _BASE_KEY = "adapter_config.json", "base_model_name_or_path"


class _WatchedFile(io.FileIO):
    def __init__(self, path: Path, on_progress: OnProgress) -> None:
        super().__init__(path)
        self._total, self._on_progress = path.stat().st_size, on_progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self._on_progress(self.tell(), self._total)
        return chunk


def upload(connection: Connection, path: Path, on_progress: OnProgress) -> Any:
    """Bytes that the project has are not sent. A repeat starts from the beginning, and can leave a spare id."""
    if path.exists() and not path.is_file():
        message = f"{path} is not a regular file. Upload each file of a folder, and save a pipe's data first."
        raise InvalidRequestError(message, code="invalid_request")
    with path.open("rb") as content:
        known = {"sha256": hashlib.file_digest(content, "sha256").hexdigest(), "filename": path.name}
    try:
        reused = connection.call("POST", "/files/reuse", json=known)
    except ClientError as error:
        if error.status not in (404, 405):  # The second is the answer of a release without the route.
            raise
    else:
        on_progress(reused["bytes"], reused["bytes"])
        return reused
    with _WatchedFile(path, on_progress) as file:
        return connection.call("POST", "/files", files={"file": (path.name, file)})


def choose(job_id: str, available: list[Artifact], paths: Sequence[str]) -> list[Artifact]:
    def is_under(artifact: Artifact, *folders: str) -> bool:
        return any(map(PurePosixPath(artifact.path).is_relative_to, folders))

    for wanted in paths:
        if not any(is_under(artifact, wanted) for artifact in available):
            tops = ", ".join(sorted({artifact.path.partition("/")[0] for artifact in available})) or "none yet"
            raise NotFoundError(f"{job_id} has no artifact {wanted!r}. It has: {tops}.", code="not_found", status=404)
    return [each for each in available if (is_under(each, *paths) if paths else not is_under(each, *RESUMING_FOLDERS))]


def refuse_to_mix(folder: Path, available: list[Artifact], chosen: list[Artifact]) -> None:
    """transformers would load another model's `model.safetensors` in place of this one's shards, and say nothing."""
    own = {folder / artifact.path for artifact in available}
    for model in {runs.MODEL, runs.ADAPTER} & {artifact.path.partition("/")[0] for artifact in chosen}:
        for path in sorted((folder / model).glob("[!.]*")):
            if path.suffix in _READ_BY_LOADERS and path not in own:
                raise ConflictError(f"{path} belongs to another model. Download to another folder.", code="conflict")


def download(
    connection: Connection, job_id: str, chosen: list[Artifact], folder: Path, on_progress: OnProgress
) -> list[Path]:
    done, total = 0, sum(artifact.bytes for artifact in chosen)

    def report(position: int) -> None:
        # A running job's log grows after it is listed.
        on_progress(min(done + position, total), total)

    for artifact in chosen:
        path = Path(artifact.path)
        if path.anchor or ".." in path.parts:
            raise ClientError(f"The service listed {path}, which leads out of {folder}.")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / path) as file:
            _fetch(connection, route("jobs", job_id, "artifacts", *path.parts), file, report)
        done += artifact.bytes
    if any(artifact.path == f"{runs.ADAPTER}/{_ADAPTER_CONFIG}" for artifact in chosen):
        point_adapter_at_its_base(folder / runs.ADAPTER)
    return [folder / artifact.path for artifact in chosen]


def point_adapter_at_its_base(adapter: Path) -> None:
    """If it came with one. peft would look for a relative name in the current folder."""
    path = adapter / _ADAPTER_CONFIG
    for base in adapter.glob(f"{runs.ADAPTER_BASE_PREFIX}*"):
        if (config := json.loads(path.read_bytes())).get(_BASE_KEY) == f"./{base.name}":
            write_atomically(path, json.dumps(config | {_BASE_KEY: str(base.resolve())}, indent=2))


def _fetch(connection: Connection, url: str, file: BinaryIO, on_position: Callable[[int], None]) -> None:
    """After a break it asks for the rest. If the artifact has changed meanwhile, the answer has all of it."""
    outage, tag, furthest = Outage(connection), "", 0
    while True:
        rest = {"Range": f"bytes={file.tell()}-", "If-Range": tag} if tag and file.tell() else {}
        try:
            # A proxy that compressed the answer would shift the offsets.
            with connection.stream("GET", url, headers={"Accept-Encoding": "identity"} | rest) as response:
                if response.status_code != 206:
                    file.truncate(file.seek(0))
                tag = response.headers.get("ETag", "")
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    on_position(file.tell())
            return
        except UnavailableError as error:
            if file.tell() > furthest:
                furthest = file.tell()
                outage.end()
            outage.wait_or_raise(error)
