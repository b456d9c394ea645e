"""A chat that a template turns into several examples trains as one, and its common start is computed once."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.grids import full
from tests.support.models import TEMPLATE, make_tokenizer
from tests.support.plain_loop import assert_equals_plain_loop, example_losses, load_plain, plain_objective
from tests.support.rows import merged, write_jsonl
from tests.support.training import tiny_spec, train
from tests.trainer.compression.twins import assert_equals_plain_twin
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.reading.records import Tokens
from tuneyard.trainer.batching.bundles import repeated_share
from tuneyard.trainer.batching.dealing import deal
from tuneyard.trainer.batching.loader import Loader
from tuneyard.trainer.batching.steps import StepPlan
from tuneyard.trainer.data.examples import Examples, ExampleWriter

# As a thinking model's, it writes the last answer differently from those before it.
REWRITING = TEMPLATE.replace("{{ m.content }}", "{{ 'Hm. ' if loop.last and m.role == 'assistant' }}{{ m.content }}")
SHARED = "Path: packed with shared prefixes"


@given(
    st.lists(st.lists(st.integers(2, 300), min_size=1, max_size=4), min_size=1, max_size=20),
    st.integers(1, 6),
    st.sampled_from(["pack", "sort"]),
)
def test_steps_take_whole_groups_in_the_order_that_single_examples_would_have(groups, size, batching):
    training = {"batch_size": size, "epochs": 2}
    spec = parse_spec({"model": "m", "data": {"train": "t"}, "batching": batching, "training": training})
    bounds = np.cumsum([0, *map(len, groups)])
    plan = StepPlan(spec, np.concatenate(groups), bounds[:-1])
    single = StepPlan(spec, np.array(list(map(sum, groups))), np.arange(len(groups)))
    assert plan.total_steps == single.total_steps
    for step in range(1, plan.total_steps + 1):
        members = [index for group in single.examples(step) for index in range(bounds[group], bounds[group + 1])]
        assert plan.examples(step).tolist() == members


def made_up_chat(rng, number, turns):
    """Each example is the history and an answer, of which the next keeps the start. Chats share no token."""
    fresh, history, examples = iter(range(1000 * number, 1000 * (number + 1))), [], []
    for _ in range(turns):
        history += [next(fresh) for _ in range(rng.randint(1, 30))]
        answer = [next(fresh) for _ in range(rng.randint(1, 10))]
        examples.append((history + answer, [-100] * len(history) + answer))
        history += answer[: rng.randrange(len(answer))]
    return examples


def stored(path, chats):
    with ExampleWriter(path) as writer:
        for line, chat in enumerate(chats):
            for turn, example in enumerate(chat):
                writer.add(Tokens(*(np.array(each, dtype=np.int32) for each in example)), 0, line, continues=turn > 0)
    return Examples(path)


def dealt(examples, ranks, capacity, weighting="token", **options):
    options = {"packed": True, "multiple": 1, "shares_prefixes": True} | options
    loaders = (Loader(rank, ranks, capacity, **options) for rank in range(ranks))
    indices = np.arange(len(examples))
    return [loader.step(1, loader.batch(examples, indices), weighting).micro_batches for loader in loaders]


@pytest.mark.parametrize("seed", range(25))
def test_on_any_hardware_each_target_is_trained_once_and_each_chat_weighs_the_same(tmp_path, seed):
    rng = random.Random(seed)
    chats = [made_up_chat(rng, number, rng.randint(1, 6)) for number in range(rng.randint(1, 7))]
    examples, capacity = stored(tmp_path / "examples", chats), rng.choice([1, 100, 300, 10_000])
    layout = rng.choice([{}, {}, {"shares_prefixes": False}, {"shares_prefixes": False, "packed": False}])
    shares = dealt(examples, rng.randint(1, 4), capacity, "sequence", **layout)
    assert len(set(map(len, shares))) == 1
    found = []
    for batch in (batch for share in shares for batch in share if batch.weights.any()):
        before = batch.input_ids.flatten()[batch.positions]
        found += zip(batch.targets.tolist(), before.tolist(), batch.weights.tolist(), strict=True)
        computed, attended = batch.input_ids.numel(), sum(batch.lengths or [batch.input_ids.numel()])
        assert computed + (attended - computed) / 3 <= max(capacity, examples.lengths.max())
    expected = []
    for chat in chats:
        targets = [pair for ids, labels in chat for pair in zip(labels[1:], ids, strict=False) if pair[0] != -100]
        expected += [(*pair, 1 / (len(chats) * len(targets))) for pair in targets]
    assert Counter(found) == Counter(expected)


@pytest.mark.parametrize(("ranks", "capacity"), [(1, 10_000), (1, 300), (3, 300)])
def test_a_chat_that_fits_a_micro_batch_has_each_token_computed_once(tmp_path, ranks, capacity):
    rng = random.Random(0)
    chats = [made_up_chat(rng, number, 5) for number in range(9)]
    assert max(sum(len(ids) for ids, _ in chat) for chat in chats) > 300
    batches = (batch for share in dealt(stored(tmp_path / "examples", chats), ranks, capacity) for batch in share)
    computed = [token for batch in batches if batch.weights.any() for token in batch.input_ids[0].tolist()]
    assert sorted(computed) == sorted({token for chat in chats for ids, _ in chat for token in ids})


def test_a_lone_chat_is_spread_over_ranks_that_would_be_idle(tmp_path):
    examples = stored(tmp_path / "examples", [made_up_chat(random.Random(0), 0, 6)])
    assert all(batch.weights.any() for [batch] in dealt(examples, 2, 10_000))


@pytest.mark.parametrize(("ranks", "capacity"), [(1, 64), (2, 1), (3, 100), (4, 10_000)])
def test_examples_without_groups_are_dealt_by_their_lengths_alone(tmp_path, ranks, capacity):
    rng = random.Random(ranks)
    examples = stored(tmp_path / "examples", [made_up_chat(rng, number, 1) for number in range(23)])
    shares = dealt(examples, ranks, capacity)
    numbers = [[(batch.targets[batch.weights > 0] // 1000).unique_consecutive() for batch in each] for each in shares]
    expected = deal(examples.lengths.tolist(), ranks, capacity, packed=True)
    assert [[batch.tolist() for batch in share] for share in numbers] == expected
    assert repeated_share(examples, capacity) == 0


def test_the_planner_finds_the_saving_of_a_few_long_chats_at_a_files_end(tmp_path):
    rng = random.Random(0)
    chats = [made_up_chat(rng, number, 1 if number < 500 else 15) for number in range(503)]
    examples = stored(tmp_path / "examples", chats)
    distinct = len({token for chat in chats for ids, _ in chat for token in ids})
    assert repeated_share(examples, 10_000) == pytest.approx(1 - distinct / examples.lengths.sum(), abs=2 / 64)


@pytest.fixture(scope="module")
def chats():
    """Some answers start as the template's addition does, so a shared start holds targets."""
    rng = random.Random(0)

    def exchange():
        answer = rng.choice(["Hm, no", "Hm", "Yes", "Hm. So"])
        return [{"role": "user", "content": f"{rng.randrange(999)}?"}, {"role": "assistant", "content": answer}]

    return [[message for _ in range(turns) for message in exchange()] for turns in (3, 1, 2, 3, 3, 2, 1, 3, 2, 3, 3)]


@pytest.fixture(scope="module")
def rows(chats):
    """For the plain loop: each answer after the prompt that inference builds for it."""
    tokenizer = make_tokenizer(template=REWRITING)

    def row(messages):
        prompt, whole = (
            tokenizer.apply_chat_template(part, add_generation_prompt=asks, return_dict=False)
            for part, asks in ((messages[:-1], True), (messages, False))
        )
        return {"input_ids": whole[:-1], "labels": [-100] * len(prompt) + whole[len(prompt) : -1]}

    return [[row(chat[:end]) for end in range(2, len(chat) + 1, 2)] for chat in chats]


@pytest.fixture(scope="module")
def data(chats, tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", [{"messages": chat} for chat in chats])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weighting", "changes"),
    [
        ("token", {}),
        ("sequence", {"resources": {"gpus_per_node": 2, "micro_batch_tokens": 128}}),
        ("sequence", {"batching": "pad", "resources": {"gpus_per_node": 2}}),
        full("sequence_sum", {"batching": "pad"}),
        full("sequence_sum", {"resources": {"gpus_per_node": 2, "zero_stage": 3, "gradient_checkpointing": True}}),
        full("sequence", {"resources": {"share_prefixes": False}}),
    ],
    ids=str,
)
def test_training_and_evaluation_equal_the_plain_loop_over_chats(models, rows, data, out, weighting, changes):
    folder, loss = models("llama", tokenizer={"template": REWRITING}), {"type": "cross_entropy", "weighting": weighting}
    spec = merged(tiny_spec(folder, data, loss=loss, **changes), {"data": {"eval": str(data)}})
    run = train(spec, out)
    assert run.column("examples") == [12, 11, 3]
    assert_equals_plain_loop(run, folder, rows, spec)
    with torch.no_grad():
        model = load_plain(folder)
        objective = plain_objective([example_losses(model, chat, loss, None) for chat in rows], loss)
    assert run.column("eval_objective", "eval")[0] == pytest.approx(objective.item(), rel=2e-5)
    shares = spec.get("batching") != "pad" and spec.get("resources", {}).get("share_prefixes", True)
    assert (SHARED in run.log) == shares
    assert (sum(run.column("computed_tokens")) < 0.8 * sum(run.column("tokens"))) == shares


@pytest.mark.slow
@pytest.mark.parametrize("loss", [{"divergence": "tlsd"}, full({"gamma": 0.4})], ids=str)
def test_a_teacher_counts_a_chat_once(models, rows, data, out, loss):
    teacher = {"type": "distill", "teacher": str(models("qwen3"))} | loss
    spec = tiny_spec(models("llama", tokenizer={"template": REWRITING}), data, loss=teacher)
    run = train(spec, out)
    assert SHARED in run.log
    assert_equals_plain_twin(run, spec, rows)
