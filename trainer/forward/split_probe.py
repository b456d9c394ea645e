"""Whether a model gives its own results when each rank has only a slice of an example's tokens."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..modeling.config import rope_settings
from ..modeling.structure import body
from . import attention
from .kernels import relative_error
from .path import ForwardPath
from .probe import TOLERANCES, is_proven, tracking_embeddings, using_attention

_TOKENS, _CUT = 8, 3


def why_not_split(model: PreTrainedModel, path: ForwardPath) -> str | None:
    """The check runs on the host, before the model is partitioned."""
    if not path.packed:
        return f"it cannot run on packed examples: {path.cause or 'they are padded for another model'}"
    if path.one_example_per_micro_batch and any(
        rope.get("rope_type") == "longrope" for rope in rope_settings(model.config.get_text_config())
    ):
        return "its rotary frequencies follow an example's length, which one slice does not show"
    if is_proven(model):
        return None
    try:
        with using_attention(model.eval(), attention.register("own_token", _own_token)):
            return _problem(model)
    except Exception as error:
        return f"on a slice it fails with {type(error).__name__}: {error}"


def _own_token(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    """In place of attention: it depends on all three, and so on the position, but on no other token."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    return value * torch.tanh(query.sum(-1, keepdim=True) + key.sum(-1, keepdim=True))


def _problem(model: PreTrainedModel) -> str | None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
    packing = attention.Packing.of([_TOKENS])

    def hidden_from(start: int) -> Tensor:
        inputs = {"input_ids": ids[:, start:], "position_ids": torch.arange(start, _TOKENS)[None]}
        return body(model)(**inputs, packing=packing, use_cache=False)[0][0]  # type: ignore[no-any-return]

    with tracking_embeddings(model) as embedded:
        expected = hidden_from(0)[_CUT:]
    (gradient,) = torch.autograd.grad(expected[:, 0].sum(), embedded[0])
    if gradient[:, :_CUT].any():
        return "its tokens also reach one another outside attention"
    with torch.no_grad():
        error = relative_error(hidden_from(_CUT), expected)
    return None if error <= TOLERANCES[model.dtype] else "it takes a token's position from its place in the slice"
