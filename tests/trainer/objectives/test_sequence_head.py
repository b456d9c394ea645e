from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.modeling.structure import LogitTransform
from tuneyard.trainer.objectives.sequence_head import SequenceHead, compare_logits
from tuneyard.trainer.objectives.sequence_loss import SequenceLoss, sum_by_example

TARGETS = [2, 3, 1, 1, 9, 4, 2, 2]  # Four pairs.


class Paired(SequenceLoss):
    def __call__(self, log_probabilities, batch):
        chosen, rejected = sum_by_example(log_probabilities, batch).view(-1, 2).T
        return F.softplus(0.1 * (rejected - chosen)).sum(), {"margin": (chosen - rejected).sum()}


@pytest.fixture
def batch():
    ids = [np.random.RandomState(count).randint(11, size=count + 1) for count in TARGETS]
    collated = collate([Example(each, np.r_[-100, each[1:]]) for each in ids], [0] * len(ids), packed=True)
    return replace(collated, bundle_ends=np.cumsum(TARGETS)[1::2].tolist())


def inputs(trains_layer):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, generator=generator) for shape in [(sum(TARGETS), 6), (11, 6), (11,)])
    return hidden.requires_grad_(), weight.requires_grad_(trains_layer), bias.requires_grad_(trains_layer)


@pytest.mark.parametrize("chunk", [1, 7, 100])
@pytest.mark.parametrize("trains_layer", [False, True])
@pytest.mark.parametrize(("transform", "temperature"), [(LogitTransform(), 1), (LogitTransform(0.5, 2.0), 0.7)])
def test_the_head_equals_full_logits(batch, chunk, trains_layer, transform, temperature):
    given, loss = inputs(trains_layer), Paired(temperature)
    head, trained = SequenceHead(transform, chunk, compiled=False), [each for each in given if each.requires_grad]
    found, plain = head(*given, loss, batch, True), compare_logits(loss, transform(F.linear(*given)), batch)
    torch.testing.assert_close(found, plain, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each[0], trained) for each in (found, plain)))
    with torch.no_grad():
        torch.testing.assert_close(head(*given, loss, batch, True), plain, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("trains_layer", "chunk", "expected"),
    [(False, 7, [6, 6, 6, 6]), (True, 13, [7, 13, 4]), (True, 7, [7, 6, 7, 6, 4])],
)
def test_logits_are_made_twice_only_for_a_bundle_larger_than_a_chunk(batch, monkeypatch, trains_layer, chunk, expected):
    rows, linear = [], F.linear
    monkeypatch.setattr(F, "linear", lambda hidden, *others: rows.append(len(hidden)) or linear(hidden, *others))
    SequenceHead(LogitTransform(), chunk, compiled=False)(*inputs(trains_layer), Paired(), batch, False)[0].backward()
    assert rows == expected
