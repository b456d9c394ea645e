"""Choosing the fastest forward path that gives the model's own results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError

from ..batching.micro_batch import MicroBatch, collate, collate_shared
from ..data.examples import Example
from ..modeling.config import context_length, rope_settings, setting
from ..modeling.structure import blocks, body, logit_transform, weight_and_bias
from ..modeling.towers import set_text_attention
from . import attention
from .kernels import relative_error
from .path import ForwardPath, model_inputs

log = logging.getLogger(__name__)

# The tests hold these to a plain loop, so they need no check at start-up.
_PROVEN = frozenset({"llama", "qwen2", "qwen3", "mistral", "gemma2", "granite", "phi", "opt", "gpt2", "gpt_neox"})
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
_PATHS = [
    ForwardPath("plain", packed=True, chunked_head=True, shares_prefixes=True),
    ForwardPath("plain", packed=True, chunked_head=True),
    ForwardPath("plain", packed=False, chunked_head=True),
    ForwardPath(None, packed=False, chunked_head=True),
    ForwardPath(None, packed=False, chunked_head=False),
]


def choose_path(model: PreTrainedModel, *, pack: bool, longest: int, share: bool = False) -> ForwardPath:
    """`longest` is the longest example. The check runs on the host, before the model is partitioned."""
    paths = [path for path in _PATHS if (pack or not path.packed) and (share or not path.shares_prefixes)]
    path = paths[0] if is_proven(model) else _first_faithful(model, paths, longest)
    return replace(path, one_example_per_micro_batch=_rope_follows_length(model, longest))


def is_proven(model: PreTrainedModel) -> bool:
    return model.config.model_type in _PROVEN and type(model).__module__.startswith("transformers.models.")


def has_token_wise_mlps(model: PreTrainedModel) -> bool:
    """In these families no token's MLP sees another's, and none follows the last block's."""
    return is_proven(model) and hasattr(blocks(model)[-1], "mlp")


def _rope_follows_length(model: PreTrainedModel, longest: int) -> bool:
    config = model.config.get_text_config()
    return any(
        rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0)
        for rope in rope_settings(config)
    )


@contextmanager
def using_attention(model: PreTrainedModel, implementation: str | None) -> Iterator[None]:
    previous = model.config._attn_implementation
    set_text_attention(model, implementation or previous)
    try:
        yield
    finally:
        set_text_attention(model, previous)


@contextmanager
def tracking_embeddings(model: PreTrainedModel) -> Iterator[list[torch.Tensor]]:
    """Each pass's embedded tokens, to take a gradient by."""
    embedded: list[torch.Tensor] = []

    def track(_module: torch.nn.Module, _arguments: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(track):
        yield embedded


def _first_faithful(model: PreTrainedModel, paths: list[ForwardPath], longest: int) -> ForwardPath:
    random = np.random.RandomState(0)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    lengths = [min(length, context_length(model.config) or length) for length in (11, 5, 8)]
    examples = [Example(ids, ids) for ids in (random.randint(vocabulary, size=length) for length in lengths)]
    for example in examples[1:]:
        example.input_ids[:2] = examples[0].input_ids[:2]
    model.eval()
    with torch.no_grad():
        alone = (model(input_ids=torch.from_numpy(ids)[None], use_cache=False).logits[0, :-1] for ids, _ in examples)
        expected = torch.cat(list(alone))

    problem = None
    for path in paths:
        cause, weights = problem, [1.0] * len(examples)
        batch = (
            collate_shared(examples, weights)
            if path.shares_prefixes
            else collate(examples, weights, packed=path.packed)
        )
        try:
            problem = _problem(model, path, batch, expected, longest)
        except Exception as error:
            problem = f"it fails with {type(error).__name__}: {error}"
        if problem is None:
            log.info("Checked against the model's own forward pass: %s.", path)
            return replace(path, cause=cause)
        log.warning("Falling back from the path (%s) for this %s model: %s.", path, model.config.model_type, problem)
    message = f"This {model.config.model_type} model cannot be trained: {problem}. Choose a causal language model."
    raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)


def _problem(
    model: PreTrainedModel, path: ForwardPath, batch: MicroBatch, expected: torch.Tensor, longest: int
) -> str | None:
    if path.attention and not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    inputs = model_inputs(batch)
    calls: list[attention.Call] = []
    if path.attention:
        inputs["calls"] = calls
    implementation = path.attention and attention.register("plain", attention.plain_kernel)
    with using_attention(model, implementation), tracking_embeddings(model) as embedded:
        if path.chunked_head:
            weight, bias = weight_and_bias(model.get_output_embeddings())
            logits = logit_transform(model)(F.linear(body(model)(**inputs)[0].to(weight.dtype), weight, bias))
        else:
            logits = model(**inputs).logits
    logits = logits.flatten(0, 1)[batch.positions]

    # A gradient shows a leak exactly, however far below rounding error it is. Position 3 of the last example may
    # depend on that example's first four tokens and nothing else.
    places = torch.arange(batch.input_ids.numel()) if batch.places is None else batch.places
    own = places[-(batch.lengths or batch.input_ids.shape)[-1] :]
    (gradient,) = torch.autograd.grad(logits[batch.positions == own[3]].square().sum(), embedded[0])
    influence = gradient.flatten(0, 1).abs().sum(-1)
    if influence.index_fill(0, own, 0).any():
        return "one example's tokens reach another's predictions"
    if influence[own[4:]].any():
        return "it is not causal: later tokens reach earlier predictions"
    if not (error := relative_error(logits.detach(), expected)) <= TOLERANCES[model.dtype]:
        return f"its logits differ from the model's own (relative error {error:.2g})"
    return _unfelt_difference(model, calls, longest) if path.attention else None


def _unfelt_difference(model: PreTrainedModel, calls: list[attention.Call], longest: int) -> str | None:
    """What logits cannot show: a window longer than the probe, or a term smaller than bf16's rounding."""
    config = model.config.get_text_config()
    if not calls:
        return "it never calls the attention kernel"
    if ignored := next((call.ignored for call in calls if call.ignored), None):
        return f"its attention takes {', '.join(ignored)}, which our kernels don't"
    layer_types = set(getattr(config, "layer_types", None) or [])
    window = None if layer_types == {"full_attention"} else setting(config, "sliding_window")
    if window and window < longest and not any(call.window for call in calls):
        return "its sliding window exists only in its own masks"
    if any((setting(config, name) or longest) < longest for name in ("attention_chunk_size", "index_topk")):
        return "its sparse attention exists only in its own masks"
    return None
