"""Dividing generation among the ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby

import torch
from transformers import PreTrainedModel

from ..runtime.failures import first_line, shortage_behind
from ..runtime.ranks import Ranks
from ..runtime.stopping import StopRequested
from .decoding import Request
from .generator import Generator
from .replaying import ReplayError


def generate_on_all_ranks(
    generator: Generator, requests: Sequence[Request], ranks: Ranks, between: Callable[[float], None]
) -> list[list[int]]:
    """Every rank gets all the answers. Collective.

    `between` gets the share that is done, at this rank's own pace. If it raises `StopRequested`, all ranks do.
    """
    # Longest first, so that too large a batch fails at once. Equal prompts stay together, and are computed once.
    order = sorted(range(len(requests)), key=lambda each: (-len(requests[each].prompt), requests[each].prompt))
    groups = [list(numbers) for _, numbers in groupby(order, lambda each: requests[each].prompt)]
    if len(groups) < ranks.count:
        groups = [[number] for number in order]
    mine = [number for group in groups[ranks.index :: ranks.count] for number in group]
    answers: dict[int, list[int]] = {}
    error: Exception | None = None
    with _in_step(generator.model, ranks) if generator.is_partitioned else nullcontext():
        try:
            while numbers := mine[len(answers) :][: generator.most_at_once]:
                batch = [requests[number] for number in numbers]
                written = generator.generate(batch, lambda _: between(len(answers) / len(mine)))
                answers.update(zip(numbers, written, strict=True))
        except StopRequested as stop:
            error = stop
        except Exception as failure:
            # Under ZeRO-3 the other ranks are in the middle of a forward pass.
            if generator.is_partitioned or shortage_behind(failure) or isinstance(failure, ReplayError):
                raise
            error = failure
    shares = ranks.gather((answers, error and (error if isinstance(error, StopRequested) else first_line(error))))
    if elsewhere := next((each for _, each in shares if each), None):
        # Every rank raises for the same cause, so that all of them go on in the same way.
        if isinstance(elsewhere, StopRequested):
            raise elsewhere
        raise RuntimeError(elsewhere) from error
    answers = {number: answer for share, _ in shares for number, answer in share.items()}
    return [answers[number] for number in range(len(requests))]


@contextmanager
def _in_step(model: PreTrainedModel, ranks: Ranks) -> Iterator[None]:
    """Under ZeRO-3 a forward pass needs every rank. One that has finished runs a dummy until all have."""

    def announce(*_: object) -> None:
        ranks.any(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    with torch.no_grad():
        while ranks.any(False):
            model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=ranks.device), use_cache=False)
