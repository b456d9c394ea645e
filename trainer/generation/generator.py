"""The one way to generate: for samples, the teacher's data, grading, rollouts and chat.

It calls `generate`, or takes its own fast path. transformers' continuous batching has one seed for all requests, so an
answer would depend on its batch. It also runs the model in a thread of its own, where ZeRO-3's ranks could not keep in
step.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..forward.probe import using_attention
from ..modeling.config import attention_heads, context_length
from ..modeling.loading import stop_token_ids
from ..runtime.failures import shortage_behind
from . import stepping
from .decoding import ModelSettings, Request, SeededDraws

log = logging.getLogger(__name__)

# It is given the token that each row of the batch has just got.
OnToken = Callable[[Tensor], None]

_LARGEST_BATCH = 256


def free_bytes(device: torch.device, host_bytes: int) -> int:
    """A rank on a CPU may hold `host_bytes`."""
    if device.type == "cpu":
        return int(host_bytes - psutil.Process().memory_info().rss)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def request_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Keys and values for every block, and room for one block's work on the whole prompt."""
    config = model.config.get_text_config()
    values = tokens * (2 * config.num_hidden_layers * attention_heads(config).key_width + 16 * config.hidden_size)
    return int(values * model.dtype.itemsize)


def most_at_once(model: PreTrainedModel, longest: int, host_bytes: int) -> int:
    """As many requests of `longest` tokens as half of the free memory holds."""
    return max(1, min(_LARGEST_BATCH, free_bytes(model.device, host_bytes) // (2 * request_bytes(model, longest))))


@dataclass
class Generator:
    model: PreTrainedModel
    decoding: SeededDraws | ModelSettings
    # For ranks that run the same requests, and must end together: under ZeRO-3 each token needs them all.
    on_any_rank: Callable[[bool], bool] = bool
    most_at_once: int | None = None  # Lowered once memory has run out.
    own_attention: str | None = None  # If the model has been given one of ours.
    is_partitioned: bool = False  # By ZeRO-3, where a rank cannot give up a forward pass alone.

    @property
    def stop_ids(self) -> list[int]:
        return stop_token_ids(self.model.generation_config)

    def generate(self, requests: Sequence[Request], on_token: OnToken) -> list[list[int]]:
        """Each answer ends with a stop token, at its `max_new_tokens`, or where it fills the model's context.

        Where memory runs out it goes on with half as many at a time, which needs no other rank and no restart.
        """
        answers: list[list[int]] = []
        while batch := requests[len(answers) :][: self.most_at_once if self.decoding.is_batched else 1]:
            try:
                answers += self._together(batch, on_token)
            except Exception as error:
                if len(batch) == 1 or self.is_partitioned or shortage_behind(error) is None:
                    raise
                self.most_at_once = len(batch) // 2
                log.warning("Memory ran out, so generation goes on with %d prompts at a time.", self.most_at_once)
        return answers

    def _together(self, requests: Sequence[Request], on_token: OnToken) -> list[list[int]]:
        context, stop_ids = context_length(self.model.config) or 1 << 62, self.stop_ids
        if isinstance(self.decoding, SeededDraws) and stepping.can_step(self.model):
            room = [min(each.max_new_tokens, context - len(each.prompt)) for each in requests]
            fitting = [replace(each, max_new_tokens=most) for each, most in zip(requests, room, strict=True)]
            return stepping.decode(self.model, self.decoding, fitting, stop_ids, on_token)
        steps = min(max(each.max_new_tokens for each in requests), context - max(len(each.prompt) for each in requests))
        answers, unfinished = self._decode(requests, steps, on_token), {}
        for index, (request, tokens) in enumerate(zip(requests, answers, strict=True)):
            end = next((place + 1 for place, token in enumerate(tokens) if token in stop_ids), steps)
            del tokens[min(end, request.max_new_tokens) :]
            # A longer row has reached the end of the context, and ended the batch.
            left = min(request.max_new_tokens, context - len(request.prompt)) - steps
            if left > 0 and tokens[-1] not in stop_ids:
                prompt, drawn = request.prompt + tokens, request.drawn + steps
                unfinished[index] = replace(request, prompt=prompt, max_new_tokens=left, drawn=drawn)
        if unfinished:
            for index, rest in zip(unfinished, self._together(list(unfinished.values()), on_token), strict=True):
                answers[index] += rest
        return answers

    @torch.no_grad()
    def _decode(self, requests: Sequence[Request], steps: int, on_token: OnToken) -> list[list[int]]:
        rows, device = [each.prompt for each in requests], self.model.device
        width, stop_ids = max(map(len, rows)), torch.tensor(self.stop_ids, dtype=torch.long, device=device)

        def has_ended(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            on_token(input_ids[:, -1])
            ended = self.on_any_rank(bool(torch.isin(input_ids[:, width:], stop_ids).any(1).all()))
            return torch.full((len(rows),), ended, device=device)

        with (
            using_attention(self.model, self.own_attention),
            self.decoding.arguments(self.model, requests) as arguments,
        ):
            output = self.model.generate(
                input_ids=torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device),
                attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device),
                max_new_tokens=steps,
                num_beams=1,
                use_cache=True,
                stopping_criteria=[has_ended],
                synced_gpus=False,
                disable_compile=True,
                **arguments,
            )
        return output[:, width:].tolist()  # type: ignore[no-any-return]
