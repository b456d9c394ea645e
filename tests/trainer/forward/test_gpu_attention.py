"""The GPU's attention kernels, alone and inside models, against the plain path in fp32."""

import random
from functools import partial

import pytest
import torch

from tests.support.models import make_model
from tests.trainer.forward.test_triton_attention import values
from tuneyard.core.launch.doctor_checks import Verdict
from tuneyard.core.spec import CrossEntropyLoss
from tuneyard.trainer.doctor import fast_paths, harness
from tuneyard.trainer.forward import kernels
from tuneyard.trainer.forward.attention import Options, plain_kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", kernels.GPU_KERNELS)
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "soft_cap"),
    [(8, 2, 64, None), (3, 3, 64, None), (7, 1, 128, None), (16, 2, 128, None), (4, 2, 256, 5.0), (4, 2, 96, None)],
)
def test_each_kernel_equals_the_plain_path(name, heads, key_heads, size, soft_cap):
    if absence := kernels.why_unavailable(name, DEVICE, torch.bfloat16):
        pytest.skip(absence)
    rng, generator = random.Random(0), torch.Generator(DEVICE).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=DEVICE, dtype=torch.bfloat16)
    for window in (None, None, 1 + rng.randrange(20), 300):
        lengths = [rng.choice([1, 2, 63, 64, 128, rng.randint(3, 1500)]) for _ in range(12)]
        # Parts of one tensor, as a model with one product for all three has them.
        inputs = normal(sum(lengths), heads + 2 * key_heads, size).split([heads, key_heads, key_heads], 1)
        options = Options(size**-0.5, window=window, soft_cap=None if name == "torch" else soft_cap)
        others = (normal(sum(lengths), heads, size), lengths, options)
        actual = values(kernels.GPU_KERNELS[name](), inputs, *others)
        for got, expected in zip(actual, values(plain_kernel, [each.float() for each in inputs], *others), strict=True):
            assert kernels.relative_error(got, expected) <= 0.01
            assert (got - expected).abs().max() <= 0.03 * expected.abs().max()


@pytest.mark.gpu(rehearsable=True)
@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "mistral", "gemma2", "granite", "phi", "gpt2", "gpt_neox", "cohere", "bloom"]
)
def test_a_family_has_its_own_loss_and_gradients_on_a_gpu(family):
    shape = {"hidden_size": 128, "head_dim": 32, "vocab_size": 384, "max_position_embeddings": 256}
    model, twin = (make_model(family, **shape, initializer_range=0.05).bfloat16() for _ in range(2))
    machine = harness.Harness(DEVICE, torch.bfloat16, None)
    path = machine.install_path(model, share=True)
    assert (path.attention in kernels.GPU_KERNELS) == (DEVICE.type == "cuda" and family != "bloom")
    actual = fast_paths._fast(machine, model, path, CrossEntropyLoss())
    expected = fast_paths._plain(CrossEntropyLoss(), twin.float())
    # As one, since some gradients are 0 but for rounding, such as that of the keys' bias.
    joined = (
        {"all": torch.cat([each.flatten().float() for each in found.values()][1:])} for found in (actual, expected)
    )
    assert float(actual["the loss"]) == pytest.approx(float(expected["the loss"]), rel=2e-3)
    assert (finding := harness.compare(*joined, 0.03)).verdict is Verdict.OK, finding.detail
