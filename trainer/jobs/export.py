"""A job of the kind `export`."""

import logging
from pathlib import Path

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.export_report import EXPORT_REPORT, ExportReport
from tuneyard.core.files import remove_partials, write_atomically
from tuneyard.core.inputs.exportable import gguf_obstacle
from tuneyard.core.runs import Finished, Phase, RunRequest
from tuneyard.core.spec import ExportSpec, ToGguf

from ..runtime.libraries import importing
from ..runtime.reporting import Reporter
from ..runtime.stopping import unwinding_on_sigterm

log = logging.getLogger(__name__)


def run(request: RunRequest, scratch: Path, reporter: Reporter) -> Finished:
    # Imported late, as for training.
    with importing():
        from ..export.gguf.writing import export_gguf
        from ..export.hub_upload import upload
        from ..export.writing import weights_folder
        from ..modeling.source import resolve_source, settings_folder

    spec, cache = request.spec_as(ExportSpec), request.cache.folder
    options, to = spec.model_options, spec.to
    remove_partials(request.output)
    reporter.advance(Phase.LOADING)
    source = resolve_source(options, request.locations.get(options.name), cache, None)
    if isinstance(to, ToGguf) and (obstacle := gguf_obstacle(settings_folder(source), to)):
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{options.name} {obstacle}.")
    folder = weights_folder(source, options, cache, to_train=False)
    reporter.advance(Phase.EXPORTING)
    report: ExportReport
    if isinstance(to, ToGguf):
        with unwinding_on_sigterm():
            report = export_gguf(folder, to, request, scratch, reporter)
    else:
        assert request.hub_token is not None  # Without one, the hub's client would take the worker's own.
        report = upload(folder, to, request.hub_token, reporter)
    write_atomically(request.output / EXPORT_REPORT, report.model_dump_json(indent=2))
    log.info("%s", report.describe())
    return Finished()
