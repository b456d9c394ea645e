"""Everything that can be settled, and can go wrong, before a run needs weights or a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.launch.metering import Activity
from tuneyard.core.runs import RunRequest
from tuneyard.core.spec import CrossEntropyLoss, ModelOptions, Spec

from ..batching.steps import StepPlan
from ..compression import compression_method
from ..data.examples import Examples
from ..data.prepare import PreparedData, prepare_data
from ..data.report.counts import DataReport
from ..data.tokenizer import load_tokenizer, prompt_ids
from ..modeling.config import context_length, load_config
from ..modeling.loading import build_skeleton
from ..modeling.source import ModelSource, resolve_source, settings_folder
from ..modeling.support import require_trainable
from ..runtime.hashing import text_hash
from ..runtime.limits import limiter
from .exam import set_exam
from .prepared import PreparedRun
from .resolved import ResolvedSpec, library_versions, resolve_defaults, with_choices
from .run_length import choose_run_length
from .teacher_tokenizer import require_same_tokenizer
from .template_source import pin_template
from .tracing import other_versions, trace_run

_CALIBRATION = "compression.calibration.data"


@limiter.doing(Activity.MODEL)
def resolve_run(
    request: RunRequest,
    *,
    precision: str,
    earlier: ResolvedSpec | None = None,
    encodings: Mapping[str, str] = {},
    on_progress: Callable[[int, int | None], None],
    on_report: Callable[[DataReport], None] = lambda _: None,
) -> PreparedRun:
    """Read the model's settings and the data. Nothing is written to the output folder, and no weights are read."""
    asked = request.spec_as(Spec)
    options = asked.model_options
    source = pinned_source(request, options, *((earlier.spec.model_options, earlier.model) if earlier else ()))
    folder = settings_folder(source)
    config = load_config(folder, options)
    require_trainable(config, options, asked.adapter)
    context = context_length(config)
    teacher, contexts = None, {"model": context}
    if (teacher_options := asked.teacher_options) is not None:
        before = (earlier.spec.teacher_options, earlier.teacher) if earlier else ()
        teacher = pinned_source(request, teacher_options, *before)
        contexts["loss.teacher"] = context_length(load_config(settings_folder(teacher), teacher_options))
    spec = resolve_defaults(asked, contexts=contexts, precision=precision)
    spec, notes = _fit_compression(spec, config)

    with limiter.doing(Activity.TEMPLATE):
        spec = pin_template(spec, folder, request.locations, earlier)
        tokenizer = load_tokenizer(folder, spec)
        if options.context is not None:
            tokenizer.model_max_length = options.context.length
        if teacher is not None:
            require_same_tokenizer(settings_folder(teacher), spec, tokenizer)

    prepare = partial(
        prepare_data,
        tokenizer=tokenizer,
        context=min(filter(None, contexts.values()), default=None),
        # Rows that pad the student's embeddings may be missing from a teacher's.
        vocab_size=max(len(tokenizer), 0 if teacher else config.get_text_config().vocab_size),
        locations=request.locations,
        cache=request.cache,
        pinned_revisions=earlier.data_revisions if earlier else {},
        pinned_encodings=encodings,
        limits=request.limits,
        on_progress=on_progress,
    )
    calibration = _prepare_calibration(spec, prepare)

    def with_calibration(report: DataReport) -> DataReport:
        if calibration is None:
            return report
        warnings = list(dict.fromkeys(report.warnings + calibration.report.warnings))
        return report.model_copy(update={"calibration": calibration.report, "warnings": warnings})

    with limiter.doing(Activity.DATA):
        data = prepare(spec, on_report=lambda report: on_report(with_calibration(report)))
        data = replace(data, report=with_calibration(data.report))
        spec, exam = set_exam(spec, data, request.endpoints, earlier.spec.evaluation if earlier else None)
        spec = _with_run_length(spec, data.train, earlier)
        plan = StepPlan(spec, data.train.lengths, data.train.group_starts)
    prompts = _encode_prompts(spec, tokenizer, context, chat=data.is_chat)
    calibrated_on = calibration.inputs if calibration else []
    files = [*data.inputs, *(each.model_copy(update={"key": _CALIBRATION}) for each in calibrated_on)]
    sources = {"model": source} | ({"loss.teacher": teacher} if teacher else {})
    resolved = ResolvedSpec(
        spec=spec,
        model=source,
        teacher=teacher,
        template_name=asked.data.template_name,
        data_hash=text_hash(data.fingerprint, calibration.fingerprint) if calibration else data.fingerprint,
        content_hash=text_hash(data.content_hash, calibration.content_hash if calibration else ""),
        encodings=dict(encodings),
        data_revisions=data.revisions | (calibration.revisions if calibration else {}),
        total_steps=plan.total_steps,
        versions=library_versions(),
        trace=trace_run(request, sources, files, spec.data.chat_template),
    )
    own_examples = calibration.train if calibration else None
    warnings = [*data.warnings, *other_versions(request, resolved.versions)]
    return PreparedRun(
        resolved, config, tokenizer, data, plan, own_examples, notes, warnings, prompts, exam, request.endpoints
    )


@limiter.doing(Activity.TEMPLATE)
def _encode_prompts(spec: Spec, tokenizer: PreTrainedTokenizerBase, context: int | None, chat: bool) -> list[list[int]]:
    prompts = [prompt_ids(tokenizer, prompt, chat=chat) for prompt in spec.evaluation.prompts]
    for number, ids in enumerate(prompts):
        if context is not None and len(ids) >= context:
            message = f"evaluation.prompts.{number} fills the model's context of {context} tokens. Shorten it."
            raise RunError(ErrorCode.INVALID_SPEC, message)
    return prompts


def _fit_compression(spec: Spec, config: PreTrainedConfig) -> tuple[Spec, list[str]]:
    """The spec with what the model decides about its compression, and what that will do."""
    if spec.compression is None:
        return spec, []
    skeleton = build_skeleton(config, spec.model_options)
    compression = with_choices(spec.compression, compression_method(spec.compression).choose(skeleton))
    return spec.model_copy(update={"compression": compression}), compression_method(compression).describe(skeleton)


def _with_run_length(spec: Spec, train: Examples, earlier: ResolvedSpec | None) -> Spec:
    """A run keeps the batch size and the epochs that it began with, whatever `auto` would choose now."""
    kept = earlier.spec.training.model_dump(include={"batch_size", "epochs"}) if earlier else {}
    examples, tokens = len(train.group_starts), int(train.lengths.sum())
    training = choose_run_length(with_choices(spec.training, kept), examples, tokens, spec.loss.feedback)
    return spec.model_copy(update={"training": training})


@limiter.doing(Activity.FILES)
def pinned_source(
    request: RunRequest,
    options: ModelOptions,
    earlier_options: ModelOptions | None = None,
    earlier: ModelSource | None = None,
) -> ModelSource:
    """A hub model stays at the commit that the run began with."""
    is_same = earlier_options and (earlier_options.name, earlier_options.revision) == (options.name, options.revision)
    pinned = earlier.commit if earlier and is_same else None
    return resolve_source(options, request.locations.get(options.name), request.cache.folder, pinned)


@limiter.doing(Activity.DATA)
def _prepare_calibration(spec: Spec, prepare: Callable[..., PreparedData]) -> PreparedData | None:
    """Calibration's own data is read as supervised data is, whole and as it stands."""
    if spec.calibration is None or spec.calibration.data is None:
        return None
    changes = {"eval": None, "eval_fraction": 0, "max_examples": None, "from_teacher": None, "train_on": "all"}
    # Nothing is learned from it, so no column can matter.
    columns = spec.data.columns.model_copy(update={"ignore": [*spec.data.columns.ignore, "*"]})
    data = spec.data.model_copy(update=changes | {"train": spec.calibration.data, "columns": columns})
    try:
        return prepare(spec.model_copy(update={"data": data, "loss": CrossEntropyLoss()}), on_report=lambda _: None)
    except RunError as error:
        message = error.message.replace("data.train", _CALIBRATION)
        raise error.reworded(message) from error
