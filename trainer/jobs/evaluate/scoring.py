"""The stage that holds the GPUs. Each rank holds the whole model, and takes a share of the data."""

import logging
import time
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.errors import Work
from tuneyard.core.files import remove_partials, write_atomically
from tuneyard.core.runs import Phase, RunRequest, Summary

from ...building.model import DTYPES
from ...export.writing import weights_folder
from ...grading.answering import Answerer
from ...grading.held_out import Examiner, with_grades
from ...grading.results import write_results
from ...metrics.records import Records
from ...modeling.loading import load_for_inference, stop_token_ids
from ...modeling.source import ModelSource, resolve_source
from ...runtime.failures import doing
from ...runtime.gpus import has_bf16
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter
from ...training.evaluation import evaluate_model
from .prepare import prepare_evaluation

log = logging.getLogger(__name__)


def score(request: RunRequest, scratch: Path, reporter: Reporter) -> Summary:
    started, output, options, cache = time.monotonic(), request.output, request.spec.model_options, request.cache.folder
    if (place := request.locations.get(options.name)) and ModelSource(name="", folder=place).is_checkpoint:
        # Before the ranks join: in a process group, transformers saves a model on the first rank only.
        weights_folder(resolve_source(options, place, cache, None), options, cache, to_train=False)
    ranks = Ranks.join(request.device, scratch)
    with ranks.main_first():
        run = prepare_evaluation(request, reporter, writes=ranks.is_main)

    reporter.advance(Phase.LOADING)
    precision = run.spec.training.precision
    precision = ("bf16" if has_bf16(ranks.device) else "fp32") if precision == "auto" else precision
    with doing(Work.LOADING):
        folder = weights_folder(run.source, options, cache, to_train=False)
        model = load_for_inference(folder, options, DTYPES[precision])
    # The template may be another than the model's own, and end its answers otherwise.
    stops = [*stop_token_ids(model.generation_config), *run.data.end_token_ids]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops))
    log.info("Evaluating in %s, on %d x %s.", precision, ranks.count, ranks.device.type)

    def progress(fraction: float) -> None:
        reporter.advance(Phase.EVALUATING, phase_fraction=fraction)

    scores, graded, own_attention = None, None, model.config._attn_implementation
    if run.has_answers:
        with doing(Work.EVALUATION):
            scores = evaluate_model(model, run.data.train, run.spec, ranks, progress)
        log.info("loss %.4f  perplexity %.3f", scores.eval_loss, scores.eval_perplexity)
        reporter.advance(Phase.EVALUATING, eval_loss=scores.eval_loss)
    if run.exam is not None:
        answerer = Answerer(model.to(ranks.device), run.tokenizer, ranks, request.host_bytes_per_rank, own_attention)
        graded = Examiner(run.exam, request.endpoints, output, reporter).grade(answerer, 0, progress)
    scores = scores and with_grades(scores, graded)

    summary = Summary.of_evaluation(scores, time.monotonic() - started)
    if ranks.is_main:
        remove_partials(output)
        (output / runs.METRICS).unlink(missing_ok=True)
        if scores is not None:
            row = {"kind": "eval", **scores.model_dump(), "time": time.time()}
            Records(output, writes=True).append(runs.METRICS, row)
        summary.scores, summary.warnings = write_results(graded, None, output, reporter), reporter.warnings
        write_atomically(output / runs.SUMMARY, summary.model_dump_json(indent=2))
    ranks.wait()
    return summary
