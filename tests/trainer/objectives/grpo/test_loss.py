"""The advantages and the loss, against TRL's values."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tuneyard.core.spec import GrpoLoss
from tuneyard.core.spec.parsing import SpecError, parse_spec
from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.objectives.grpo.advantages import advantages, has_signal, token_weights
from tuneyard.trainer.objectives.grpo.loss import PolicyLoss

TRL = json.loads((Path(__file__).parents[1] / "reference/grpo.json").read_text())
REWARDS = [{"type": "exact_match"}]


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


@pytest.mark.parametrize("case", TRL["cases"], ids=lambda case: case["name"])
def test_it_gives_trl_s_values(case):
    given, config = TRL["inputs"][case["input"]], case["config"]
    options = GrpoLoss(
        rewards=REWARDS,
        max_new_tokens=given["max_completion_length"],
        normalization={"dapo": "token", "grpo": "sequence", "dr_grpo": "constant"}[config["loss_type"]],
        scale_rewards=config["scale_rewards"],
        clip=[config["epsilon"], config["epsilon_high"]],
        ratio=config["importance_sampling_level"],
        beta=config["beta"],
        mask_cut_off=config["mask_truncated_completions"],
    )
    found = advantages(np.array(given["rewards"], dtype=float).reshape(-1, given["group_size"]), options).flatten()
    assert found == pytest.approx(case["advantages"], rel=1e-4, abs=1e-6)

    lengths = np.array([len(row) for row in given["policy"]])
    examples = [Example(ids, ids) for ids in (np.zeros(length + 1, dtype=np.int64) for length in lengths)]
    batch = collate(examples, token_weights(lengths, np.array(given["truncated"]), options), packed=True)
    policy, sampled = (
        flat(given["policy"]).requires_grad_(),
        None if case["input"] == "on_policy" else flat(given["old"]),
    )
    reference = flat(given["ref"]) if options.beta else None
    loss, _ = PolicyLoss(options, torch.from_numpy(found), 1, sampled, reference)(policy, batch)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-4, abs=1e-6)
    torch.testing.assert_close(torch.autograd.grad(loss, policy)[0], flat(case["grad_policy"]), **TRL["tolerance"])


@pytest.mark.parametrize("normalization", ["token", "sequence", "constant"])
def test_figures_are_means_however_the_loss_is_normalised(normalization):
    options = GrpoLoss(rewards=REWARDS, normalization=normalization, updates=2, beta=0.1)
    lengths = np.array([2, 5])
    weights = token_weights(lengths, np.array([False, False]), options)
    examples = [Example(ids, ids) for ids in (np.zeros(length + 1, dtype=np.int64) for length in lengths)]
    policy = torch.zeros(7, dtype=torch.float64)
    loss = PolicyLoss(options, torch.ones(2), float(weights @ lengths), policy - 1, policy + 1)
    _, figures = loss(policy, collate(examples, weights, packed=True))
    assert (figures["clipped_share"].item(), figures["kl"].item()) == pytest.approx((1, np.e * (np.e - 2)))


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_and_failed_grades_have_an_advantage_of_exactly_0(scale):
    rewards = np.array([[0.1, 0.1, 0.1], [np.nan] * 3, [1, np.nan, np.nan], [0.7, np.nan, 0.2]])
    found = advantages(rewards, GrpoLoss(rewards=REWARDS, scale_rewards=scale))
    assert has_signal(rewards).tolist() == [False, False, False, True]
    assert not found[:3].any()
    assert (found[3, 1], found[3, 0]) == (0, pytest.approx(-found[3, 2]))
    assert found[3, 0] > 0


def spec_with(loss=None, data=None, **more):
    loss = {"type": "grpo", "rewards": REWARDS} | (loss or {})
    return parse_spec({"model": "a", "data": {"train": "a"} | (data or {}), "loss": loss} | more)


def test_a_variant_sets_only_defaults_and_survives_storage():
    loss = spec_with({"variant": "dapo", "max_new_tokens": 100, "resample": 1}).loss
    assert (loss.mask_cut_off, loss.overlong_tokens, loss.resample) == (True, 20, 1)
    assert GrpoLoss.model_validate_json(loss.model_dump_json()) == loss


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"loss": {"rewards": []}}, "loss.rewards"),
        ({"loss": {"rewards": [{"type": "math", "weight": 0}]}}, "loss.rewards"),
        ({"loss": {"rewards": [{"type": "math", "name": "reward"}, *REWARDS]}}, "loss.rewards.0.name"),
        ({"loss": {"variant": "dapo", "max_new_tokens": "many"}}, "loss.max_new_tokens"),
        ({"compression": {"type": "quantize"}}, "compression"),
        ({"adapter": {"dropout": 0.1}}, "adapter.dropout"),
        ({"data": {"eval": "b"}, "evaluation": {"metric": "eval_loss"}}, "evaluation.metric"),
        (
            {"data": {"eval": "b"}, "evaluation": {"graders": [REWARDS[0] | {"ignore_case": True}]}},
            "evaluation.graders.0.name",
        ),
    ],
)
def test_what_cannot_work_is_refused(changes, field):
    with pytest.raises(SpecError) as raised:
        spec_with(**changes)
    assert [each.field for each in raised.value.problems] == [field]
