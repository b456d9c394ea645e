"""A frozen model whose logits are made a chunk at a time, beside the trained model's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..batching.micro_batch import MicroBatch
from ..forward.path import model_inputs
from ..modeling.structure import LogitTransform, body, logit_transform, weight_and_bias
from .head import TeacherLogits


@dataclass(frozen=True)
class ExtraModel:
    """It stays outside the engine: each rank holds all of it. On a slice of a micro-batch, it is collective."""

    model: PreTrainedModel
    chunked_head: bool
    chunk_targets: int

    @torch.no_grad()
    def logits(self, batch: MicroBatch, positions: Tensor, vocabulary: int | None = None) -> TeacherLogits:
        """At those flat positions, for the first `vocabulary` tokens."""
        inputs = model_inputs(batch)
        if not self.chunked_head:
            whole: Tensor = self.model(**inputs).logits.flatten(0, 1)[positions, :vocabulary]
            return whole.__getitem__
        weight, bias = weight_and_bias(self.model.get_output_embeddings())
        hidden = body(self.model)(**inputs)[0].flatten(0, 1)[positions].to(weight.dtype)
        transform = logit_transform(self.model)

        def of_span(span: slice) -> Tensor:
            logits = F.linear(hidden[span], weight, bias)[:, :vocabulary]
            # Widening to float32 is left to the loss, where it compiles away.
            return logits if transform == LogitTransform() else transform(logits)

        return of_span
