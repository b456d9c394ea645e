"""Refusing a model that cannot be trained, from its configuration alone."""

from transformers import PreTrainedConfig

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Lora, ModelOptions
from tuneyard.trainer.modeling.adapter import choose_targets
from tuneyard.trainer.modeling.building import build_skeleton

# What only running a model shows. `python -m tests.architectures` holds this to the installed transformers.
_REASONS = {
    "needs an image or a sound with every text": "",
}
_REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}


def require_trainable(config: PreTrainedConfig, options: ModelOptions, adapter: Lora | None = None) -> None:
    def refusal(reason: str, remedy: str = "Choose a decoder-only causal language model") -> RunError:
        message = f"{options.name} is a {config.model_type} model, which {reason}. {remedy}."
        return RunError(ErrorCode.MODEL_UNSUPPORTED, message)

    if options.trust_remote_code and getattr(config, "auto_map", None):
        return  # Its own code may not build without weights. The check at start-up judges it.
    if reason := _REFUSED.get(config.model_type):
        raise refusal(reason)
    try:
        skeleton = build_skeleton(config, options)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        remedy = "Install it" if isinstance(error, ImportError) else "Check its config.json, and model.arguments"
        lack = "needs a library that is missing" if isinstance(error, ImportError) else "could not be built"
        raise refusal(f"{lack} ({cause})", remedy) from error
    if adapter is not None:
        choose_targets(skeleton, adapter)
