import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from tests.support.plain_compression import plain_bounds, plain_quantize
from tests.support.published import assert_matches, exact, reference
from tuneyard.trainer.compression.calibration.blockwise import input_gram
from tuneyard.trainer.compression.clipping import clip, search_bounds
from tuneyard.trainer.compression.packing import pack
from tuneyard.trainer.compression.quantized_layer import QuantizedLayer
from tuneyard.trainer.compression.quantizers import QUANTIZERS, Groups, quantize


def format_of(case):
    return case["quantizer"].removesuffix("-asym")


def layer_with(weight, format, group_size, *, transposed=False):
    layer = Conv1D(*weight.shape) if transposed else torch.nn.Linear(*weight.shape[::-1])
    layer.weight = torch.nn.Parameter(weight.T.contiguous() if transposed else weight.clone())
    return QuantizedLayer(layer.to(weight.dtype), format, group_size)


def _cases():
    for name in ("quantizers", "quantizer_edges"):
        for case in (file := reference(name))["cases"]:
            yield pytest.param(file, case, id=f"{name}-{case['quantizer']}-{case['mode']}-{case['group_size']}")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("file", "case"), list(_cases()))
def test_values_and_gradients_are_the_authors(file, case, transposed):
    weight, quantizer = exact(file["weight"]), QUANTIZERS[format_of(case)]
    layer = layer_with(weight, format_of(case), case["group_size"], transposed=transposed).train(
        case["mode"] == "training"
    )
    output = (layer(torch.eye(weight.shape[1], dtype=weight.dtype)) - layer.bias).T
    assert_matches(output, case["output"])
    if case["mode"] == "training":
        (gradient,) = torch.autograd.grad(output, layer.layer.weight, exact(file["grad_output"]))
        assert_matches(gradient.T if transposed else gradient, case["grad_weight"])
    else:
        codes = quantizer.encode(Groups.of(weight, case["group_size"]))
        assert_matches(codes.scales[..., 0], case["scales"])
        assert_matches(codes.zero_points[..., 0], case["zero_points"])


@given(st.sampled_from(list(QUANTIZERS)), st.sampled_from([-1, 2, 4, 12]), st.integers(0, 99), st.booleans())
def test_the_written_out_gradient_is_autograd_s(format, group_size, seed, holds):
    random = torch.Generator().manual_seed(seed)
    weight, upstream = torch.randn(2, 5, 12, generator=random, dtype=torch.float64)
    weight = (weight + seed % 3 - 1).requires_grad_()
    layer = layer_with(weight.detach(), format, group_size)
    if holds:
        layer.hold()
    expected = plain_quantize(weight, format, group_size)
    torch.testing.assert_close(layer.weight, expected)
    gradients = (
        torch.autograd.grad(*pair, upstream)[0] for pair in [(layer.weight, layer.layer.weight), (expected, weight)]
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_side_or_a_group_of_zeros_stays_zero_and_finite(format):
    weight = torch.tensor([[0.0, 0, 0, 0], [0, 1, 2, 3], [0, -1, -2, -3]])
    layer = layer_with(weight, format, 4)
    layer.weight.sum().backward()
    assert not layer.weight[weight == 0].any()
    assert layer.weight.isfinite().all()
    assert layer.layer.weight.grad.isfinite().all()


class Roundings(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.modes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.tuneyard.round_sum.default:
            self.modes.append({"training": args[-1]})
        return function(*args, **kwargs or {})


def test_a_held_weight_is_rounded_once_and_again_for_evaluation():
    layer = layer_with(torch.tensor([[0, 0.5, 2.5, 3]]), "int2", 4)
    with Roundings() as roundings:
        layer.hold()
        for _ in range(3):
            layer(torch.ones(4)).backward()
        trained, evaluated = layer.weight, layer.eval().weight
    assert trained.tolist() == [[0, 1, 3, 3]]
    assert evaluated.tolist() == [[0, 0, 2, 3]]
    assert roundings.modes == [{"training": True}, {"training": False}]


@pytest.mark.parametrize("case", reference("clip_search")["cases"], ids=lambda case: case["quantizer"])
def test_clip_search_finds_the_authors_bounds(case):
    file = reference("clip_search")
    inputs = exact(file["inputs"])
    sample = inputs[:: len(inputs) // file["sample_tokens"]]
    weight, grams = exact(file["weight"]), input_gram(sample, file["group_size"])
    low, high = search_bounds(weight, grams, QUANTIZERS[format_of(case)], rows=900 // weight.shape[1])
    assert_matches(low, case["clip_min"])
    assert_matches(high, case["clip_max"])


@pytest.mark.parametrize("format", QUANTIZERS)
def test_clip_search_takes_any_row_and_token_count_and_lowers_the_error(format):
    random = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(count, 16, generator=random, dtype=torch.float64) for count in (7, 3))
    bounds = search_bounds(weight, input_gram(inputs, 16), QUANTIZERS[format])
    torch.testing.assert_close(bounds, plain_bounds(weight, inputs, format, 16))
    clipped = weight.T.contiguous().T
    clip(clipped, *bounds)
    after, before = (
        (inputs @ (quantize(each, QUANTIZERS[format], 16, training=False) - weight).T).norm()
        for each in (clipped, weight)
    )
    assert after < before


@pytest.mark.parametrize("case", reference("packing")["cases"], ids=lambda case: str(case["bits"]))
def test_packed_codes_and_scales_are_the_authors(case):
    file = reference("packing")
    packed = pack(exact(file["weight"]), QUANTIZERS[f"int{case['bits']}"], file["group_size"])
    assert packed["weight_packed"].tolist() == case["packed_codes_int32"]
    assert_matches(packed["weight_scale"].half(), case["scales_float16"])
    # The authors pack a row's zero points together, and compressed-tensors a column's.
    shifts, mask = torch.arange(0, 32, case["bits"]), 2 ** case["bits"] - 1
    ours = (packed["weight_zero_point"].T[..., None] >> shifts & mask).flatten(1).T
    assert torch.equal(ours, (torch.tensor(case["packed_zero_points_int32"]) >> shifts & mask)[:, :2])
