"""What the loop remembers beside the weights. The data position and the learning rate follow from `step`."""

from pydantic import BaseModel, Field

from tuneyard.core.runs import Scores
from tuneyard.core.spec import GrpoLoss, Spec


def shortfall(scores: Scores, spec: Spec) -> float:
    """The figure that the run is judged by, turned so that lower is better."""
    if spec.is_judged_by_grader:
        return -scores.graded[spec.metric]
    return float(getattr(scores, spec.metric)) * (-1 if spec.metric == "eval_preference_accuracy" else 1)


def as_progress(scores: Scores | None, spec: Spec) -> dict[str, float | None]:
    """The fields of `Progress` that an evaluation sets."""
    if scores is None:
        return {}
    if isinstance(spec.loss, GrpoLoss):
        return {"eval_reward": scores.graded.get(spec.loss.score)}
    names = {"eval_loss", "eval_objective", "eval_preference_accuracy"} if spec.loss.feedback else {"eval_loss"}
    return scores.model_dump(include=names)


class TrainingState(BaseModel):
    step: int = 0
    evaluated_step: int = -1
    first_loss: float | None = None
    last_loss: float | None = None
    first_reward: float | None = Field(default=None, exclude_if=lambda value: value is None)
    last_reward: float | None = Field(default=None, exclude_if=lambda value: value is None)
    initial_eval: Scores | None = None
    last_eval: Scores | None = None
    best_eval: Scores | None = None
    loss_to_beat: float | None = None
    evaluations_without_gain: int = 0
    examples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    train_seconds: float = 0
    run_seconds: float = 0

    def record_step(self, loss: float, examples: int, tokens: int, supervised_tokens: int, seconds: float) -> None:
        self.step += 1
        self.first_loss = loss if self.step == 1 else self.first_loss
        self.last_loss = loss
        self.examples += examples
        self.tokens += tokens
        self.supervised_tokens += supervised_tokens
        self.train_seconds += seconds

    def record_reward(self, reward: float | None) -> None:
        self.first_reward = reward if self.first_reward is None else self.first_reward
        self.last_reward = reward

    def record_evaluation(self, scores: Scores, spec: Spec) -> None:
        early_stopping = spec.evaluation.early_stopping
        self.last_eval = scores
        if scores.step == 0:
            # The untrained model is a baseline, never a candidate for the export.
            self.initial_eval = scores
            return
        loss, best = shortfall(scores, spec), self.best_eval
        # Graded scores often tie.
        if best is None or (loss, scores.eval_objective or 0) < (shortfall(best, spec), best.eval_objective or 0):
            self.best_eval = scores
        if self.loss_to_beat is None or loss < self.loss_to_beat:
            self.loss_to_beat = loss - (early_stopping.min_delta if early_stopping else 0)
            self.evaluations_without_gain = 0
        else:
            self.evaluations_without_gain += 1

    def forget_evaluations(self) -> None:
        """Scores on other held-out examples cannot be compared with those to come."""
        self.initial_eval = self.last_eval = self.best_eval = self.loss_to_beat = None
        self.evaluated_step, self.evaluations_without_gain = min(self.evaluated_step, self.step - 1), 0

    def exported_step(self, spec: Spec) -> int:
        """The step that the run would export if it ended now."""
        return self.best_eval.step if self.best_eval and spec.checkpoint.export == "best" else self.step
