import pytest
import torch
import torch.nn.functional as F

from tests.support.plain_compression import plain_divergence
from tests.support.published import assert_matches, exact, reference
from tuneyard.core.spec import DistillLoss
from tuneyard.trainer.modeling.structure import LogitTransform
from tuneyard.trainer.objectives import build_objective
from tuneyard.trainer.objectives.distill import tlsd_weights, total_confidence
from tuneyard.trainer.objectives.head import ChunkedHead

KINDS = ["cakld", "forward", "reverse", "jsd", "tlsd"]


def head_for(kind, gamma=0.3, chunk=4):
    options = DistillLoss(divergence=kind, gamma=gamma if kind == "cakld" else "auto")
    return ChunkedHead(build_objective(options).loss, LogitTransform(), chunk, compiled=False)


@pytest.mark.parametrize("case", reference("divergences")["cases"], ids=lambda case: case["loss_type"])
def test_the_head_gives_the_authors_value_and_gradient_at_the_positions_that_they_count(case):
    file = reference("divergences")
    student, teacher = exact(file["student_logits"]).requires_grad_(), exact(file["teacher_logits"])
    labels = torch.tensor(file["labels"])
    if case["loss_type"] == "tlsd":
        counted = torch.ones_like(labels, dtype=torch.bool)
        counted[:, -1] = False
        hardness = F.cross_entropy(teacher[counted], labels[:, 1:].flatten(), reduction="none")
        weights = tlsd_weights(hardness, lambda each: each.view(len(labels), -1).sum(1)[counted.nonzero()[:, 0]])
    else:
        counted = labels != -100
        weights = torch.full([int(counted.sum())], 1 / len(labels))
    identity, targets = torch.eye(student.shape[-1], dtype=student.dtype), labels[counted].clamp_min(0)
    head = head_for(case["loss_type"], case["gamma"])
    loss, _ = head(student[counted], identity, None, targets, weights, False, teacher[counted].__getitem__)
    loss.backward()
    assert_matches(loss, case["loss"])
    assert_matches(student.grad, case["grad_student_logits"])


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_equal_whole_logits_and_padding_rows_get_no_gradient(kind):
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(11, 6), (12, 6), (12,)]
    )
    teacher, targets, asked = torch.randn(11, 9, dtype=torch.float64), torch.randint(9, (11,)), []
    weights = torch.ones(11)
    if kind == "tlsd":
        weights = tlsd_weights(F.cross_entropy(teacher, targets, reduction="none"), torch.sum)
    loss, _ = head_for(kind)(
        hidden, weight, bias, targets, weights, True, lambda span: asked.append(span) or teacher[span]
    )
    logits = F.linear(hidden, weight, bias)[:, :9]
    expected = plain_divergence(logits, teacher, targets, {"divergence": kind, "gamma": 0.3}).sum()
    torch.testing.assert_close(loss, expected)
    gradients = torch.autograd.grad(loss, (hidden, weight, bias))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (hidden, weight, bias)))
    assert not gradients[1][9:].any()
    assert [len(teacher[span]) for span in asked] == [3, 4, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_that_underflow_leave_the_gradient_finite(kind):
    student = torch.tensor([[300.0, 0, -300]], requires_grad=True)
    teacher = torch.tensor([[-300.0, 0, 300]], dtype=torch.bfloat16)
    loss, _ = head_for(kind)(student, torch.eye(3), None, torch.tensor([0]), torch.ones(1), True, teacher.__getitem__)
    loss.backward()
    assert 0 < loss < torch.inf
    assert student.grad.isfinite().all()


def test_confidence_is_the_authors_without_their_extra_batch():
    file = reference("gamma")
    means = [total_confidence(batch.flatten(0, 1)) / batch[..., 0].numel() for batch in exact(file["teacher_logits"])]
    assert_matches(torch.stack(means).mean(), file["gamma"])
