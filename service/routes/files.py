"""The data files that users upload."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from tuneyard.core.jobs.projects import ProjectName
from tuneyard.core.jobs.records import StoredFile
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.storage.uploads import CURSOR_PATTERN, Upload, position
from tuneyard.reading.previews.messages import FilePreview, PreviewOptions

from ..backend.context import UsesBackend, UsesCaller
from ..backend.previewing import preview
from ..backend.uploading import documented_body, store_upload
from ..http import downloads
from ..http.downloads import UsesDownload
from ..http.errors import documented

router = APIRouter(prefix="/files", tags=["files"])


class FilePage(BaseModel):
    data: list[StoredFile]
    has_more: bool
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page.")


class KnownContent(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$", description="Of the file's bytes, in hexadecimal.")
    filename: str = Field(min_length=1, max_length=1024)


def _unknown(file_id: str) -> HTTPException:
    return HTTPException(404, f"There is no file {file_id[:64]!r}.")


def _file(file_id: str, backend: UsesBackend, caller: UsesCaller) -> Upload:
    file = backend.storage.uploads.find(file_id)
    if file is None or not caller.sees(file.project):
        raise _unknown(file_id)
    return file


UsesFile = Annotated[Upload, Depends(_file)]


@router.post("", status_code=201, openapi_extra=documented_body(), responses=documented(400, 408, 409, 413))
async def upload_file(request: Request, backend: UsesBackend, caller: UsesCaller) -> StoredFile:
    """Store a file. Its `id` can stand for it in `data.train`, `data.eval` or `data.chat_template`."""
    return await store_upload(request, caller.project, backend)


@router.post("/reuse", status_code=201, responses=documented(404))
def reuse_file(known: KnownContent, backend: UsesBackend, caller: UsesCaller) -> StoredFile:
    """Make a new file of bytes that the key's own project has already, without sending them again."""
    if (file := backend.storage.uploads.reuse(known.filename, known.sha256.lower(), caller.project)) is None:
        raise HTTPException(404, "The project has no file with this SHA-256. Upload it with POST /files.")
    backend.storage_use.note_size(file, file.bytes)
    return file


@router.get("")
def list_files(
    backend: UsesBackend,
    caller: UsesCaller,
    project: Annotated[ProjectName | None, Query(description="For an admin key, which sees all.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=CURSOR_PATTERN)] = None,
) -> FilePage:
    """List uploads, newest first."""
    if project is not None and not caller.sees(project):
        return FilePage(data=[], has_more=False, next_cursor=None)
    files = backend.storage.uploads.listed(limit + 1, project or caller.scope, cursor)
    has_more = len(files) > limit
    return FilePage(data=files[:limit], has_more=has_more, next_cursor=position(files[-2]) if has_more else None)


@router.get("/{file_id}", responses=documented(404))
def get_file(file: UsesFile) -> StoredFile:
    return file


@router.get("/{file_id}/content", response_class=StreamingResponse, responses=downloads.RESPONSES)
def download_file(file: UsesFile, backend: UsesBackend, download: UsesDownload) -> StreamingResponse:
    if (opened := backend.storage.uploads.open(file)) is None:
        raise _unknown(file.id)
    return download.respond(opened)


@router.post("/{file_id}/preview", responses=documented(404))
async def preview_file(file: UsesFile, backend: UsesBackend, options: PreviewOptions | None = None) -> FilePreview:
    """The file's columns and first rows, and what a job with these keys of `data` would make of them."""
    if (shown := await preview(backend.storage.uploads, file, options or PreviewOptions())) is None:
        raise _unknown(file.id)
    return shown


@router.delete("/{file_id}", status_code=204, responses=documented(404, 409))
def delete_file(file: UsesFile, backend: UsesBackend) -> None:
    """Delete an upload that no unfinished job names. A job that has ended cannot be resumed without it."""
    backend.redis_disk.keep_writable()
    if user := backend.store.mark_for_deletion(file.id):
        raise JobStateError(f"{file.id} is the data of {user}. Delete it once that has ended.")
    try:
        is_freed = backend.storage.uploads.delete(file)
    except OSError:
        with suppress(OSError):
            if backend.storage.uploads.find(file.id):
                backend.store.unmark(file.id)
        raise
    if is_freed:
        backend.storage_use.note_size(file, 0)
