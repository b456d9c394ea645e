"""Everything that can be settled, and can go wrong, before a run needs weights or a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import write_atomically
from tuneyard.core.runs import Phase, RunRequest
from tuneyard.core.spec import Spec
from tuneyard.trainer.batching.steps import StepPlan
from tuneyard.trainer.data import DataReport, PreparedData, load_tokenizer, prepare_data, prompt_ids
from tuneyard.trainer.modeling.config import context_length, load_config
from tuneyard.trainer.modeling.source import download_weights, resolve_source, settings_folder
from tuneyard.trainer.reporting import Reporter
from tuneyard.trainer.resolved import ResolvedSpec, library_versions, resolve_defaults

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    resolved: ResolvedSpec
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    data: PreparedData
    plan: StepPlan

    @property
    def spec(self) -> Spec:
        return self.resolved.spec

    @property
    def longest(self) -> int:
        return max(
            int(examples.lengths.max()) for examples in (self.data.train, self.data.eval) if examples is not None
        )


def resolve_run(
    request: RunRequest,
    *,
    precision: str,
    earlier: ResolvedSpec | None = None,
    on_progress: Callable[[int, int | None], None],
    on_report: Callable[[DataReport], None] = lambda _: None,
) -> PreparedRun:
    """Read the model's settings and the data. Nothing is written to the output folder, and no weights are read."""
    options = request.spec.model_options
    pinned = None
    if earlier is not None and earlier.model.name == options.name:
        pinned = earlier.model.commit if earlier.spec.model_options.revision == options.revision else None
    source = resolve_source(options, request.locations.get(options.name), request.cache.folder, pinned)
    folder = settings_folder(source)
    config = load_config(folder, options)
    context = context_length(config)
    spec = resolve_defaults(request.spec, context=context, precision=precision)

    tokenizer = load_tokenizer(folder, spec)
    if options.context is not None:
        tokenizer.model_max_length = options.context.length
    data = prepare_data(
        spec,
        tokenizer,
        max_length=spec.data.max_length,
        vocab_size=max(len(tokenizer), config.get_text_config().vocab_size),
        locations=request.locations,
        cache=request.cache,
        pinned_revisions=earlier.data_revisions if earlier else {},
        on_progress=on_progress,
        on_report=on_report,
    )
    for number, prompt in enumerate(spec.evaluation.prompts):
        if context is not None and len(prompt_ids(tokenizer, prompt, chat=data.is_chat)) >= context:
            message = f"evaluation.prompts.{number} fills the model's context of {context} tokens. Shorten it."
            raise RunError(ErrorCode.INVALID_SPEC, message)

    plan = StepPlan(spec, data.train.lengths)
    resolved = ResolvedSpec(
        spec=spec,
        model=source,
        data_hash=data.fingerprint,
        data_revisions=data.revisions,
        total_steps=plan.total_steps,
        versions=library_versions(),
    )
    return PreparedRun(resolved, config, tokenizer, data, plan)


def prepare_run(request: RunRequest, reporter: Reporter, *, precision: str | None, writes: bool) -> PreparedRun:
    """Resolve the run, hold it to what its folder was started with, and fetch the weights.

    `precision` is what `auto` means on this hardware, or None where the run will train elsewhere. Of several
    ranks one `writes`, before the others start.
    """
    reporter.advance(Phase.PREPARING)
    output = request.output
    earlier = ResolvedSpec.read(output)
    has_results = bool(runs.checkpoint_steps(output)) or (output / runs.MODEL).exists()
    if writes and request.may_start_over and not has_results:
        earlier = None
    if not writes:
        request = request.model_copy(update={"cache": request.cache.model_copy(update={"refresh": False})})

    def write_report(report: DataReport) -> None:
        # A refused resume must leave the earlier run's report as it was.
        if writes and earlier is None:
            write_atomically(output / runs.DATA_REPORT, report.model_dump_json(indent=2))
            for line in report.summary_lines():
                log.info("%s", line)

    def show_progress(done: int, total: int | None) -> None:
        reporter.advance(Phase.PREPARING, phase_fraction=done / total if total else None)

    choices = (request.spec.training.precision, earlier and earlier.spec.training.precision, precision)
    chosen = next((choice for choice in choices if choice not in (None, "auto")), "auto")
    run = resolve_run(
        request, precision=str(chosen), earlier=earlier, on_progress=show_progress, on_report=write_report
    )
    if earlier is not None and (changes := run.resolved.differences(earlier)):
        remedy = "use a new output folder" if request.may_start_over else "submit a new job"
        message = f"This run cannot go on from what it started with: {'; '.join(changes)}. Undo that, or {remedy}."
        raise RunError(ErrorCode.RESUME_MISMATCH, message)
    if writes and earlier is None:
        write_resolved(run.resolved, output)
    reporter.advance(Phase.PREPARING, total_steps=run.plan.total_steps)
    download_weights(run.resolved.model)
    return run


def write_resolved(resolved: ResolvedSpec, output: Path) -> None:
    write_atomically(output / runs.RESOLVED_SPEC, resolved.model_dump_json(indent=2))
