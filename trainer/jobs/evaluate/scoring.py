"""The stage that holds the GPUs. Each rank holds the whole model, and takes a share of the data."""

import logging
import os
import time
from pathlib import Path

import torch

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError, Work
from tuneyard.core.files import remove_partials, write_atomically
from tuneyard.core.runs import Phase, RunRequest, Summary

from ...building.model import DTYPES
from ...export.writing import weights_folder
from ...grading.answering import Answerer
from ...grading.held_out import Examiner, with_grades
from ...grading.results import write_results
from ...metrics.records import Records
from ...modeling.loading import load_for_inference, stop_token_ids
from ...runtime.failures import doing
from ...runtime.gpus import has_bf16, open_gpu
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter
from ...training.evaluation import evaluate_model
from .prepare import prepare_evaluation

log = logging.getLogger(__name__)


def score(request: RunRequest, scratch: Path, reporter: Reporter) -> Summary:
    started, output, options = time.monotonic(), request.output, request.spec.model_options
    run = prepare_evaluation(request, reporter, writes=os.environ["RANK"] == "0")
    reporter.advance(Phase.LOADING)
    device = open_gpu(int(os.environ["LOCAL_RANK"])) if request.device == "cuda" else torch.device("cpu")
    if (precision := run.spec.training.precision) == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    # Before the ranks join. In a process group, saving a checkpoint's model and unpacking one would be collective.
    with doing(Work.LOADING):
        folder = weights_folder(run.source, options, request.cache.folder, to_train=False)
        model = load_for_inference(folder, options, DTYPES[precision])
    ranks = Ranks.join(request.device, scratch)
    if len(set(ranks.gather((run.source.identity, run.data.fingerprint)))) > 1:
        raise RunError(ErrorCode.RESUME_MISMATCH, "The ranks have different models or data. Give them the same files.")
    # The template may be another than the model's own, and end its answers otherwise.
    stops = [*stop_token_ids(model.generation_config), *run.data.end_token_ids]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops))
    log.info("Evaluating in %s, on %d x %s.", precision, ranks.count, ranks.device.type)

    def progress(fraction: float) -> None:
        reporter.advance(Phase.EVALUATING, phase_fraction=fraction)

    scores, graded, own_attention = None, None, model.config._attn_implementation
    if run.data.has_answers:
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
