"""The generator's fast path, against plain `generate` on one prompt at a time."""

import random

import pytest
import torch

from tests.support.models import VOCABULARY, make_model
from tuneyard.trainer.generation import stepping
from tuneyard.trainer.generation.decoding import ModelSettings, Request, SeededDraws, likeliest
from tuneyard.trainer.generation.generator import Generator

STEPPED = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "granite", "phi", "opt", "gpt2", "gpt_neox"]


def requests_of(count, seed=0):
    """Some share a prefix, two are equal, one is another's start, and one nearly fills the context."""
    rng = random.Random(seed)
    tokens = lambda length: [rng.randrange(VOCABULARY) for _ in range(length)]  # noqa: E731
    system = tokens(9)
    prompts = [system * rng.randint(0, 1) + tokens(rng.randint(1, 20)) for _ in range(count)]
    prompts += [prompts[0], system[:4], tokens(124)]
    return [Request(prompt, rng.randint(1, 14), [seed, number]) for number, prompt in enumerate(prompts)]


def stopping_model(family, **settings):
    model = make_model(family).eval()
    model.generation_config.update(eos_token_id=list(range(0, VOCABULARY, 12)), pad_token_id=0, **settings)
    return model


def plainly(model, request):
    ids, room = torch.tensor([request.prompt]), min(request.max_new_tokens, 128 - len(request.prompt))
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=room)
    return output[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("family", [*STEPPED, "cohere", "lfm2"])
def test_batched_answers_are_those_of_plain_generate(family):
    model, requests = stopping_model(family, do_sample=True, temperature=0.7), requests_of(7)
    assert stepping.can_step(model) == (family in STEPPED)
    decoding = likeliest(model)
    assert decoding.is_batched
    assert Generator(model, decoding).generate(requests, lambda _: None) == [plainly(model, each) for each in requests]
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["llama", "cohere"])
@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.6}, {"no_repeat_ngram_size": 1}])
def test_the_model_s_own_penalties_apply_as_in_plain_generate(family, settings):
    model, requests = stopping_model(family, **settings), requests_of(6, seed=1)
    answers = Generator(model, likeliest(model)).generate(requests, lambda _: None)
    assert answers == [plainly(model, each) for each in requests]
    assert answers != [plainly(stopping_model(family), each) for each in requests]
    assert isinstance(likeliest(model), ModelSettings) == ("no_repeat_ngram_size" in settings)


def test_a_long_answer_outgrows_the_cache_and_long_prompts_are_read_in_parts():
    model = make_model("llama").eval()
    model.generation_config.update(eos_token_id=VOCABULARY - 1, pad_token_id=0)
    rng = random.Random(2)
    requests = [Request([rng.randrange(VOCABULARY) for _ in range(50)], 1) for _ in range(45)] + [Request([5], 125)]
    answers = Generator(model, likeliest(model)).generate(requests, lambda _: None)
    assert len(answers[-1]) == 125
    assert answers == [plainly(model, each) for each in requests]


def test_samples_of_one_prompt_share_its_computation_and_do_not_depend_on_their_batch():
    model, computed = stopping_model("llama"), []
    generator = Generator(model, SeededDraws(1, 0.9, VOCABULARY))
    requests = [Request(list(range(1, 31)), 12, [number]) for number in range(8)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel())):
        together = generator.generate(requests, lambda _: None)
    assert computed[0] == 30
    assert computed[-1] < 8, "finished answers leave the batch"
    assert len(set(map(tuple, together))) == 8
    assert together == [generator.generate([each], lambda _: None)[0] for each in requests]
