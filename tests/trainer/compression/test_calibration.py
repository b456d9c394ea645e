"""What holds for every recipe's calibration."""

import os

import pytest
import torch

from tests.support.allocations import Allocations
from tests.support.grids import full
from tests.support.models import make_model
from tests.support.training import tiny_spec, train
from tests.trainer.compression.calibrating import calibrate, method_of
from tests.trainer.compression.twins import INT3, LORA, PUBLISHED, SHARED, assert_same_logits
from tuneyard.trainer.compression.calibration.memory import widths_of

pytestmark = pytest.mark.slow

RECIPES = {"gptq": INT3, "clip": INT3 | PUBLISHED, "weighted": SHARED, "refit": SHARED | PUBLISHED | {"refit": True}}


@pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)
def test_progress_only_rises(options, tmp_path):
    calibrate(make_model("llama", num_hidden_layers=3), options, tmp_path, progress=(shown := []).append)
    assert shown == pytest.approx(sorted(shown))
    assert (shown[0], 0.8 < shown[-1] <= 1, len(set(shown)) > 10) == (0, True, True)


@pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)
def test_the_estimate_covers_what_is_allocated_and_is_not_far_above(options, tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 4096, "num_hidden_layers": 4}
    model = make_model("llama", **shape).bfloat16()
    model.set_attn_implementation("sdpa")
    need = method_of(options).calibration_need(widths_of(model), [64])
    with Allocations() as allocations:
        for parameter in model.parameters():  # Or a view of one would count as new memory.
            parameter.detach()
        weights = allocations.now
        calibrate(model, options, tmp_path, examples=[torch.arange(64)], free_bytes=0)
    assert sum(need) / 2 < allocations.peak - weights <= sum(need)


def _only_the_first_rank_has_the_folder():
    from tuneyard.trainer.compression.basis_sharing import sensitivity
    from tuneyard.trainer.runtime.result_store import ResultStore

    sensitivity.SAVE_EVERY_SECONDS = -1
    if os.environ["RANK"] != "0":
        ResultStore.get = ResultStore.put = ResultStore.names = ResultStore.get_note = None


@pytest.mark.parametrize("recipe", ["gptq", full("clip"), "weighted", full("refit")])
def test_three_ranks_without_a_shared_folder_calibrate_as_one_does(models, data, tmp_path, recipe):
    calibration = {"calibration": {"examples": 8 if recipe != "gptq" else 2}}  # With 2, one rank has none.
    spec = tiny_spec(
        models("llama"), data, compression=RECIPES[recipe] | calibration, adapter=LORA, training={"max_steps": 0}
    )
    divided = train(
        spec | {"resources": {"gpus_per_node": 3}}, tmp_path / "3", before=_only_the_first_rank_has_the_folder
    )
    assert_same_logits(divided.model(), train(spec, tmp_path / "1").model())
