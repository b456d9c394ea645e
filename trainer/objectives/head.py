"""The head for a `TokenLoss`: on targets only, so that the logits exist only a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modeling.structure import LogitTransform
from ..planning.memory import CPU_BLOCK, GPU_BLOCK
from .softmax import Softmax
from .token_loss import TokenLoss, cross_entropy

# The rows of the `[STATISTICS, targets]` statistics. The last two are 0 unless diagnostics were asked for.
# In an evaluation, a row for each of the loss's own scores follows.
STATISTICS = 3
CORRECT, CROSS_ENTROPY, ENTROPY = range(STATISTICS)

# Makes a teacher's logits for a span of the targets.
TeacherLogits = Callable[[slice], Tensor]
# The weighted loss, and the statistics.
Scored = tuple[Tensor, Tensor]


def score_logits(
    loss: TokenLoss, logits: Tensor, targets: Tensor, weights: Tensor, diagnostics: bool, *teacher_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted loss, and each target's statistics. On all logits at once, this is the head's plain twin."""
    values = loss.per_target(logits, targets, *teacher_logits)
    is_evaluation, logits = not logits.requires_grad, logits.detach()
    rows = [(logits.max(-1).indices == targets).to(values.dtype)]
    if diagnostics:
        log_probabilities = torch.log_softmax(logits, -1)
        rows += [cross_entropy(logits, targets), -(log_probabilities.exp() * log_probabilities).sum(-1)]
    else:
        rows += [torch.zeros_like(rows[0])] * 2
    if is_evaluation:
        rows += [score(logits, targets) for score in loss.scores.values()]
    return (values * weights.to(values.dtype)).sum(), torch.stack(rows)


class ChunkedHead:
    def __init__(self, loss: TokenLoss, transform: LogitTransform, chunk_targets: int, *, compiled: bool) -> None:
        self.transform = transform
        self.chunk_targets = chunk_targets
        self._loss = loss
        self.score = compiled_for_logits(self._score) if compiled else self._score
        # From a chunk's logits, which it may overwrite, to their gradient and their scores.
        self.differentiate: Callable[..., tuple[Tensor, Scored]]
        self.differentiate = compiled_for_logits(self._differentiate) if compiled else self._in_blocks

    def _score(self, logits: Tensor, *others: Any) -> Scored:
        return score_logits(self._loss, self.transform(with_static_width(logits)), *others)

    def _differentiate(
        self, logits: Tensor, targets: Tensor, weights: Tensor, diagnostics: bool, *teacher_logits: Tensor
    ) -> tuple[Tensor, Scored]:
        logits = with_static_width(logits)
        # A student with more logits than its teacher has one softmax for its loss, and another for its statistics.
        if self._loss.closed_form is None or any(each.shape != logits.shape for each in teacher_logits):
            by_autograd = torch.func.grad_and_value(self._score, has_aux=True)
            return by_autograd(logits, targets, weights, diagnostics, *teacher_logits)
        precise = self.transform(logits)
        model, targets, weights = Softmax.of(precise), targets[:, None], weights[:, None].to(precise.dtype)
        columns = [(precise.max(-1, keepdim=True).indices == targets).to(precise.dtype)]
        columns += [model.cross_entropy(targets), model.entropy()] if diagnostics else [torch.zeros_like(weights)] * 2
        values, gradient = self._loss.closed_form(model, targets, weights, *teacher_logits)
        gradient = self.transform.backward(gradient, precise).to(logits.dtype)
        return gradient, ((values * weights).sum(), torch.cat(columns, dim=1).T)

    def _in_blocks(
        self, logits: Tensor, targets: Tensor, weights: Tensor, diagnostics: bool, *teacher_logits: Tensor
    ) -> tuple[Tensor, Scored]:
        blocks = []
        for rows in blocks_of(logits):
            taught = (each[rows] for each in teacher_logits)
            logits[rows], scored = self._differentiate(logits[rows], targets[rows], weights[rows], diagnostics, *taught)
            blocks.append(scored)
        return logits, _join(blocks)

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        diagnostics: bool,
        teacher: TeacherLogits | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `score_logits`, from the hidden states `[targets, width]` that predict the targets."""

        def others(span: slice) -> tuple[Any, ...]:
            return (targets[span], weights[span], diagnostics, *([teacher(span)] if teacher else []))

        if torch.is_grad_enabled():
            (loss, statistics), gradients = self._with_gradients(hidden, weight, bias, others)
            return with_gradients(loss, (hidden, weight, bias), gradients), statistics
        chunks = spans(len(targets), self.chunk_targets)
        return _join([self.score(F.linear(hidden[span], weight, bias), *others(span)) for span in chunks])

    @torch.no_grad()
    def _with_gradients(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, others: Callable[[slice], tuple[Any, ...]]
    ) -> tuple[Scored, tuple[Tensor | None, ...]]:
        """Takes the gradients while each chunk's logits are at hand, so nothing is recomputed."""
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = bias_gradient = None
        chunks = []
        for span in spans(len(hidden), self.chunk_targets):
            gradient, scored = self.differentiate(F.linear(hidden[span], weight, bias), *others(span))
            chunks.append(scored)
            torch.mm(gradient, weight, out=hidden_gradient[span])
            if weight.requires_grad:
                if weight_gradient is None:
                    weight_gradient = gradient.T @ hidden[span]
                else:
                    weight_gradient.addmm_(gradient.T, hidden[span])
            if bias is not None and bias.requires_grad:
                bias_gradient = gradient.sum(0) if bias_gradient is None else bias_gradient + gradient.sum(0)
            del gradient  # Or it would still be there beside the next chunk's logits and theirs.
        return _join(chunks), (hidden_gradient, weight_gradient, bias_gradient)


def compiled_for_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    # Or Inductor would write a value that takes many steps out in fp32, rather than compute it twice.
    options: dict[str, Any] = {"realize_reads_threshold": 32, "realize_opcount_threshold": 200}
    return torch.compile(function, dynamic=True, options=options)


def blocks_of(logits: Tensor) -> list[slice]:
    """The rows that an uncompiled loss works on at once."""
    return spans(len(logits), max(1, (CPU_BLOCK if logits.is_cpu else GPU_BLOCK) // logits.shape[1]))


def with_static_width(logits: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # A sum over a known number of logits is the faster kernel.
        torch._dynamo.mark_static(logits, 1)
    return logits


def spans(count: int, size: int) -> list[slice]:
    """Of even sizes, up to `size`. A last one of a few targets would cost nearly as much as the others."""
    chunks = -(-count // size)
    return [slice(count * index // chunks, count * (index + 1) // chunks) for index in range(chunks)]


def _join(chunks: list[Scored]) -> Scored:
    losses, statistics = zip(*chunks, strict=True)
    return torch.stack(losses).sum(), torch.cat(statistics, dim=1)


def with_gradients(loss: Tensor, inputs: tuple[Tensor | None, ...], gradients: tuple[Tensor | None, ...]) -> Tensor:
    """The loss as a function of the inputs, whose gradients are already known."""
    return _KnownGradients.apply(loss, gradients, *inputs)  # type: ignore[no-any-return, no-untyped-call]


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: tuple[Tensor | None, ...], *_inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go of, as the weight's gradient is among the largest tensors of a step.
        gradients = ctx.gradients
        del ctx.gradients
        return (None, None, *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients))
