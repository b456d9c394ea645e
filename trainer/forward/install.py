"""Settling how a model, or a student and its teacher, run a micro-batch on this rank."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from tuneyard.core.spec import Spec

from ..batching.loader import Loader
from ..modeling.towers import set_text_attention
from ..runtime.ranks import Ranks
from ..runtime.sequence_group import SequenceGroup
from . import attention
from .kernels import choose_kernel
from .path import ForwardPath
from .probe import choose_path

_GPU_TOKEN_MULTIPLE = 128


def install_paths(
    models: Sequence[PreTrainedModel], spec: Spec, longest: int, ranks: Ranks, *, share: bool = False
) -> list[ForwardPath]:
    """Give each model its attention. They read the same micro-batches, so one that cannot be packed pads them all."""

    def choose() -> list[ForwardPath]:
        paths = [choose_path(model, pack=spec.batching != "pad", longest=longest, share=share) for model in models]
        if len({path.packed for path in paths}) > 1:
            paths = [choose_path(model, pack=False, longest=longest) for model in models]
        alone = any(path.one_example_per_micro_batch for path in paths)
        shares = not alone and all(path.shares_prefixes for path in paths)
        return [replace(path, one_example_per_micro_batch=alone, shares_prefixes=shares) for path in paths]

    paths = ranks.from_main(choose)
    return [_install(model, path, spec, ranks) for model, path in zip(models, paths, strict=True)]


def _install(model: PreTrainedModel, path: ForwardPath, spec: Spec, ranks: Ranks) -> ForwardPath:
    if path.attention is None:
        return path
    name, kernel = "plain", attention.plain_kernel
    if path.packed:
        config = model.config.get_text_config()
        name, kernel = choose_kernel(spec.resources.attention, config, ranks.device, model.dtype, ranks.any)
    set_text_attention(model, attention.register(name, kernel))
    return replace(path, attention=name)


def loader_for(
    path: ForwardPath, capacity: int, ranks: Ranks, *, keeps_groups: bool = False, degree: int = 1
) -> Loader:
    """`capacity` is a rank's. With a `degree` of sequence parallelism, it is collective."""
    # The compiler would give a slice of one token its own graph.
    multiple = _GPU_TOKEN_MULTIPLE if ranks.device.type == "cuda" else min(degree, 2)
    return Loader(
        rank=ranks.index // degree,
        ranks=ranks.count // degree,
        capacity=1 if path.one_example_per_micro_batch else capacity * degree,
        packed=path.packed,
        multiple=multiple * degree,
        shares_prefixes=path.shares_prefixes,
        keeps_groups=keeps_groups,
        group=SequenceGroup.of(ranks, degree),
    )
