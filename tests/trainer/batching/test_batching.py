import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rows import token_rows
from tuneyard.core.spec import Training
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.trainer.batching.dealing import deal
from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.batching.steps import StepPlan
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.training.optimizers import learning_rate_at

ORDER = [[5, 0, 2, 1, 3, 4], [3, 5, 4, 0, 1, 2]]
LENGTHS = st.lists(st.integers(2, 300), min_size=1, max_size=40)


def plan(lengths, batching="pack", shuffle=True, **training):
    training = {"batch_size": 32, "epochs": 1} | training
    document = {"model": "m", "data": {"train": "t", "shuffle": shuffle}, "batching": batching, "training": training}
    return StepPlan(parse_spec(document), np.array(lengths), np.arange(len(lengths)))


@given(LENGTHS, st.integers(1, 9), st.sampled_from(["pack", "sort"]), st.integers(1, 3))
def test_each_epoch_trains_each_example_once(lengths, size, batching, epochs):
    steps = plan(lengths, batching, batch_size=size, epochs=epochs)
    assert steps.total_steps == epochs * -(-len(lengths) // size)
    for first in range(1, steps.total_steps + 1, steps.steps_per_epoch):
        batches = [steps.examples(step).tolist() for step in range(first, first + steps.steps_per_epoch)]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(len(batch) == size for batch in batches[:-1])


def test_the_order_is_fixed_by_the_seed_and_differs_by_epoch():
    # Stored runs resume by this order, so it must never change.
    assert [plan([2] * 6).examples(step).tolist() for step in (2, 1)] == ORDER
    assert plan([2] * 6, seed=1).examples(1).tolist() not in ORDER
    assert plan([2] * 6, "pad").examples(1).tolist() == ORDER[1]
    assert plan([2] * 6, shuffle=False, batch_size=4).examples(2).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("training", "steps"),
    [({"epochs": 1.1}, 11), ({"epochs": 0.01}, 1), ({"max_steps": 25}, 25), ({"max_steps": 0}, 0)],
)
def test_planned_steps(training, steps):
    assert plan([2] * 10, batch_size=1, **training).total_steps == steps


@given(LENGTHS, st.integers(1, 8), st.integers(1, 600), st.booleans())
def test_a_deal_holds_each_example_once_within_capacity_and_keeps_ranks_in_step(lengths, ranks, capacity, packed):
    dealt = deal(lengths, ranks, capacity, packed=packed)
    groups = [group for share in dealt for group in share]
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert len(dealt) == ranks
    assert len({len(share) for share in dealt}) == 1
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert (sum(sizes) if packed else len(sizes) * max(sizes)) <= capacity
    loads = [sum(lengths[index] for group in share for index in group) for share in dealt]
    assert max(loads) - min(loads) <= 1.02 * max(lengths) + 0.02 * max(loads)


@pytest.mark.parametrize("ranks", [8, 64])
def test_on_long_tailed_lengths_the_slowest_rank_is_within_five_percent_of_the_mean(ranks):
    rng = np.random.default_rng(ranks)
    for _ in range(10):
        lengths = rng.lognormal(np.log(450), 0.9, 8 * ranks).clip(16, 4096).astype(int)
        work = lengths * (1 + lengths / 36_000)  # Attention's share on a 1B model.
        loads = [sum(work[group].sum() for group in share) for share in deal(list(lengths), ranks, 16_384, packed=True)]
        assert max(loads) <= 1.05 * np.mean(loads)


@given(st.integers(0, 1000), st.integers(1, 6), st.booleans(), st.sampled_from([1, 16]))
def test_each_target_is_predicted_from_the_token_before_it(seed, count, packed, multiple):
    rows = token_rows(count, seed=seed, vocabulary=3)  # Id 0, the padding, is a real token here.
    examples = [Example(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
    batch = collate(examples, range(count), packed=packed, multiple=multiple)
    flat = [part.flatten()[batch.positions] for part in (batch.position_ids, batch.input_ids)]
    assert list(zip(*(part.tolist() for part in (batch.weights, *flat, batch.targets)), strict=True)) == [
        (number, position, row["input_ids"][position], label)
        for number, row in enumerate(rows)
        for position, label in enumerate(row["labels"][1:])
        if label != -100
    ]
    assert batch.attention_mask.sum() == sum(len(row["input_ids"]) for row in rows)
    assert not packed or batch.input_ids.numel() % multiple == 0


@pytest.mark.parametrize(
    ("schedule", "learning_rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, learning_rates):
    training = Training(learning_rate=1.0, schedule=schedule, warmup_ratio=0.4)
    assert [learning_rate_at(training, step, 5) for step in range(1, 6)] == pytest.approx(learning_rates)


@pytest.mark.parametrize(
    ("steps", "learning_rates"),
    [(0, [1, 0.75, 0.5, 0.25]), (2, [0.5, 1, 1, 0.5]), (4, [0.25, 0.5, 0.75, 1]), (10, [0.1, 0.2, 0.3, 0.4])],
)
def test_warmup_steps_override_the_ratio(steps, learning_rates):
    training = Training(learning_rate=1.0, schedule="linear", warmup_ratio=0.25, warmup_steps=steps)
    assert [learning_rate_at(training, step, 4) for step in range(1, 5)] == pytest.approx(learning_rates)
