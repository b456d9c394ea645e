"""The batch size and the epochs, where the spec leaves them to the data's size. The hardware has no say."""

import math

from tuneyard.core.spec import Training

# At the usual learning rates a model moves too little in fewer.
_ENOUGH_STEPS = 100
_LARGEST_BATCH = 32
# Small batches come before repeats, which teach a model its examples by heart.
_USUAL_EPOCHS = 3
_MOST_EPOCHS = 10
# Data of this size is costly to repeat, and has enough to learn from.
_AMPLE_TOKENS = 1_000_000
# KTO's baseline is a mean over a step's rows.
_FEWEST_LABELLED = 4


def choose_run_length(training: Training, examples: int, tokens: int, feedback: str | None = None) -> Training:
    """`examples` and `tokens` are an epoch's. A pair counts as one, as does a chat that became several examples."""
    epochs, batch_size = training.epochs, training.batch_size
    if batch_size == "auto":
        is_open = epochs == "auto" or training.max_steps is not None
        repeats = min(_USUAL_EPOCHS, math.ceil(_AMPLE_TOKENS / tokens)) if is_open else float(epochs)
        fewest = _FEWEST_LABELLED if feedback == "labels" else 1
        largest = max(fewest, min(_LARGEST_BATCH, examples, examples * repeats / _ENOUGH_STEPS))
        batch_size = 2 ** math.floor(math.log2(largest))
    if epochs == "auto":
        most = _USUAL_EPOCHS if feedback else _MOST_EPOCHS  # Preferences are learned by heart sooner still.
        epochs = float(min(most, math.ceil(_ENOUGH_STEPS / math.ceil(examples / batch_size))))
    return training.model_copy(update={"batch_size": batch_size, "epochs": epochs})


def describe_choice(wanted: Training, chosen: Training) -> list[str]:
    """A sentence, if the spec left anything open."""
    keys = ["batch_size"] if wanted.max_steps is not None else ["batch_size", "epochs"]
    choices = [f"training.{key} is {getattr(chosen, key):g}" for key in keys if getattr(wanted, key) == "auto"]
    return [f"By the data's size, {' and '.join(choices)}."] if choices else []
