"""The stage before the GPUs: read the model's settings and the data, as training would, and fetch the weights."""

import logging
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import BaseModel
from transformers import PreTrainedTokenizerBase

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import write_atomically
from tuneyard.core.launch.metering import Activity
from tuneyard.core.runs import Phase, RunRequest
from tuneyard.core.spec import EvaluateSpec, Spec
from tuneyard.core.spec.training import Grading

from ...data.prepare import PreparedData, prepare_data
from ...data.report.counts import DataReport
from ...data.tokenizer import load_tokenizer
from ...modeling.config import context_length, load_config
from ...modeling.source import ModelSource, download_weights, settings_folder
from ...preparation.exam import Exam, set_exam
from ...preparation.resolved import library_versions, resolve_defaults
from ...preparation.resolving import pinned_source
from ...preparation.template_source import pin_template
from ...runtime.limits import limiter
from ...runtime.reporting import Reporter

log = logging.getLogger(__name__)


class ResolvedEvaluation(BaseModel):
    """Its `resolved_spec.json`."""

    format_version: Literal[2] = 2
    spec: EvaluateSpec
    model: ModelSource
    data_hash: str
    data_revisions: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True)
class PreparedEvaluation:
    spec: Spec  # A run of no steps, whose training data is what is scored.
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: PreparedData
    exam: Exam | None


def prepare_evaluation(request: RunRequest, reporter: Reporter, *, writes: bool) -> PreparedEvaluation:
    reporter.advance(Phase.PREPARING)
    if runs.has_results(request.output):
        raise RunError(ErrorCode.RESUME_MISMATCH, "The output folder holds a training run. Use a new one.")
    try:
        prepared = _resolve(request, reporter, writes=writes)
    except RunError as error:
        raise error.reworded(_as_evaluation(error.message)) from error
    if writes:
        warnings = prepared.data.warnings
        reporter.pass_on([each.model_copy(update={"message": _as_evaluation(each.message)}) for each in warnings])
        log.info(
            "%s",
            prepared.exam.describe() if prepared.exam else "No grader suits this data, so only its loss is measured.",
        )
    download_weights(prepared.source)
    return prepared


def _as_evaluation(message: str) -> str:
    """The messages about data are written for training, and this kind of job has no loss to set."""
    return re.sub(r"set loss\.type to [^;]*?, or to train (only )?on ", r"to score \1", message).replace(
        "data.train", "data.eval"
    )


def _may_be_prompts(spec: EvaluateSpec, error: RunError, reports: list[DataReport]) -> bool:
    """Many graders need no expected answer. So where no row has one, and the spec maps none, prompts will do."""
    data = spec.as_training().data
    maps_answers = any(each.columns and each.columns.response for each in data.settings_of(data.train))
    has_none = error.code in (ErrorCode.DATA_INVALID, ErrorCode.NO_TARGETS) and not (reports and reports[-1].examples)
    return bool(spec.named_graders) and has_none and not maps_answers


@limiter.doing(Activity.MODEL)
def _resolve(request: RunRequest, reporter: Reporter, *, writes: bool) -> PreparedEvaluation:
    asked, reports = request.spec_as(EvaluateSpec), list[DataReport]()
    options, path = asked.model_options, request.output / runs.RESOLVED_SPEC
    # A queued job keeps the commits that it was prepared with.
    is_pinned = path.exists() and not request.may_start_over
    earlier = ResolvedEvaluation.model_validate_json(path.read_bytes()) if is_pinned else None
    source = pinned_source(request, options, *((earlier.spec.model_options, earlier.model) if earlier else ()))
    folder = settings_folder(source)
    config = load_config(folder, options, may_be_quantized=True)
    context, rows = context_length(config), config.get_text_config().vocab_size
    spec = resolve_defaults(asked.as_training(), contexts={"model": context}, precision=asked.precision)
    with limiter.doing(Activity.TEMPLATE):
        spec = pin_template(spec, folder, request.locations, None)
        tokenizer = load_tokenizer(folder, spec)
    if (options.special_tokens or spec.data.template_tokens) and len(tokenizer) > rows:
        message = (
            f"{options.name} has no embeddings for the spec's new special tokens. Use its own template and tokens."
        )
        raise RunError(ErrorCode.INVALID_SPEC, message)

    prepare = partial(
        prepare_data,
        spec,
        tokenizer,
        context=context,
        vocab_size=rows,
        locations=request.locations,
        cache=request.cache.model_copy(update={} if writes else {"refresh": False}),
        pinned_revisions=earlier.data_revisions if earlier else {},
        limits=request.limits,
        on_progress=lambda done, total: reporter.advance(
            Phase.PREPARING, phase_fraction=done / total if total else None
        ),
        on_report=reports.append,
        grades="train",
    )
    with limiter.doing(Activity.DATA):
        try:
            data = prepare()
        except RunError as error:
            if not _may_be_prompts(asked, error, reports):
                raise
            data = prepare(as_prompts=True)
        finally:
            if writes and reports:
                write_atomically(request.output / runs.DATA_REPORT, reports[-1].model_dump_json(indent=2))
        spec, exam = set_exam(spec, data, request.endpoints)
    if writes:
        log.info("Evaluation data: %s", data.report.counts())
        grading = Grading(**{key: getattr(spec.evaluation, key) for key in Grading.model_fields})
        resolved = ResolvedEvaluation(
            spec=asked.model_copy(update={"evaluation": grading}),
            model=source,
            data_hash=data.fingerprint,
            data_revisions=data.revisions,
            versions=library_versions(),
        )
        write_atomically(path, resolved.model_dump_json(indent=2))
    if exam is not None:  # The scores are all that this job is for.
        exam = replace(exam, needed=[each.label for each in exam.graders], is_asked_for=True)
    return PreparedEvaluation(spec, source, tokenizer, data, exam)
