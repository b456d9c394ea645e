"""Answers that are wanted a token at a time, each with its own way of choosing, and that come and go at any time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from . import stepping
from .decoding import ModelSettings, Request, SeededDraws
from .generator import Generator


@dataclass(eq=False)
class Stream:
    """Its `max_new_tokens` must fit the model's context. Set `is_over` to end it early."""

    request: Request
    decoding: SeededDraws | ModelSettings
    on_token: Callable[[int], None]
    # A batch's shape changes the rounding, which can tip a draw. So it gets forward passes of its own.
    is_alone: bool = False
    tokens: list[int] = field(default_factory=list)
    is_over: bool = False

    def __post_init__(self) -> None:
        self._random = np.random.RandomState(self.request.seed)
        self._seen: Tensor | None = None

    def add(self, token: int, stop_ids: Sequence[int]) -> None:
        self.tokens.append(token)
        self.is_over = token in stop_ids or len(self.tokens) == self.request.max_new_tokens
        self.on_token(token)

    def draw(self, logits: Tensor, stop_ids: Sequence[int]) -> None:
        assert isinstance(self.decoding, SeededDraws)
        if self._seen is None:
            self._seen = self.decoding.seen([self.request], logits.device)
        draws = torch.from_numpy(self._random.random_sample(1)).to(logits.device)
        self.add(int(self.decoding.choose(logits[None], draws, self._seen, [self.request], len(self.tokens))), stop_ids)


@dataclass(frozen=True, kw_only=True)
class _ByStream(SeededDraws):
    """For `Generator.generate`. A request's seed is the number of the stream that chooses for it."""

    streams: Sequence[Stream]
    stop_ids: Sequence[int]

    def choose(self, logits: Tensor, draws: Tensor, seen: Tensor, requests: Sequence[Request], step: int) -> Tensor:
        tokens = []
        for row, request in zip(logits, requests, strict=True):
            # After running out of memory the generator begins again, and must get what has been said already.
            stream, place = self.streams[request.seed[0]], request.drawn + step
            if place == len(stream.tokens) and not stream.is_over:
                stream.draw(row, self.stop_ids)
            tokens.append(stream.tokens[place] if place < len(stream.tokens) else self.stop_ids[0])
        return torch.tensor(tokens, device=logits.device)


class _OverError(Exception):
    pass


class Streams:
    """On the generator's fast path, a stream joins between two tokens. Otherwise it waits for those under way."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._joining: list[Stream] = []
        self._batches: list[tuple[stepping.Batch, list[Stream]]] = []

    def add(self, stream: Stream) -> None:
        self._joining.append(stream)

    def advance(self, between: Callable[[], None]) -> None:
        """Give every stream a token or more. `between` is called after each that this does not return after.

        If it raises, the streams that were under way are lost.
        """
        joining, batches = [each for each in self._joining if not each.is_over], self._batches
        self._joining, self._batches = [], []
        model, stop_ids = self._generator.model, self._generator.stop_ids
        for batch, streams in batches:
            if _drop_ended(batch, streams):
                for stream, logits in zip(streams, batch.step([each.tokens[-1] for each in streams]), strict=True):
                    stream.draw(logits, stop_ids)
        together = []
        for stream in joining:
            if isinstance(stream.decoding, ModelSettings):
                self._generate_plainly(stream, between)
            elif stepping.can_step(model):
                self._join(stream, batches)
            elif stream.is_alone:
                self._generate([stream], between)
            else:
                together.append(stream)
        self._generate(together, between)
        self._batches = [each for each in batches if _drop_ended(*each)]

    def _join(self, stream: Stream, batches: list[tuple[stepping.Batch, list[Stream]]]) -> None:
        own = stepping.Batch(self._generator.model)
        stream.draw(own.read(stream.request.prompt), self._generator.stop_ids)
        for batch, streams in () if stream.is_alone else batches:
            if streams and not streams[0].is_alone:
                batch.extend(own)
                streams.append(stream)
                return
        batches.append((own, [stream]))

    def _generate(self, streams: list[Stream], between: Callable[[], None]) -> None:
        vocabulary = self._generator.model.config.get_text_config().vocab_size
        decoding = _ByStream(0, 1, vocabulary, streams=streams, stop_ids=self._generator.stop_ids)
        requests = [replace(each.request, seed=(number,)) for number, each in enumerate(streams)]
        replace(self._generator, decoding=decoding).generate(requests, lambda _: between())

    def _generate_plainly(self, stream: Stream, between: Callable[[], None]) -> None:
        def on_token(tokens: Tensor) -> None:
            if not stream.is_over:
                stream.add(int(tokens), self._generator.stop_ids)
            between()
            if stream.is_over:
                raise _OverError

        with suppress(_OverError):
            replace(self._generator, decoding=stream.decoding).generate([stream.request], on_token)


def _drop_ended(batch: stepping.Batch, streams: list[Stream]) -> bool:
    """Returns whether any are left."""
    going = [row for row, stream in enumerate(streams) if not stream.is_over]
    if 0 < len(going) < len(streams):
        batch.keep(going)
    streams[:] = [streams[row] for row in going]
    return bool(streams)
