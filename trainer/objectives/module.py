"""The module that DeepSpeed drives: a micro-batch in, its share of the step's loss out."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..batching.micro_batch import MicroBatch
from ..forward.compiling import compile_blocks
from ..forward.last_block import TargetsOnly
from ..forward.path import ForwardPath, model_inputs
from ..modeling.experts import router_loss_coefficient
from ..modeling.structure import blocks, body, logit_transform, weight_and_bias
from .head import ChunkedHead, TeacherLogits, score_logits
from .sequence_head import SequenceHead, compare_logits
from .sequence_loss import AcrossSlices, Figures, SequenceLoss
from .token_loss import TokenLoss


class Guidance(NamedTuple):
    """The extra models' part in a micro-batch."""

    logits: TeacherLogits | None
    weights: Tensor  # Of the targets, which they may have changed.


class Output(NamedTuple):
    loss: Tensor
    statistics: Tensor
    router_loss: Tensor
    figures: Figures


class Head(torch.nn.Module):
    """Holds the output layer's parameters as its own, so that ZeRO-3 gathers them for a chunked head."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        for index, parameter in enumerate(layer.parameters()):
            self.register_parameter(f"parameter_{index}", parameter)
        # As an attribute, the layer would become a child of two modules.
        self._read_layer = partial(weight_and_bias, layer)

    def forward(self, hidden: Tensor, chunked: Callable[..., Any], *others: Any) -> Any:
        weight, bias = self._read_layer()
        return chunked(hidden.to(weight.dtype), weight, bias, *others)


class TrainingModule(torch.nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        path: ForwardPath,
        loss: TokenLoss,
        chunk_targets: int,
        *,
        compiled: bool,
        guide: Callable[[MicroBatch], Guidance] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self._guide = guide or (lambda batch: Guidance(None, batch.weights))
        self.router_coefficient = router_loss_coefficient(model)
        self.head = Head(model.get_output_embeddings()) if path.chunked_head else None
        self._by_target = ChunkedHead(loss, logit_transform(model), chunk_targets, compiled=compiled)
        self._by_sequence = SequenceHead(logit_transform(model), chunk_targets, compiled=compiled)
        self._last_mlp = TargetsOnly(blocks(model)[-1].mlp) if path.trims_last_block else None
        if compiled:
            compile_blocks(blocks(model))

    def train(self, mode: bool = True) -> Self:
        if self._last_mlp is not None:
            self._last_mlp.switch(mode)
        return super().train(mode)

    def forward(self, batch: MicroBatch, sequence_loss: SequenceLoss | None = None) -> Output:
        """A `sequence_loss` takes the place of the token loss."""
        if sequence_loss is not None and batch.is_dummy:
            sequence_loss = SequenceLoss()
        elif sequence_loss is not None and batch.group.size > 1:
            sequence_loss = AcrossSlices(sequence_loss)
        diagnostics = self.loss.needs_diagnostics or not self.training
        # The teacher goes first, so that its activations are gone before the student's pile up.
        teacher, weights = self._guide(batch)
        inputs = model_inputs(batch)
        if self._last_mlp is not None:
            self._last_mlp.positions = batch.predicting
        routed = bool(self.router_coefficient) and self.training
        if routed:
            counted = batch.attention_mask.clone()
            counted[:, 0] = 1  # A slice may be all padding, and a mean over nothing is no number.
            inputs |= {"output_router_logits": True, "attention_mask": counted}
        figures: Figures = {}
        if self.head is None:
            outputs = self.model(**inputs)
            logits = outputs.logits.flatten(0, 1)[batch.positions].float()
            if sequence_loss is None:
                taught = [teacher(slice(None))] if teacher else []
                loss, statistics = score_logits(self.loss, logits, batch.targets, weights, diagnostics, *taught)
            else:
                loss, statistics, figures = compare_logits(sequence_loss, logits, batch)
        else:
            outputs, hidden = self._hidden_with_router_loss(inputs) if routed else self._hidden(inputs)
            predicting = hidden.flatten(0, 1).index_select(0, batch.positions)
            if sequence_loss is None:
                loss, statistics = self.head(predicting, self._by_target, batch.targets, weights, diagnostics, teacher)
            else:
                loss, statistics, figures = self.head(predicting, self._by_sequence, sequence_loss, batch, diagnostics)
        # Llama 4 states a coefficient, and computes no such loss.
        balancing = getattr(outputs, "aux_loss", None) if routed else None
        router_loss = self.router_coefficient * balancing if torch.is_tensor(balancing) else torch.zeros_like(loss)
        return Output(loss, statistics, router_loss, figures)

    def _hidden(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        outputs = body(self.model)(**inputs)
        return outputs, outputs[0]

    def _hidden_with_router_loss(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """Each family computes its balancing loss in its outer model, so run that, with logits for one position."""
        captured = []
        with body(self.model).register_forward_hook(lambda _module, _args, result: captured.append(result[0])):
            outputs = self.model(**inputs, logits_to_keep=1)
        return outputs, captured[0]
