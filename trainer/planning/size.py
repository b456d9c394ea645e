"""What a model's memory and arithmetic depend on. A model without weights gives the same figures."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel

from ..building.model import BuiltModel
from ..compression.quantized_layer import QuantizedLayer
from ..forward.compiling import count_kinds
from ..forward.probe import has_token_wise_mlps
from ..modeling.adapter import adapted_experts
from ..modeling.config import Heads, attention_heads, setting
from ..modeling.structure import blocks
from ..modeling.towers import spare_parameters


@dataclass(frozen=True)
class ModelSize:
    parameters: int  # Without those of the towers.
    trained: tuple[int, ...]  # Each trained tensor's size, in the model's order.
    frozen: tuple[int, ...]  # The others', without those in 4 bits.
    layers: int
    width: int
    mlp_width: int  # Of the experts that one token goes to, together.
    heads: Heads
    vocabulary: int
    bytes_per_value: int
    in_blocks: int  # The parameters that each token meets there.
    trainable_in_blocks: int
    trains_head: bool
    can_recompute: bool = True
    can_tile: bool = True  # Its MLPs.
    block_kinds: int = 1
    four_bit: int = 0  # Of the parameters.
    rounded: int = 0  # Those of quantized layers, which have a rounded copy.
    adapted_experts: int = 0  # In the block that has the most. Each micro-batch adds the adapter to a copy of them.
    all_adapted_experts: int = 0
    towers: int = 0  # Loaded on the host, and never placed.
    extra_models: tuple["ModelSize", ...] = ()  # The objective's.

    @cached_property
    def trainable(self) -> int:
        return sum(self.trained)

    @cached_property
    def in_small_tensors(self) -> int:
        """Stage 3 gathers these at the end of each step, by DeepSpeed's default."""
        return sum(values for values in self.trained + self.frozen if values <= 100_000)

    def with_values_of(self, bytes_per_value: int) -> "ModelSize":
        extra_models = tuple(each.with_values_of(bytes_per_value) for each in self.extra_models)
        return replace(self, bytes_per_value=bytes_per_value, extra_models=extra_models)

    def operations(self, tokens: float, targets: float, pairs: float) -> float:
        """The multiplications and additions that training needs, with nothing recomputed.

        `pairs` counts each token with each that it looks back at.
        """
        body, head, attention = self._forward(tokens, targets, pairs)
        for_weights = 2 * tokens * self.trainable_in_blocks + head * self.trains_head
        extra = sum(sum(each._forward(tokens, targets, pairs)) for each in self.extra_models)
        return 2 * (body + head) + 3 * attention + for_weights + extra

    def _forward(self, tokens: float, targets: float, pairs: float) -> tuple[float, float, float]:
        attention = 4 * pairs * self.layers * self.heads.query_width
        return 2 * tokens * self.in_blocks, 2 * targets * self.width * self.vocabulary, attention


def size_of(built: BuiltModel, *extra_models: PreTrainedModel, four_bit: bool) -> ModelSize:
    """Ask before the weights are packed or partitioned."""
    model = built.model
    packed = {layer.weight for layer in built.base_layers().values()} if four_bit else set()
    elsewhere = packed | spare_parameters(model)
    copied = [sum(each.get_param().numel() for each in adapted_experts(block)) for block in blocks(model)]
    return _size(
        model,
        frozen=tuple(each.numel() for each in model.parameters() if not each.requires_grad and each not in elsewhere),
        adapted_experts=max(copied, default=0),
        all_adapted_experts=sum(copied),
        four_bit=sum(each.numel() for each in packed),
        rounded=sum(each.layer.weight.numel() for each in model.modules() if isinstance(each, QuantizedLayer)),
        extra_models=tuple(map(_size, extra_models)),
    )


def _size(model: PreTrainedModel, frozen: tuple[int, ...] = (), **others: Any) -> ModelSize:
    config = model.config.get_text_config()
    text_blocks = blocks(model)
    towers = sum(each.numel() for each in spare_parameters(model))
    experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    chosen = min(experts, setting(config, "num_experts_per_tok", "top_k_experts") or 1)
    mlp = setting(config, "moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner") or 4 * config.hidden_size

    def met_by_a_token(*, trainable: bool) -> int:
        named = (each for block in text_blocks for each in block.named_parameters())
        counted = (
            parameter.numel() * (chosen / experts if "experts" in name.split(".") else 1)
            for name, parameter in named
            if parameter.requires_grad or not trainable
        )
        return round(sum(counted))

    return ModelSize(
        parameters=sum(each.numel() for each in model.parameters()) - towers,
        towers=towers,
        trained=tuple(each.numel() for each in model.parameters() if each.requires_grad),
        frozen=frozen,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=mlp * chosen,
        heads=attention_heads(config),
        vocabulary=config.vocab_size,
        bytes_per_value=model.dtype.itemsize,
        in_blocks=met_by_a_token(trainable=False),
        trainable_in_blocks=met_by_a_token(trainable=True),
        # The rows that an adapter trains take the whole head's gradient too.
        trains_head=any(each.requires_grad for each in model.get_output_embeddings().parameters()),
        can_recompute=model.supports_gradient_checkpointing,
        block_kinds=count_kinds(text_blocks),
        can_tile=has_token_wise_mlps(model),
        **others,
    )
