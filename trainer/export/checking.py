"""The reload check that stands between an export and `succeeded`."""

import io
from contextlib import redirect_stderr
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedModel

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ModelOptions
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.modeling.building import BuiltModel, Recipe, describe_keys, load_pretrained
from tuneyard.trainer.modeling.kernels import relative_error

# Weights must match exactly. Logits, by relative error in norm, may differ by what merging an adapter rounds away.
_LOGIT_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _failed(cause: str) -> RunError:
    message = f"The export failed its reload check: {cause}. The checkpoints are kept; see {runs.LOG} and report this."
    return RunError(ErrorCode.EXPORT_CHECK_FAILED, message)


@torch.no_grad()
def probe_logits(model: PreTrainedModel) -> torch.Tensor:
    rows = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(rows, (1, 8), generator=torch.Generator().manual_seed(0))
    return model(input_ids=ids, use_cache=False).logits  # type: ignore[no-any-return]


def check_adapter(folder: Path, built: BuiltModel) -> None:
    saved = load_file(folder / "adapter_model.safetensors")
    for name, parameter in built.trainable().items():
        # peft files a tensor under its wrapper's prefix, and without the adapter's name.
        stored = saved.get(f"base_model.model.{name.replace('.default', '')}")
        if stored is None or not torch.equal(stored, parameter):
            raise _failed(f"the adapter's {name} is missing or differs from the checkpoint")


def check_model(
    folder: Path, recipe: Recipe, source: PreTrainedModel, logits: torch.Tensor, checkpoint: Checkpoint | None
) -> None:
    """Load `folder` as a user would. `logits` are the trained model's from before any merge.

    Where the weights are a checkpoint's as they are, that `checkpoint` is read again to compare them.
    """
    options = ModelOptions(name=runs.MODEL, trust_remote_code=recipe.options.trust_remote_code)
    with redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars have no switch.
        reloaded, keys = load_pretrained(folder, options, source.dtype, may_be_quantized=True)
        if keys:
            raise _failed(f"it has {describe_keys(keys)}")
        # First, since a packed model unpacks its weights on its first pass.
        error = relative_error(probe_logits(reloaded), logits)
    loaded = reloaded.state_dict()
    trained = {name for name, parameter in source.named_parameters() if parameter.requires_grad}
    for name, expected in source.state_dict().items():
        tensor = loaded[name]
        if not tensor.isfinite().all():
            raise _failed(f"{name} is not finite")
        wanted = checkpoint.read(name) if checkpoint is not None and name in trained else expected
        if not torch.equal(tensor, wanted.to(tensor.dtype)):
            raise _failed(f"{name} differs from the checkpoint")
    if not error <= _LOGIT_TOLERANCES[source.dtype]:
        raise _failed(f"its logits differ from the trained model's (relative error {error:.2g})")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if len(tokenizer) != recipe.tokenizer_size:
        raise _failed(f"its tokenizer has {len(tokenizer)} tokens, not {recipe.tokenizer_size}")
