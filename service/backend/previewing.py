"""Previews of uploads. The readers run in a short-lived process, so that no file can stall or exhaust the API."""

import logging
import os
import sys
from pathlib import Path

import anyio

from tuneyard.core.storage.uploads import Upload, Uploads
from tuneyard.reading.previews.messages import FilePreview, PreviewOptions, PreviewRequest

from .upload_slots import UploadSlots

log = logging.getLogger(__name__)

# Of a file in a bucket. Parquet and .xlsx can be read only whole.
_MOST_FETCHED_BYTES = 16 << 20
_MOST_SECONDS = 30
# It gets none of the service's secrets.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "HOME", "PYTHONHOME", "PYTHONPATH")
# Threads' stacks and Arrow's own allocator would reserve more than its limit on memory.
_FRUGAL = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}

_slots = UploadSlots(own=0, spare=2)


async def preview(uploads: Uploads, file: Upload, options: PreviewOptions) -> FilePreview | None:
    """None if the file has been deleted."""
    async with _slots.taken(file.project), anyio.TemporaryDirectory() as scratch:
        request = await anyio.to_thread.run_sync(_at_hand, uploads, file, options, Path(scratch))
        return None if request is None else await _in_own_process(request, file)


def _at_hand(uploads: Uploads, file: Upload, options: PreviewOptions, scratch: Path) -> PreviewRequest | None:
    if (opened := uploads.open(file)) is None:
        return None
    with opened.content as content:
        if isinstance(place := uploads.place(file), Path):
            return PreviewRequest(path=place, is_whole=True, options=options)
        [name] = place.files
        fetched = (scratch / name).write_bytes(content.read(_MOST_FETCHED_BYTES))
    return PreviewRequest(path=scratch / name, is_whole=fetched == file.bytes, options=options)


async def _in_own_process(request: PreviewRequest, file: Upload) -> FilePreview:
    command = [sys.executable, "-P", "-m", "tuneyard.reading.previews"]
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _FRUGAL
    with anyio.move_on_after(_MOST_SECONDS):
        ended = await anyio.run_process(command, input=request.model_dump_json().encode(), env=environment, check=False)
        if ended.returncode == 0:
            return FilePreview.model_validate_json(ended.stdout)
        log.warning("The preview of %s ended with status %d: %r", file.id, ended.returncode, ended.stderr[-1000:])
    return FilePreview(unavailable="Its first rows could not be read in the time and memory that a preview may take.")
