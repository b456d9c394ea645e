"""A step's metrics under OpenAI's names."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from tuneyard.core.runs import SCORE_PREFIX
from tuneyard.core.spec import AnySpec, GrpoLoss, Spec

_OfOneMethod = Annotated[float | None, Field(exclude_if=lambda value: value is None)]


class OpenAIMetrics(BaseModel):
    step: int
    train_loss: float | None
    train_mean_token_accuracy: float | None
    full_valid_loss: float | None
    full_valid_mean_token_accuracy: float | None
    train_error_rate: _OfOneMethod = None
    full_valid_error_rate: _OfOneMethod = None
    train_reward_mean: _OfOneMethod = None
    full_valid_reward_mean: _OfOneMethod = None

    @classmethod
    def of(cls, row: dict[str, Any], spec: AnySpec) -> Self:
        """From a training row, an evaluation's, or the two merged."""
        loss = spec.loss if isinstance(spec, Spec) else None
        return cls(
            step=row["step"],
            train_loss=row.get("loss"),
            train_mean_token_accuracy=row.get("accuracy"),
            # On preferences, the cross-entropy is not what `train_loss` measures.
            full_valid_loss=row.get("eval_objective" if loss and loss.feedback else "eval_loss"),
            full_valid_mean_token_accuracy=row.get("eval_accuracy"),
            train_error_rate=_rest(row.get("preference_accuracy")),
            full_valid_error_rate=_rest(row.get("eval_preference_accuracy")),
            train_reward_mean=row.get("reward"),
            full_valid_reward_mean=row.get(SCORE_PREFIX + loss.score) if isinstance(loss, GrpoLoss) else None,
        )

    def describe(self) -> str:
        """Of one row, by the figure that says most."""
        figures = {
            "training reward": self.train_reward_mean,
            "full validation reward": self.full_valid_reward_mean,
            "training loss": self.train_loss,
            "full validation loss": self.full_valid_loss,
        }
        return next((f"{name}={value:.4f}" for name, value in figures.items() if value is not None), "evaluated")


def _rest(share: float | None) -> float | None:
    return None if share is None else 1 - share
