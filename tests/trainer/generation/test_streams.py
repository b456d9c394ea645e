"""Answers that join and leave at any token, against plain `generate` on one prompt at a time."""

from dataclasses import replace

import pytest
import torch

from tests.support.grids import full
from tests.support.models import VOCABULARY
from tests.trainer.generation.test_stepping import STEPPED, plainly, requests_of, stopping_model
from tuneyard.trainer.generation.decoding import Request, SeededDraws, likeliest
from tuneyard.trainer.generation.generator import Generator
from tuneyard.trainer.generation.streams import Stream, Streams


def fitting(request):
    return replace(request, max_new_tokens=min(request.max_new_tokens, 128 - len(request.prompt)))


def run(model, streams, at_a_time=1):
    """Some more join after each advance. Returns the number of rows in each forward pass."""
    live, waiting, rows = Streams(Generator(model, likeliest(model))), list(streams), []
    with model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0]))):
        while not all(each.is_over for each in streams):
            for stream in waiting[:at_a_time]:
                live.add(stream)
            del waiting[:at_a_time]
            live.advance(lambda: None)
    return rows


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"repetition_penalty": 1.6}),
        ("llama", {"no_repeat_ngram_size": 1}),
        *((family, {}) for family in ("gemma2", "gpt2", "cohere", "lfm2")),
        *(full(family, {}) for family in STEPPED if family not in ("gemma2", "gpt2")),
    ],
)
def test_greedy_answers_are_those_of_plain_generate_whenever_they_join(family, settings):
    model, told = stopping_model(family, **settings), {}
    requests = list(map(fitting, requests_of(7)))
    streams = [Stream(each, likeliest(model), told.setdefault(at, []).append) for at, each in enumerate(requests)]
    rows = run(model, streams, at_a_time=3)
    assert list(told.values()) == [plainly(model, each) for each in requests]
    assert (max(rows) > 2) == likeliest(model).is_batched


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_a_seeded_answer_has_the_same_logits_to_the_bit_in_any_company(family):
    model = stopping_model(family).bfloat16()
    model.generation_config.eos_token_id = 0

    def seeded(company):
        seen = []

        class Watched(SeededDraws):
            def pick(self, logits, draws):
                seen.append(logits)
                return super().pick(logits, draws)

        stream = Stream(Request([5, 6, 7], 20, (1, 2)), Watched(1.5, 0.9, VOCABULARY), lambda _: None, is_alone=True)
        others = [Stream(fitting(each), SeededDraws(1, 1, VOCABULARY), lambda _: None) for each in company]
        run(model, [*others[:2], stream, *others[2:]], at_a_time=3)
        return stream.tokens, torch.cat(seen)

    (tokens, logits), (crowded_tokens, crowded_logits) = seeded([]), seeded(requests_of(5))
    assert (tokens, len(set(tokens)) > 5) == (crowded_tokens, True)
    assert torch.equal(logits, crowded_logits)


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("cohere", {}), ("llama", {"no_repeat_ngram_size": 2})]
)
def test_an_answer_that_is_ended_costs_no_more_forward_passes(family, settings):
    model = stopping_model(family, **settings)
    model.generation_config.eos_token_id = 0

    def end_at_the_third(_token):
        stream.is_over = len(stream.tokens) == 3

    stream = Stream(Request([5, 6, 7], 100), likeliest(model), end_at_the_third)
    assert (len(run(model, [stream])) <= 4, len(stream.tokens)) == (True, 3)


def test_top_k_leaves_only_the_likeliest():
    logits, draws = torch.tensor([[0.0, 0.3, 0.1, 0.2]]).expand(100, 4), torch.linspace(0, 0.99, 100).double()
    assert set(SeededDraws(1, 1, 4, top_k=2).pick(logits, draws).tolist()) == {1, 3}
