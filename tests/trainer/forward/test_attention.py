from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from tuneyard.core.errors import RunError
from tuneyard.core.runs import FastPath
from tuneyard.core.spec import ModelOptions
from tuneyard.trainer.forward import kernels
from tuneyard.trainer.forward.attention import Options, Packing, plain_kernel
from tuneyard.trainer.forward.cpu_attention import cpu_kernel
from tuneyard.trainer.modeling.config import load_config
from tuneyard.trainer.modeling.loading import build_skeleton, load_pretrained
from tuneyard.trainer.runtime.fallbacks import fast_paths

CONFIG = SimpleNamespace(num_attention_heads=4, num_key_value_heads=2, hidden_size=32, sliding_window=4096)
CPU = torch.device("cpu")


def packing(*lengths):
    return Packing.of(lengths)


def dense_attention(query, key, value, lengths, options):
    """One full score matrix for the whole row, with a block-diagonal mask."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    allowed = torch.block_diag(*(torch.ones(n, n).tril().triu(1 - (options.window or n)) for n in lengths)).bool()
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("block_scores", [40, 1 << 21])
@pytest.mark.parametrize(
    "options",
    [Options(0.4), Options(0.4, window=5), Options(0.4, soft_cap=0.5), Options(1, window=1, soft_cap=2)],
    ids=str,
)
def test_the_plain_kernel_equals_dense_masked_attention(options, block_scores):
    options = replace(options, block_scores=block_scores)
    torch.manual_seed(0)
    lengths = (19, 1, 5, 12)
    inputs = [torch.randn(sum(lengths), heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    actual, expected = plain_kernel(*inputs, packing(*lengths), options), dense_attention(*inputs, lengths, options)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


@pytest.mark.parametrize("options", [Options(0.4), Options(0.4, window=5)], ids=str)
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)], ids=["tokens", "heads", "values"])
def test_the_cpu_kernel_equals_dense_masked_attention_in_any_layout(options, key_heads, order):
    torch.manual_seed(0)
    lengths = (19, 1, 600, 12)

    def random(heads):
        values = torch.randn(sum(lengths), heads, 8, dtype=torch.float64)
        return values.permute(order).contiguous().permute(order).requires_grad_()

    *inputs, upstream = map(random, (4, key_heads, key_heads, 4))
    actual, expected = cpu_kernel(*inputs, packing(*lengths), options), dense_attention(*inputs, lengths, options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


def test_dropout_is_unbiased_and_the_backward_pass_drops_what_the_forward_pass_did():
    torch.manual_seed(0)
    inputs = [torch.randn(9, heads, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]

    def attend(*parts, seed=0, dropout=0.3):
        torch.manual_seed(seed)
        return plain_kernel(*parts, packing(7, 2), Options(0.5, dropout=dropout, block_scores=20))

    assert torch.autograd.gradcheck(attend, inputs)
    draws = torch.stack([attend(*inputs, seed=seed).detach() for seed in range(400)])
    assert draws.std(0).min() > 0
    assert ((draws.mean(0) - attend(*inputs, dropout=0)).abs() < 4 * draws.std(0) / 20).all()


class _LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            self.size = max(self.size, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [Options(1), Options(1, window=3000), Options(1, soft_cap=5), Options(1, dropout=0.1)], ids=str
)
def test_no_path_makes_or_keeps_anything_quadratic(options):
    tokens, kept = 8192, {}
    inputs = [torch.randn(tokens, heads, 4, requires_grad=True) for heads in (2, 1, 1)]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with _LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = plain_kernel(*inputs, packing(tokens), options)
        output.sum().backward()
    assert largest.size <= 3 * options.block_scores < tokens**2 / 10
    assert 0 < sum(kept.values()) <= 100 * tokens


def choosing_among(**offered):
    """`choose_kernel`, as on a machine that has these kernels."""
    loaders = {name: lambda kernel=kernel: kernel for name, kernel in offered.items()}
    return partial(kernels.choose_kernel, kernels=loaders, why_unavailable=lambda *_: None)


def _leaky(query, key, value, _packing, options):
    return plain_kernel(query, key, value, packing(len(query)), options)


def _windowless(query, key, value, packed, options):
    return plain_kernel(query, key, value, packed, Options(options.scale))


def _wrong_gradient(query, key, value, packed, options):
    return plain_kernel(query, 2 * key - key.detach(), value, packed, options)


@pytest.mark.parametrize("faulty", [_leaky, _windowless, _wrong_gradient, kernels.torch_kernel])
def test_a_kernel_that_differs_or_fails_is_passed_over(faulty):
    choose = choosing_among(flash_attn=faulty, torch=plain_kernel)
    assert choose("auto", CONFIG, CPU, torch.float32)[0] == "torch"
    with pytest.raises(RunError, match="on a test batch"):
        choose("flash_attn", CONFIG, CPU, torch.float32)


def test_the_kernel_is_tried_with_the_models_own_query_and_value_sizes():
    sizes = set()

    def kernel(query, key, value, packed, options):
        sizes.add((query.shape[-1], key.shape[-1], value.shape[-1]))
        return plain_kernel(query, key, value, packed, options)

    config = SimpleNamespace(**vars(CONFIG), head_dim=4, qk_head_dim=12, v_head_dim=8)
    assert kernels.disagreement(lambda: kernel, config, CPU, torch.float32) is None
    assert sizes == {(12, 12, 8)}


def test_layers_whose_heads_are_too_large_for_a_kernel_leave_it_to_the_others():
    sizes = []

    def kernel(query, key, value, packed, options):
        sizes.append(query.shape[-1])
        return plain_kernel(query, key, value, packed, options)

    choose = choosing_among(torch=kernel)
    config = AutoConfig.for_model("gemma4_text", num_attention_heads=2, num_key_value_heads=1)
    name, chosen = choose("auto", config, CPU, torch.float32)
    assert (name, set(sizes)) == ("torch", {256})
    sizes.clear()
    packed = Packing(torch.tensor([0, 3]), 3, torch.tensor([3]))
    for given in (torch.randn(3, 3, 1, size) for size in (256, 512)):
        torch.testing.assert_close(chosen(*given, packed, Options(0.1)), plain_kernel(*given, packed, Options(0.1)))
    assert sizes == [256]


def test_our_own_kernel_is_taken_only_by_name_and_for_heads_that_it_serves():
    choose, config = choosing_among(triton=plain_kernel, torch=plain_kernel), vars(CONFIG) | {"head_dim": 32}
    chosen = [choose(wanted, SimpleNamespace(**config), CPU, torch.float32)[0] for wanted in ("auto", "triton")]
    assert chosen == ["torch", "triton"]
    for changes in ({"head_dim": 96}, {"attention_dropout": 0.1}):
        with pytest.raises(RunError, match="no dropout, and takes heads of 32, 64, 128, 256"):
            choose("triton", SimpleNamespace(**config | changes), CPU, torch.float32)


def test_a_gpu_kernel_asked_for_on_a_cpu_is_refused():
    assert kernels.choose_kernel("auto", CONFIG, CPU, torch.float32)[0] == "plain"
    with pytest.raises(RunError, match="needs a GPU and bf16"):
        kernels.choose_kernel("torch", CONFIG, CPU, torch.float32)


def test_the_call_to_pytorchs_gpu_kernel_fits_its_signature():
    packed = packing(5, 3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [torch.empty(8, heads, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        output = kernels.torch_kernel(*inputs, packed, Options(0.25, window=4))
        gradients = torch.autograd.grad(output.sum(), inputs)
    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (inputs[0], *inputs)]


def test_a_kernel_that_fails_on_another_rank_or_failed_before_is_passed_over_with_a_warning():
    choose = choosing_among(flash_attn=plain_kernel, torch=plain_kernel)
    warnings, votes = [], iter([True, False])
    try:
        fast_paths.begin([], lambda *warning: warnings.append(warning))
        assert choose("auto", CONFIG, CPU, torch.float32, lambda _: next(votes))[0] == "torch"
        [(code, message)] = warnings
        assert (code, "flash-attn failed (it does not work on another rank)" in message) == ("kernel_fallback", True)
        for avoided, left in ([FastPath.FLASH_ATTN], "torch"), (list(FastPath), "plain"):
            fast_paths.begin(avoided, print)
            assert choose("flash_attn", CONFIG, CPU, torch.float32)[0] == left
    finally:
        fast_paths.begin([], print)


@pytest.mark.parametrize("has_weights", [True, False])
def test_no_model_attends_through_cudnn(models, has_weights):
    torch.backends.cuda.enable_cudnn_sdp(True)
    folder, options = models("llama"), ModelOptions(name="tiny")
    if has_weights:
        load_pretrained(folder, options, torch.float32)
    else:
        build_skeleton(load_config(folder, options), options)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
