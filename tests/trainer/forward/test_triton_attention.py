"""Our attention kernel without a GPU: run by Triton's interpreter, and compiled for an H100.

Each check has a process of its own, in which alone Triton can be imported.
"""

import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.support.forking import FORKS
from tuneyard.trainer.forward import triton_attention
from tuneyard.trainer.forward.attention import Options, Packing, plain_kernel

pytestmark = pytest.mark.slow


def values(kernel, inputs, upstream, lengths, options):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = kernel(*inputs, Packing.of(lengths, upstream.device), options)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def interpret():
    rng = random.Random(0)
    torch.manual_seed(0)
    for heads, key_heads, size, window, soft_cap in [
        (4, 1, 64, None, None),
        (3, 1, 32, None, None),
        (2, 2, 128, 200, None),
        (8, 1, 64, 16, 1.0),
        (2, 1, 256, None, 2.0),
    ]:
        lengths = rng.sample([1, 64, rng.randint(2, 60), rng.randint(260, 330)], 4)
        inputs = torch.randn(sum(lengths), heads + 2 * key_heads, size).split([heads, key_heads, key_heads], 1)
        others = (torch.randn_like(inputs[0]), lengths, Options(size**-0.5, window=window, soft_cap=soft_cap))
        actual, expected = (values(each, inputs, *others) for each in (triton_attention.triton_kernel, plain_kernel))
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def build():
    import triton
    from triton.backends.compiler import GPUTarget

    h100, built, run = GPUTarget("cuda", 90, 32), [], triton.JITFunction.run
    driver = {"get_current_target": lambda: h100, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    triton.JITFunction.run = lambda *arguments, **named: built.append(run(*arguments, **named | {"warmup": True}))
    query, key = (torch.empty(8, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
    values(triton_attention.triton_kernel, [query, key, key], query, [8], Options(0.1))
    assert ["wgmma" in each.asm["ptx"] and each.metadata.shared <= 227 << 10 for each in built] == [True] * 3


def with_triton(check, cache):
    sys.path.append(f"{sys.prefix}/triton")
    os.environ.update(TRITON_INTERPRET=str(int(check is interpret)), TRITON_CACHE_DIR=str(cache))
    check()


@pytest.mark.parametrize("check", [interpret, build])
def test_it_equals_the_plain_path_and_compiles_to_hoppers_instructions(check, tmp_path):
    with ProcessPoolExecutor(1, FORKS) as process:
        process.submit(with_triton, check, tmp_path).result()
