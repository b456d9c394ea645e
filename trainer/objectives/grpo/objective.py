"""GRPO as an objective: its step source, and the loss of each step that the source brings."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from tuneyard.core import runs
from tuneyard.core.spec import GrpoLoss
from tuneyard.grading.panel import Panel

from ...batching.loader import Batch, Loader
from ...batching.micro_batch import MicroBatch
from ...batching.step_sources import StepSource
from ...metrics.records import read_rows
from ...preparation.prepared import PreparedRun, teacher_recipe
from ..head import spans
from ..objective import Objective, Setup
from ..scorer import Scorer
from ..sequence_loss import SequenceLoss
from ..token_loss import TokenLoss, cross_entropy
from .loss import PolicyLoss
from .rollouts import GroupSampler
from .signal import SignalWatch
from .steps import SampledSteps


class Grpo(Objective):
    has_dropout: ClassVar = False

    def __init__(self, options: GrpoLoss) -> None:
        super().__init__(TokenLoss(cross_entropy), "token")
        self._options = options

    def start(self, setup: Setup) -> None:
        self._setup = setup

    def step_source(self, run: PreparedRun, loader: Loader) -> StepSource:
        setup, options = self._setup, self._options
        # What it starts, it keeps for the whole run. That ends with this process.
        sampler = GroupSampler(options, run, setup.answerer, Panel(options.rewards, run.endpoints), setup.stop_if_asked)
        rows = read_rows(setup.records.output / runs.METRICS)
        has_had_signal = setup.ranks.from_main(lambda: any(map(SignalWatch.shows_signal, rows)))
        watch = SignalWatch(options, setup.reporter, setup.ranks.is_main, has_had_signal)
        self._steps = SampledSteps(options, setup, loader, sampler, watch)
        return self._steps

    def sequence_loss(self, batch: Batch, scorer: Scorer) -> SequenceLoss:
        steps, device, sampled = self._steps, scorer.ranks.device, None
        if steps.sampled.log_probabilities is not None:
            sampled = torch.tensor(steps.sampled.log_probabilities, dtype=torch.float64, device=device)
        elif self._options.updates > 1:
            steps.keep(scorer.targets(batch, self._options.temperature).tolist())
        advantages = torch.from_numpy(steps.advantages).to(device)
        return PolicyLoss(self._options, advantages, steps.total_weight, sampled, self._reference(batch))

    def _reference(self, batch: Batch) -> Tensor | None:
        return None

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        return self._steps.sampled.figures


class GrpoWithReference(Grpo):
    """The answers are new at every step, so the reference has to stay in memory."""

    extra_models: ClassVar = {"reference": teacher_recipe}

    @torch.no_grad()
    def _reference(self, batch: Batch) -> Tensor:
        setup = self._setup
        values = torch.zeros(int(batch.target_counts.sum()), dtype=torch.float64, device=setup.ranks.device)
        for each in setup.loader.micro_batches(batch, batch.weights_by(self.weighting)):
            if not each.is_dummy:
                on_device = each.to(setup.ranks.device)
                scored = self._log_probabilities(on_device)  # The other slices' attention needs this one's too.
                if each.has_targets:
                    values[on_device.step_targets] = scored.double()
        return setup.ranks.sum(values)

    def _log_probabilities(self, batch: MicroBatch) -> Tensor:
        model, temperature = self._setup.extra_models["reference"], self._options.temperature
        logits, chunks = model.logits(batch, batch.positions), spans(len(batch.targets), model.chunk_targets)
        return -torch.cat([cross_entropy(logits(span).float() / temperature, batch.targets[span]) for span in chunks])
