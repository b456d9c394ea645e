"""Scoring held-out data. The result is a sum over all examples, so it is the same however they are dealt."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from tuneyard.core.errors import diverged
from tuneyard.core.runs import Scores
from tuneyard.core.spec import Spec

from ..batching.loader import Loader
from ..batching.micro_batch import MicroBatch
from ..building.placing import place
from ..data.examples import Examples, Indices
from ..forward.install import install_paths, loader_for
from ..objectives import build_objective
from ..objectives.head import CORRECT, CROSS_ENTROPY, ENTROPY
from ..objectives.module import Output, TrainingModule
from ..objectives.objective import Objective
from ..objectives.scorer import Forward, Scorer
from ..objectives.totals import Totals
from ..planning.planning import evaluation_capacity, head_chunk
from ..runtime.ranks import Ranks

_LARGEST_EXPONENT = 700  # Keeps a perplexity finite, which JSON needs.


@torch.no_grad()
def evaluate(
    forward: Forward,
    objective: Objective,
    ranks: Ranks,
    loader: Loader,
    examples: Examples,
    spec: Spec,
    step: int,
    between: Callable[[float], None],
) -> Scores:
    """`between` is called on all ranks before each micro-batch, with the share that is done."""
    whole = loader.batch(examples, np.arange(len(examples)))
    sequence_loss = objective.sequence_loss(whole, Scorer(forward, loader, ranks, partial(between, 0)))
    totals, spread = Totals(ranks), torch.zeros(2, dtype=torch.float64, device=ranks.device)
    for done, batch in loader.in_parts(whole, whole.weights_by(objective.weighting)):
        between(done)
        on_device = batch.to(ranks.device)
        totals.add(on_device, output := forward(on_device, sequence_loss))
        spread += _moments(on_device, output)

    sums, counts = totals.over_ranks(), whole.target_counts[whole.is_counted]
    means = [total / int(counts.sum()) for total in sums.statistics]
    loss = means[CROSS_ENTROPY]
    if not math.isfinite(loss + sums.loss):
        raise diverged(f"The evaluation loss at step {step} is not finite")
    strided = _perplexity(sums.example_cross_entropy / len(counts)) if spec.evaluation.stride else None
    return Scores(
        step=step,
        eval_loss=loss,
        eval_objective=sums.loss,
        eval_perplexity=_perplexity(loss),
        eval_accuracy=means[CORRECT],
        eval_entropy=means[ENTROPY],
        eval_strided_perplexity=strided,
        eval_loss_error=_standard_error(loss, ranks.sum(spread), counts),
        **objective.scores(means),
        **{f"eval_{name}": value for name, value in sums.figures.items()},
    )


def evaluate_model(
    model: PreTrainedModel, examples: Examples, spec: Spec, ranks: Ranks, between: Callable[[float], None]
) -> Scores:
    """Score a model that is in no engine. It comes from the host, and is left on the device."""
    on_gpu = ranks.device.type == "cuda"
    share = len(examples.group_starts) < len(examples) and spec.resources.share_prefixes is not False
    [path] = install_paths([model], spec, int(examples.lengths.max()), ranks, share=share)
    objective = build_objective(spec.loss).without_extra_models()
    module = TrainingModule(place(model, ranks), path, objective.loss, head_chunk(on_gpu), compiled=False)
    loader = loader_for(path, evaluation_capacity(spec.resources, on_gpu), ranks)
    return evaluate(module.eval(), objective, ranks, loader, examples, spec, 0, between)


def _moments(batch: MicroBatch, output: Output) -> torch.Tensor:
    """Over its examples: the sum of each one's loss squared, and of its loss times its targets."""
    is_real = (batch.example_shares > 0).double()
    values = torch.stack([output.statistics[CROSS_ENTROPY] * is_real, is_real])
    by_example = batch.example_totals(values)
    return by_example @ by_example[0] / batch.group.size


def _standard_error(loss: float, moments: torch.Tensor, targets: Indices) -> float | None:
    """Of a ratio of sums. An example's targets are not independent, so it is the examples that count."""
    if (count := len(targets)) < 2:
        return None
    squares, products = moments.tolist()
    residuals = squares - 2 * loss * products + loss**2 * float(np.square(targets, dtype=np.float64).sum())
    return math.sqrt(max(0, residuals) * count / (count - 1)) / int(targets.sum())


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))
