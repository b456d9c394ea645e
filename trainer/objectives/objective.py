"""What an objective can do for a run, in the order in which it is asked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..batching.loader import Batch, Loader
from ..batching.micro_batch import MicroBatch
from ..batching.step_sources import PlannedSteps, StepSource
from ..batching.weights import Rule
from ..building.model import Recipe
from ..grading.answering import Answerer
from ..metrics.records import Records
from ..preparation.prepared import PreparedRun
from ..runtime.ranks import Ranks
from ..runtime.reporting import Reporter
from ..runtime.result_store import ResultStore
from .extra_model import ExtraModel
from .head import CROSS_ENTROPY, ENTROPY, STATISTICS
from .module import Guidance
from .scorer import Scorer
from .sequence_loss import SequenceLoss
from .token_loss import TokenLoss


@dataclass(frozen=True)
class Setup:
    run: PreparedRun
    extra_models: Mapping[str, ExtraModel]
    loader: Loader
    ranks: Ranks
    result_store: ResultStore  # Kept across resumes.
    progress: Callable[[float], None]
    answerer: Answerer  # The model in training, to sample from.
    records: Records
    reporter: Reporter
    stop_if_asked: Callable[[], None]  # On this rank alone, for work that passes a stop on to the others.


@dataclass
class Objective:
    """As it stands, this is a loss that needs only the model's own logits."""

    loss: TokenLoss
    weighting: Rule
    # By name, the recipe of each frozen model that is held beside the trained one. Memory is planned for them.
    extra_models: ClassVar[Mapping[str, Callable[[PreparedRun], Recipe]]] = {}
    # Whether its loss compares a group's examples, which must then share a micro-batch.
    compares_groups: ClassVar[bool] = False
    has_dropout: ClassVar[bool] = True  # Where the model has any.

    def without_extra_models(self) -> "Objective":
        """What scores a model outside the loop, as for the compression report."""
        return self

    def needs_starting_model(self, run: PreparedRun, result_store: ResultStore, ranks: Ranks) -> bool:
        """Take up what it has stored about the model before the first step, and say if any is missing. Collective."""
        return False

    def start(self, setup: Setup) -> None:
        """Take the extra models, and precompute what the loss needs. Collective."""

    def score_starting_model(self, training: Scorer, evaluating: Scorer, progress: Callable[[float], None]) -> None:
        """If it needs to. The scorers run that model as a step does, and as an evaluation does. Collective."""

    def step_source(self, run: PreparedRun, loader: Loader) -> StepSource:
        return PlannedSteps(run.data.train, run.plan, loader)

    def sequence_loss(self, batch: Batch, scorer: Scorer) -> SequenceLoss | None:
        """For a step or an evaluation, a loss to use instead of `loss`. Collective.

        It is asked just before the micro-batches run, and may take a first pass of its own with the `scorer`. Its
        figures go into the step's metrics, and with `eval_` before their names into an evaluation's.
        """
        return None

    def guide(self, batch: MicroBatch) -> Guidance:
        return Guidance(None, batch.weights)

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        """What it adds to a step's metrics. `means` are the head's statistics, over the targets."""
        return {"cross_entropy": means[CROSS_ENTROPY], "entropy": means[ENTROPY]} if self.loss.needs_diagnostics else {}

    def scores(self, means: Sequence[float]) -> dict[str, float]:
        """What it adds to an evaluation's `Scores`."""
        return dict(zip(self.loss.scores, means[STATISTICS:], strict=True))
