"""Losses, gradients and figures against those of TRL's own code."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tuneyard.core.spec import DpoLoss, KtoLoss, OrpoLoss, SimpoLoss
from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.objectives.preferences.kto import LabelLoss
from tuneyard.trainer.objectives.preferences.pairs import PairLoss

DPO, KTO = (json.loads((Path(__file__).parents[1] / f"reference/{name}.json").read_text()) for name in ("dpo", "kto"))
CLOSE = {"rel": DPO["tolerance"]["rtol"], "abs": DPO["tolerance"]["atol"]}
FIGURES = {
    "rewards/chosen": "chosen_reward",
    "rewards/rejected": "rejected_reward",
    "rewards/margins": "margin",
    "rewards/accuracies": "preference_accuracy",
    "kl": "kl",
}


def summed(answers):
    return torch.tensor([sum(each) for each in answers], dtype=torch.float64)


def paired(chosen, rejected):
    return [side for pair in zip(chosen, rejected, strict=True) for side in pair]


def in_micro_batches(loss, answers, parts):
    """The sum of the parts' losses and figures, and the gradient at each target of the step."""
    leaves = [torch.tensor(each, requires_grad=True) for each in answers]
    total, figures = 0, {}
    for part in parts:
        examples = [Example(*[np.zeros(len(answers[at]) + 1, dtype=np.int64)] * 2) for at in part]
        batch = replace(collate(examples, [0] * len(part), packed=True), step_examples=torch.tensor(part))
        value, shares = loss(torch.cat([leaves[at] for at in part]), batch)
        total += value
        figures = {name: figures.get(name, 0) + share.item() for name, share in shares.items()}
    return total.item(), figures, torch.cat(torch.autograd.grad(total, leaves)).tolist()


def assert_as_published(found, case, gradients, **others):
    loss, figures, gradient = found
    assert loss == pytest.approx(case["loss"], **CLOSE)
    assert gradient == pytest.approx([value for each in gradients for value in each], **CLOSE)
    expected = {ours: case["metrics"][theirs] for theirs, ours in FIGURES.items() if theirs in case["metrics"]}
    assert figures == pytest.approx(expected | others, **CLOSE)


def pair_options(case):
    config = case["config"]
    common = {"beta": config["beta"], "label_smoothing": config.get("label_smoothing", 0)}
    if case["name"].startswith("orpo"):
        return OrpoLoss(beta=config["beta"])
    if config["loss_type"] == "simpo":
        return SimpoLoss(**common, gamma=config["simpo_gamma"], sft_weight=config["cpo_alpha"])
    variant = config["loss_type"][0].replace("aot", "sigmoid")  # On single pairs, that is TRL's smoothed DPO.
    return DpoLoss(**common, variant=variant, sft_weight=config.get("loss_weights", [1, 0])[1])


@pytest.mark.parametrize("case", DPO["cases"], ids=lambda case: case["name"])
def test_pairs(case):
    given = DPO["inputs"][case["input"]]
    answers = paired(given["chosen"], given["rejected"])
    counts, reference = torch.tensor(list(map(len, answers))), paired(given["ref_chosen"], given["ref_rejected"])
    # The reference is summed as the model is, from fp32, so that equal values tie.
    reference = torch.stack([torch.tensor(each).double().sum() for each in reference])
    found = in_micro_batches(
        PairLoss(pair_options(case), counts, reference), answers, [[4, 5], [10, 11, 0, 1, 2, 3], [6, 7, 8, 9]]
    )
    ties = {"preference_accuracy": 0.5} if case["input"] == "at_reference" else {}  # TRL counts a tie as a miss.
    assert_as_published(found, case, paired(case["grad_chosen"], case["grad_rejected"]), **ties)


@pytest.mark.parametrize("case", KTO["cases"], ids=lambda case: case["name"])
def test_labels(case):
    given = KTO["inputs"][case["input"]]
    options = KtoLoss(**{key: value for key, value in case["config"].items() if key != "loss_type"})
    mismatched = summed(given["policy_mismatched"]) - summed(given["ref_mismatched"])
    loss = LabelLoss(options, np.array(given["label"]), summed(given["ref"]), mismatched)
    found = in_micro_batches(loss, given["policy"], [[3], [5, 0, 2], [1, 4]])
    del found[1]["preference_accuracy"]  # TRL has none.
    assert_as_published(found, case, case["grad_policy"])


def test_orpo_stays_finite_when_the_model_is_certain():
    answers = [[0.0, 0.0], [-1.0], [-1.0], [0.0]]
    loss = PairLoss(OrpoLoss(), torch.tensor([2, 1, 1, 1]), torch.zeros(4))
    value, _, gradient = in_micro_batches(loss, answers, [[0, 1, 2, 3]])
    assert np.isfinite([value, *gradient]).all()
