import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import make_model
from tests.support.plain_calibration import plain_in_order, plain_weighted
from tests.support.plain_compression import matrix
from tests.trainer.compression.calibrating import EXAMPLES, calibrate, compressed, method_of
from tests.trainer.compression.test_gptq import WIRING
from tests.trainer.compression.twins import PUBLISHED, SHARED
from tuneyard.core.spec import Resources
from tuneyard.models._layers import Layout, Projection
from tuneyard.trainer.building.model import BuiltModel
from tuneyard.trainer.compression.basis_sharing import sensitivity
from tuneyard.trainer.compression.basis_sharing.allocation import Demand, allocate
from tuneyard.trainer.compression.basis_sharing.weighted import for_refit
from tuneyard.trainer.compression.calibration import calibration_store
from tuneyard.trainer.planning.memory import Workload
from tuneyard.trainer.planning.planning import all_plans
from tuneyard.trainer.planning.size import size_of
from tuneyard.trainer.runtime.result_store import ResultStore

pytestmark = pytest.mark.slow


@st.composite
def demands(draw):
    inputs, outputs = draw(st.integers(6, 14)), draw(st.integers(6, 14))
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    losses = torch.rand(min(inputs, outputs), generator=random) ** 4 * draw(st.sampled_from([0, 1e-20, 1, 30, 1e20]))
    return Demand(losses.double().sort(descending=True).values, inputs, outputs)


@given(st.lists(demands(), min_size=1, max_size=3), st.floats(0, 1), st.sampled_from([1, 2]))
def test_no_ranks_of_the_same_size_lose_less_and_the_budget_holds(wanted, share, step):
    def size(ranks):
        return sum(demand.parameters(rank) for demand, rank in zip(wanted, ranks, strict=True))

    def loss(ranks):
        return sum(float(demand.losses[rank:].sum()) for demand, rank in zip(wanted, ranks, strict=True) if rank)

    least, most = size([step] * len(wanted)), size([None] * len(wanted))
    ranks = allocate(wanted, budget := least + int(share * (most - least)), step)
    assert size(ranks) <= budget
    assert all(rank is None or rank % step == 0 for rank in ranks)
    # Among those that leave the same groups whole.
    others = itertools.product(*([None] if rank is None else range(step, 7, step) for rank in ranks))
    fitting = (
        other
        for other in others
        if size(other) <= size(ranks)
        and all(d.parameters(r) < d.parameters(None) or not r for d, r in zip(wanted, other, strict=True))
    )
    assert loss(ranks) <= min(map(loss, fitting)) * (1 + 1e-9)


def test_a_group_that_needs_every_direction_stays_whole_and_the_others_pay():
    flat, steep = Demand(torch.ones(8), 8, 8), Demand(torch.logspace(0, -7, 8), 8, 8)
    assert allocate([flat, steep, steep], 3 * 3 * 16, 1) == [None, 2, 2]


@pytest.mark.parametrize(
    ("family", "variant", "refit"),
    [
        ("llama", {"num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True}, True),
        ("mistral", {}, False),
        ("gpt2", {}, True),
        ("opt", {}, False),
    ],
    ids=str,
)
def test_it_equals_the_weighted_svd_and_the_refit(family, variant, refit, tmp_path):
    original, options = make_model(family, **variant).double().eval(), SHARED | {"reduction": 0.2, "refit": refit}
    model, published = compressed(original, options, tmp_path), make_model(family, **variant)
    method_of(options).transform(published, None)
    assert 0.99 * published.num_parameters() < model.num_parameters() <= published.num_parameters()

    layout = Layout.from_config(method_of(options).decisions(calibration_store(tmp_path)))
    every = Layout(
        layout.blocks, {path: Projection(each.layers_per_basis, [1]) for path, each in layout.projections.items()}
    )
    groups = [group.names for group in every.groups(original)]
    ranks = [rank for each in layout.projections.values() for rank in each.ranks]
    assert None in ranks or not refit
    drafts, bases, expected = calibration_store(tmp_path).folder.with_name("calibration_drafts"), {}, {}
    for names, rank, (losses, factors) in zip(groups, ranks, plain_weighted(original, EXAMPLES, groups), strict=True):
        stored = ResultStore(drafts).get(f"{names[0]}.factors")["losses"]
        torch.testing.assert_close(stored[: len(losses)], losses, rtol=1e-5, atol=1e-9 * float(losses[0]))
        if rank is not None:
            basis, coefficients = factors(rank)
            bases |= dict.fromkeys(names, basis)
            expected |= dict(zip(names, (basis @ coefficients).T.chunk(len(names)), strict=True))

    def within_the_basis(name, best, gram):
        if (basis := bases.get(name)) is None:
            return best
        return (basis @ (basis.T @ gram @ basis).inverse() @ basis.T @ gram @ best.T).T

    if refit:
        order, writers = WIRING[family]
        original = plain_in_order(original, EXAMPLES, order, [order[at] for at in writers], within_the_basis)
    for name in itertools.chain(*groups):
        weight = expected[name] if name in expected and not refit else matrix(original.get_submodule(name))
        torch.testing.assert_close(matrix(model.get_submodule(name)), weight, rtol=0, atol=1e-5, msg=name)


def test_a_large_model_s_ranks_are_multiples_of_eight(tmp_path):
    model, options = make_model("gpt2", hidden_size=192), SHARED | {"refit": False}
    layout = method_of(options).decisions(calibrate(model, options, tmp_path))
    assert {(rank or 0) % 8 for each in layout["projections"].values() for rank in each["ranks"]} == {0}


def passes_of(model):
    count = []
    model.register_forward_pre_hook(lambda *_: count.append(1))
    return count


def assert_same_pieces(store, expected):
    assert store.names() == expected.names()
    torch.testing.assert_close(*({name: each.get(name) for name in each.names()} for each in (store, expected)))


def test_with_little_memory_it_takes_more_passes_to_the_same_result(tmp_path):
    options, stores, counts = SHARED | {"refit": False}, [], []
    for free in (1 << 40, 0):
        passes = passes_of(model := make_model("llama", num_hidden_layers=5).double())
        stores.append(calibrate(model, options, tmp_path / str(free), free_bytes=free))
        counts.append(len(passes) / len(EXAMPLES))
    assert counts == [1, 3]
    assert_same_pieces(*stores)


def test_a_long_pass_goes_on_from_its_saved_sums(tmp_path, monkeypatch):
    options = SHARED | {"refit": False}
    expected = calibrate(make_model("llama").double(), options, tmp_path / "unbroken")
    monkeypatch.setattr(sensitivity, "SAVE_EVERY_SECONDS", -1)
    passes = passes_of(model := make_model("llama").double())

    def stop_after_four(_):
        if len(passes) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(model, options, tmp_path / "broken", progress=stop_after_four)
    assert len(list((tmp_path / "broken").rglob("*.safetensors"))) == 1
    passes = passes_of(model := make_model("llama").double())
    assert_same_pieces(calibrate(model, options, tmp_path / "broken"), expected)
    assert len(passes) == len(EXAMPLES) - 4


def test_blocks_of_many_shapes_are_compiled_only_if_asked(tmp_path):
    def is_compiled(student, *teachers, **wanted):
        size = size_of(BuiltModel(student, None, False, None, [], []), *teachers, four_bit=False)
        return all_plans(Resources(**wanted), Workload(size, 1, 2, 20, 20), on_gpu=True)[0].compile

    original = make_model("llama", num_hidden_layers=6)
    even, uneven = (compressed(original, SHARED | each, tmp_path / str(len(each))) for each in (PUBLISHED, {}))
    assert (is_compiled(even, original), is_compiled(uneven), is_compiled(original, uneven)) == (True, False, False)
    assert is_compiled(uneven, compile=True)


@pytest.mark.parametrize(("given", "taken"), [(1, 1), (127, 127), (128, 64), (256, 64), (1024, 256)])
def test_the_refit_takes_a_part_of_many_examples(given, taken):
    assert len(for_refit(list(range(given)))) == taken
