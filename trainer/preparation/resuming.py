"""Holding a run to the data that it began with, also after an upgrade that prepares the same files differently."""

import json
from pathlib import Path
from typing import Any

from tuneyard.core import runs
from tuneyard.core.files import remove_folder
from tuneyard.core.jobs.records import is_id
from tuneyard.core.runs import JobWarning, RunRequest, WarningCode
from tuneyard.core.spec import Spec
from tuneyard.core.spec.s3_urls import SCHEME

from ..data.report.counts import DataReport
from .resolved import ResolvedSpec

_CHANGED = "the data or its tokens have changed"


def kept_encodings(stored: ResolvedSpec | None, output: Path, *, resumes: bool) -> dict[str, str]:
    """Those that the first release detected, by file. If the run starts over, only uploads are surely the same."""
    if stored is None:
        return {}
    encodings = stored.encodings
    if stored.content_hash is None:
        detected = {name: file.get("encoding") for name, file in _files(_stored_report(output)).items()}
        encodings = {name: encoding for name, encoding in detected.items() if encoding not in (None, "utf-8")}
    return {name: each for name, each in encodings.items() if resumes or is_id("file", name.partition(" ")[0])}


def why_other_data(now: ResolvedSpec, earlier: ResolvedSpec, report: DataReport, request: RunRequest) -> str | None:
    """For a run whose examples have changed. None if its files have not, so that only their preparation can have."""
    if earlier.content_hash is not None:
        return None if now.content_hash == earlier.content_hash else _CHANGED
    # Format 1 has no hash of the files. Uploads and hub commits cannot change; other files are judged by their traces.
    if _entries(now.spec) != _entries(earlier.spec):
        return _CHANGED
    before, after = _files(_stored_report(request.output)), _files(report.model_dump())
    began = _first_step_time(request.output)
    for source in now.spec.data_files:
        if is_id("file", source):
            continue
        folder = f"{source.rstrip('/')}/"
        for name in sorted(each for each in before.keys() | after.keys() if each == source or each.startswith(folder)):
            path = request.locations[source] / ("" if name == source else name.removeprefix(folder))
            if name not in before or not path.exists():
                return f"{name} has been {'removed' if name in before else 'added'}"
            if name not in after:  # It belongs to a held-out split.
                continue
            if before[name]["rows"] != after[name]["rows"]:
                return f"{name} had {before[name]['rows']:,} rows and now has {after[name]['rows']:,}"
            # A fetched copy has the time of its download.
            if began is not None and not source.startswith(SCHEME) and path.stat().st_mtime > began:
                return f"{name} was written after the run began (if it was only copied, set its time back with touch)"
    return None


def forget_old_examples(output: Path) -> None:
    """Remove what was made from them. Calibration stays, as the checkpoints' weights were trained on top of it."""
    precomputation = output / runs.PRECOMPUTED
    for folder in ("teacher_data", "export", runs.GRADED):
        remove_folder(precomputation / folder)
    for path in (precomputation / "original.json", output / runs.TEACHER_DATA, output / runs.HELD_OUT_TEACHER_DATA):
        path.unlink(missing_ok=True)


def examples_changed(spec: Spec) -> JobWarning:
    message = (
        "The data's files are the same, but since an upgrade they give other examples than this job began with. It "
        f"goes on from its checkpoint with the new ones, which {runs.DATA_REPORT} describes."
    )
    if spec.data.has_eval:
        message += " Earlier evaluations no longer count for the best checkpoint or early stopping."
    return JobWarning(code=WarningCode.EXAMPLES_CHANGED, message=f"{message} To train only on those, start a new job.")


def _entries(spec: Spec) -> list[object]:
    return [spec.data.train, spec.data.eval, spec.calibration and spec.calibration.data]


def _stored_report(output: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((output / runs.DATA_REPORT).read_bytes()))
    except (OSError, ValueError):
        return {}


def _files(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    splits = filter(None, (report, report.get("eval"), report.get("calibration")))
    return {file["source"]: file for split in splits for file in split["files"]}


def _first_step_time(output: Path) -> float | None:
    try:
        with (output / runs.METRICS).open("rb") as rows:
            return float(json.loads(rows.readline())["time"])
    except (OSError, ValueError):
        return None
