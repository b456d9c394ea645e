"""`tuneyard check --gpu`, on a model of real size of which only the configuration exists."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import LlamaConfig

from tests.support.rows import chat_rows, write_jsonl

pytestmark = pytest.mark.slow

PARAMETERS, IN_BLOCKS = 8_030_261_248, 6_979_321_856  # Llama 3 8B's.


@pytest.fixture
def check(tuneyard, models):
    shutil.copytree(models("llama"), "base")
    Path("base/model.safetensors").write_text("not weights")
    LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8).save_pretrained("base")
    write_jsonl(Path("chats.jsonl"), chat_rows(4))
    Path("s.yaml").write_text(yaml.safe_dump({"model": "base", "data": {"train": "chats.jsonl"}}))

    def run(gpu, *overrides, host=None, status=0):
        machine = [f"--{name}={value}" for name, value in (("gpu", gpu), ("host-memory", host)) if value is not None]
        return tuneyard("check", "s.yaml", *machine, *(f"--set={each}" for each in overrides), status=status).output

    return run


def gibibytes(output, part):
    return pytest.approx(float(re.search(rf"{part} ([\d.]+)", output)[1]), abs=0.1)


def test_auto_divides_the_optimizer_between_gpus_or_offloads_it(check):
    several = check("h100", "resources.gpus_per_node=8")
    assert "On 8 x H100, in bf16: ZeRO stage 2, offload none, gradient checkpointing off" in several
    assert gibibytes(several, "weights") == 2 * PARAMETERS / 2**30
    assert gibibytes(several, "optimizer") == 12 * PARAMETERS / 8 / 2**30
    one = check("NVIDIA H100 80GB HBM3")
    assert re.search(r"On 1 x H100, in bf16: ZeRO stage \d, offload optimizer", one)
    # Weights and gradients in fp32, and weights and the largest tensor in bf16, are pinned. The moments are not.
    assert gibibytes(one, "offloaded") == 32 + 32 + 16 + 1 + 8 * PARAMETERS / 2**30
    assert "unlikely to fit" not in several + one


def test_qlora_fits_where_a_full_run_does_not(check):
    assert "unlikely to fit" in check("4090", "resources.offload=none")
    qlora = check("4090", "adapter.base_bits=4")
    assert ("offload none" in qlora, "unlikely to fit" in qlora) == (True, False)
    assert gibibytes(qlora, "weights") == (4.5 / 8 * IN_BLOCKS + 2 * (PARAMETERS - IN_BLOCKS)) / 2**30


def test_where_no_plan_fits_each_thing_that_it_names_does(check):
    refusal = " ".join(check("H100", host=48, status=1).split())
    assert "No plan fits 1 x H100 with 48 GiB of host memory" in refusal
    assert "would fit: LoRA (adapter: {}); QLoRA (adapter.base_bits: 4); 4 GPUs" in refusal
    host = int(re.search(r"; (\d+) GiB of host memory", refusal)[1])
    for output in (
        check("H100", "adapter={}", host=48),
        check("H100", "resources.gpus_per_node=4", host=48),
        check("H100", host=host),
    ):
        assert "unlikely to fit" not in output
    assert "unlikely to fit" in check("H100", host=host - 2)


def test_without_a_gpu_the_plan_is_for_a_cpu(check):
    assert "On 1 x CPU, in fp32: ZeRO stage 1" in check(None, "adapter={}", host=64)
    assert "No plan fits 1 x CPU" in check(None, host=16, status=1)
    for nonsense in ("0", "nan", "inf"):
        assert "--host-memory" in check(None, host=nonsense, status=2)


def test_a_gpu_that_is_unknown_or_lacks_the_precision_is_refused(check):
    assert re.search('"H1000". Choose from: .*H100', check("H1000", status=1))
    assert "The A100 has no fp8" in check("A100", "training.precision=fp8", status=1)
