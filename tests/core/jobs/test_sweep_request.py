"""From a request to its members."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sweeps import SPEC
from tuneyard.core.jobs.sweep_request import Range, SweepRequest
from tuneyard.core.spec.parsing import SpecError

RATE = "training.learning_rate"
WITH_EVAL = {"model": "a/b", "data": {"train": "a.csv", "eval": "b.csv"}}
EVALUATE = {"kind": "evaluate", "data": {"eval": "b.csv"}}
HUGE = {f"metadata.{key}": list(range(1000)) for key in "abcdefghijklmnopqrst"}


def members(vary, spec=SPEC, **options):
    return SweepRequest.parse({"spec": spec, "vary": vary} | options).members()


def test_a_grid_has_every_combination_of_keys_and_of_whole_sections():
    vary = {"adapter.rank": [4, 8], "adapter": [{"alpha": 1}, {"alpha": 2}], "model.revision": ["v1"]}
    specs = [spec for _, spec in members(vary, name="Tickets")]
    assert [(each.adapter.rank, each.adapter.alpha) for each in specs] == [(4, 1), (4, 2), (8, 1), (8, 2)]
    assert (specs[0].model.name, specs[0].model.revision) == ("a/b", "v1")
    assert specs[0].name == 'Tickets: adapter.rank=4, adapter={"alpha": 1}, model.revision=v1'
    assert [spec.name for _, spec in members({"name": ["a", "b"]})] == ["a", "b"]
    assert [spec.model for _, spec in members({"model": ["a/b", "c/d"]}, EVALUATE)] == ["a/b", "c/d"]


def test_members_with_other_seeds_have_one_split():
    def split_seeds(vary, **changes):
        return {spec.split_seed for _, spec in members(vary, SPEC | changes)}

    assert split_seeds({"training.seed": [5, 6]}) == split_seeds({"training": [{"seed": 5}, {}]}) == {5}
    assert split_seeds({RATE: [1, 2]}, training={"seed": 9}) == {9}
    assert split_seeds({"training.seed": [5, 6]}, data=SPEC["data"] | {"split_seed": 0}) == {0}


def test_a_sample_is_fixed_by_its_seed_and_repeats_no_member():
    def drawn(vary, sample, seed=0):
        return [tuple(values.values()) for values, _ in members(vary, sample=sample, seed=seed)]

    vary = {RATE: {"min": 1e-5, "max": 1e-3, "scale": "log"}, "adapter.rank": [8, 32]}
    # Python's generator begins with 0.8444 and 0.7580 for this seed.
    assert drawn(vary, 3)[0] == (0.000488, 32)
    assert drawn(vary, 3) == drawn(vary, 5)[:3] != drawn(vary, 3, seed=1)
    assert sorted(drawn({"training.seed": list(range(100))}, 100)) == [(seed,) for seed in range(100)]
    assert len(set(drawn(HUGE, 5))) == 5


def test_ranges_are_even_on_their_scale_and_reach_both_ends():
    shares = [(number + 0.5) / 300 for number in range(300)]
    decades = Counter(math.floor(math.log10(Range(min=1e-6, max=1e-3, scale="log").at(each))) for each in shares)
    assert decades == {-6: 100, -5: 100, -4: 100}
    assert Counter(map(Range(min=1, max=3, integer=True).at, shares)) == {1: 100, 2: 100, 3: 100}
    assert len(set(map(Range(min=0.999, max=0.9999).at, shares))) == 300


@given(st.sets(st.floats(5e-324, 1e15), min_size=2, max_size=2), st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_draw_stays_within_its_range(ends, share, is_log):
    low, high = sorted(ends)
    assert low <= Range(min=low, max=high, scale="log" if is_log else "linear").at(share) <= high


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"vary": {}}, "vary", "at least 1"),
        ({"vary": HUGE}, "vary", "may have 100 members; list fewer values, or set sample"),
        ({"vary": {RATE: 1}}, f"vary.{RATE}", "a list of values"),
        ({"vary": {RATE: [1, 1.0]}}, f"vary.{RATE}", "twice"),
        ({"vary": {"a..b": [1]}}, "vary.a..b", "a spec's key"),
        ({"vary": {RATE: {"min": 1, "max": 2}}}, f"vary.{RATE}", "set sample"),
        ({"vary": {RATE: {"min": 0, "max": 2, "scale": "log"}}, "sample": 2}, f"vary.{RATE}.min", "above 0"),
        ({"vary": {RATE: {"min": 1, "max": 2, "log": True}}, "sample": 2}, f"vary.{RATE}.log", "min, max, scale"),
        ({"sample": 3}, "sample", "only 2 different members"),
        ({"samples": 3}, "samples", "spec, vary, sample"),
        ({"stop_early": "yes"}, "stop_early", "true, false or an object"),
        ({"stop_early": {"after": 1}}, "stop_early.after", "less than 1"),
        ({"vary": {RATE: [1, -1]}}, RATE, f"(in the member with {RATE}=-1)"),
        ({"vary": {"training.epoch": [1]}}, "training.epoch", "nearest known key is training.epochs"),
        ({"spec": SPEC | {"metadata": {"a": "a" * 900_000}}, "vary": {RATE: list(range(1, 20))}}, "", "together"),
        ({"spec": SPEC | {"data": {"train": "a.csv"}}}, "data", "set data.eval or data.eval_fraction"),
        ({"vary": {"data.eval_fraction": [0.1, 0.2]}}, "data.eval_fraction", "one value"),
        ({"vary": {"data.split_seed": [1, 2]}}, "data.split_seed", "one value"),
        ({"vary": {"data.train": ["a.csv", "b.csv"]}}, "data.train", "as data.eval"),
        ({"vary": {"data.max_examples": [10, 20]}}, "data.max_examples", "as data.eval"),
        ({"vary": {"evaluation": [{}, {"max_graded": 5}]}}, "evaluation.max_graded", "one value"),
        ({"spec": WITH_EVAL, "vary": {"data.eval": ["a.csv", "b.csv"]}}, "data.eval", "one value"),
        ({"spec": WITH_EVAL, "vary": {"data.encoding": ["utf-8", "cp1251"]}}, "data.encoding", "sources too"),
        ({"spec": EVALUATE | {"model": "a/b"}, "vary": {"data.max_examples": [1, 2]}}, "data.max_examples", "one"),
    ],
)
def test_a_bad_request_is_told_the_cause_and_the_fix(changes, field, words):
    with pytest.raises(SpecError) as raised:
        SweepRequest.parse({"spec": SPEC, "vary": {RATE: [1, 2]}} | changes).members()
    (problem,) = raised.value.problems
    assert (problem.field, words in problem.message) == (field, True), problem.message


def test_the_training_data_may_vary_beside_fixed_held_out_data():
    assert len(members({"data.train": ["a.csv", "c.csv"], "data.max_examples": [10, None]}, WITH_EVAL)) == 4
