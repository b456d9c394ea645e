import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import make_model
from tests.support.plain_calibration import damped, plain_gptq, plain_in_order
from tests.support.plain_compression import layers_of, matrix
from tests.trainer.compression.calibrating import EXAMPLES, calibrate, compressed
from tests.trainer.compression.twins import INT3
from tuneyard.trainer.compression import gptq
from tuneyard.trainer.compression.gptq import round_with_feedback
from tuneyard.trainer.compression.quantizers import QUANTIZERS, quantize

pytestmark = pytest.mark.slow

formats = st.sampled_from(list(QUANTIZERS))
_ATTENTION = [f"self_attn.{letter}_proj" for letter in "qkvo"]
_GATED = [*_ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_FUSED = ["query_key_value", "dense"], ["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"]
# A block's layers in the order in which they run, and the places of those that add straight to the residual stream.
WIRING = {
    "llama": (_GATED, [3, 6]),
    "gpt2": (["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"], [1, 3]),
    "gemma2": (_GATED, []),  # It has a norm after each.
    "opt": ([*_ATTENTION[:3], "self_attn.out_proj", "fc1", "fc2"], [3, 5]),
    "gpt_neox": ([f"attention.{each}" for each in _FUSED[0]] + _FUSED[1], [1, 3]),
}


def layer_and_gram(seed, rows=6, width=96):
    random = torch.Generator().manual_seed(seed)
    weight, mixing, inputs = (torch.randn(each, width, generator=random).double() for each in (rows, width, 200))
    inputs = inputs @ (mixing * torch.logspace(0, -2, width)[:, None])
    return weight, damped(inputs.T @ inputs, 200, 0.01)


@given(formats, st.sampled_from([16, 32, 96]), st.integers(0, 999))
def test_plain_rounding_of_the_result_is_the_paper_s_algorithm(format, size, seed):
    weight, gram = layer_and_gram(seed)
    result = round_with_feedback(weight, gram, QUANTIZERS[format], size, torch.float64)
    expected = plain_gptq(weight, gram, format, size)
    for training in (False, True):
        torch.testing.assert_close(quantize(result, QUANTIZERS[format], size, training=training), expected)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_it_more_than_halves_the_error_of_plain_rounding(format):
    (weight, gram), quantizer = layer_and_gram(0, rows=40), QUANTIZERS[format]

    def error(before):
        change = quantize(before, quantizer, 32, training=False) - weight
        return (change @ gram * change).sum()

    assert error(round_with_feedback(weight, gram, quantizer, 32, torch.float64)) < error(weight) / 2


@given(formats, st.sampled_from([2, 3, 32, -1]), st.integers(0, 999), st.sampled_from([1e-7, 1, 1e4]))
def test_bf16_keeps_every_choice_and_odd_rows_stay_finite(format, size, seed, scale):
    weight, gram = (each.float() for each in layer_and_gram(seed))
    weight[0], weight[1], weight[2], weight[3] = 0, 0.5, weight[2].abs(), -weight[3].abs()
    chosen, round_columns = [], gptq._round_columns

    def keeping(*arguments):
        rounded, wanted = round_columns(*arguments)
        chosen.append(rounded[gram.diagonal().argsort().argsort()].T.bfloat16())
        return rounded, wanted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gptq, "_round_columns", keeping)
        result = round_with_feedback(scale * weight, gram, QUANTIZERS[format], size, torch.bfloat16)
    assert (result.dtype, bool(result.isfinite().all()), bool(result[0].any())) == (torch.bfloat16, True, False)
    # Rows whose range is under the quantizer's smallest have no levels of their own to keep.
    assert scale < 1 or torch.equal(quantize(result, QUANTIZERS[format], size, training=False)[1:], chosen[0][1:])


@pytest.mark.parametrize("family", WIRING)
def test_each_layer_makes_up_for_those_before_it(family, tmp_path):
    original, (order, writers) = make_model(family).double().eval(), WIRING[family]
    expected = plain_in_order(
        original, EXAMPLES, order, [order[at] for at in writers], lambda _, *best: plain_gptq(*best, "int3", 16)
    )
    model = compressed(original, INT3, tmp_path)
    for name, layer in layers_of(expected).items():
        if name.endswith(tuple(order)):
            found = model.get_submodule(name).weight
            torch.testing.assert_close(found, layer.weight, rtol=0, atol=1e-6, msg=name)


class Experts(torch.nn.Module):
    """As models with code of their own have them. Each gets the tokens whose first feature has its sign."""

    def __init__(self, width):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))

    def forward(self, states):
        result = torch.zeros_like(states)
        for expert, chosen in zip(self.experts, (states[..., 0] > 0, states[..., 0] <= 0), strict=True):
            result[chosen] = expert(states[chosen])
        return result


def test_experts_are_clipped_since_a_token_may_meet_another_in_each_model(tmp_path):
    model = make_model("llama")
    model.model.layers[1].mlp = Experts(32)
    names, store = list(layers_of(model)), calibrate(model, INT3, tmp_path)
    assert {name: set(store.get(name)) for name in names} == {
        name: {"low", "high"} if "experts" in name else {"weight"} for name in names
    }


def test_an_example_of_one_token_and_inputs_that_are_all_zero_are_enough(tmp_path):
    original = make_model("opt")
    with torch.no_grad():
        original.model.decoder.layers[0].fc1.bias.fill_(-100)
    model = compressed(original, INT3 | {"format": "int4"}, tmp_path, examples=[torch.tensor([5])])
    for name, layer in layers_of(original).items():
        assert (model.get_submodule(name).weight - matrix(layer)).norm() < 0.2 * layer.weight.norm(), name
