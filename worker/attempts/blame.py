"""Telling a job's faults from the cluster's. Only its own can fail it."""

import os
from contextlib import suppress
from pathlib import Path

from tuneyard.core.errors import DISK_FULL, ErrorCode, Failure, is_disk_full
from tuneyard.core.runs import Failed
from tuneyard.core.spec import BaseSpec
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.spec.s3_urls import SCHEME
from tuneyard.core.storage.identity import StorageAwayError
from tuneyard.core.storage.s3_client import S3Error

from ..host import health
from ..host.context import Host
from .exports import uploads


def failure_of(error: OSError) -> Failure:
    """For what the worker itself met. No job can cause that."""
    if is_disk_full(error):
        return DISK_FULL
    if isinstance(error, S3Error | StorageAwayError):
        return Failure(code=ErrorCode.STORAGE_UNREACHABLE, message=f"{str(error).removesuffix('.')}.")
    message = f"The worker could not run the trainer ({error.strerror}). Check its storage and its log."
    return Failure(code=ErrorCode.WORKER_FAULT, message=message)


def refusal(error: SpecError, spec: BaseSpec, host: Host) -> Failed:
    """The API accepted the spec. Where a machine's mounts, rights or settings have a say, it is asked again."""
    names_a_place = any(name.startswith(("/", SCHEME)) for name in (*spec.file_names, *spec.model_names))
    needs_a_setting = spec.named_graders or any(options.trust_remote_code for options in spec.models.values())
    if not names_a_place and not needs_a_setting and not uploads(spec):
        return Failed(failure=Failure(code=ErrorCode.INVALID_SPEC, message=str(error)))
    message = (
        f"{host.record.name} refuses what the API accepted. Give both the same mounts, rights and settings. {error}"
    )
    return Failed(
        failure=Failure(code=ErrorCode.WORKER_FAULT, message=f"{message.removesuffix('.')}."), is_refused=True
    )


def reconsider(failed: Failed, spec: BaseSpec, host: Host) -> Failed:
    """A broken machine makes a job fail in any way at all, so it is examined before the job is blamed."""
    verdict = health.unless_hung(host, lambda: _reconsider(failed, spec, host))
    return Failed(failure=verdict.failure) if isinstance(verdict, health.Fault) else verdict


def _reconsider(failed: Failed, spec: BaseSpec, host: Host) -> Failed:
    if (fault := health.examine(host, thoroughly=True)) is not None:
        return Failed(failure=fault.failure)
    if (root := _lost_root(spec, host)) is not None:
        message = f"{root} is missing or empty on {host.record.name}, and the job reads from it. Mount it there."
        return Failed(failure=Failure(code=ErrorCode.WORKER_FAULT, message=message))
    if failed.failure.code is ErrorCode.DISK_FULL:
        health.clear_caches(host)
    return failed


def _lost_root(spec: BaseSpec, host: Host) -> Path | None:
    paths = [Path(name) for name in (*spec.file_names, *spec.model_names) if name.startswith("/")]
    for root in host.settings.allowed_roots:
        if any(path.is_relative_to(root) for path in paths) and not _has_content(root):
            return root
    return None


def _has_content(root: Path) -> bool:
    with suppress(OSError):
        if root.is_file():
            return True
        with os.scandir(root) as entries:
            return any(entries)
    return False
