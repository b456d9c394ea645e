"""The head for a `SequenceLoss`, whose gradient at a target is known only once the target's whole bundle is scored."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.micro_batch import MicroBatch
from ..modeling.structure import LogitTransform
from .head import CROSS_ENTROPY, blocks_of, compiled_for_logits, score_logits, spans, with_gradients, with_static_width
from .sequence_loss import Figures, SequenceLoss
from .softmax import Softmax, add_at
from .token_loss import TokenLoss, cross_entropy

# The loss, each target's statistics at the loss's temperature, and the loss's own figures.
Compared = tuple[Tensor, Tensor, Figures]


def compare_logits(loss: SequenceLoss, logits: Tensor, batch: MicroBatch) -> Compared:
    """On all logits at once, this is the head's plain twin."""
    logits = logits / loss.temperature
    _, statistics = score_logits(TokenLoss(cross_entropy), logits.detach(), batch.targets, batch.weights, True)
    value, figures = loss(-cross_entropy(logits, batch.targets), batch)
    return value, statistics, {name: share.detach() for name, share in figures.items()}


class SequenceHead:
    """Takes each target's gradient while its logits are at hand, and scales it once the loss has said by how much.

    An output layer that trains needs the scales before its gradient is summed. So chunks end where bundles do, and
    only a bundle with more targets than a chunk has some of its logits made twice.
    """

    def __init__(self, transform: LogitTransform, chunk_targets: int, *, compiled: bool) -> None:
        self._transform = transform
        self._chunk_targets = chunk_targets
        # From a chunk's logits, which it may overwrite, to its statistics and, if asked, its cross-entropy's gradient.
        self._read: Callable[..., tuple[Tensor | None, Tensor]]
        self._read = compiled_for_logits(self._read_whole) if compiled else self._read_in_blocks

    def _read_whole(
        self, logits: Tensor, targets: Tensor, temperature: float, diagnostics: bool, differentiate: bool
    ) -> tuple[Tensor | None, Tensor]:
        precise, targets = self._transform(with_static_width(logits)), targets[:, None]
        model = Softmax.of(precise if temperature == 1 else precise / temperature)
        surprise = model.cross_entropy(targets)
        correct = torch.zeros_like(surprise)
        if diagnostics or differentiate:  # A first pass has no use for it.
            correct = (precise.max(-1, keepdim=True).indices == targets).to(surprise.dtype)
        entropy = model.entropy() if diagnostics else torch.zeros_like(surprise)
        statistics = torch.cat([correct, surprise, entropy], dim=1).T
        if not differentiate:
            return None, statistics
        scale = torch.full_like(surprise, 1 / temperature)
        gradient = add_at(model.exponentials.mul_(scale / model.total), targets, -scale)
        return self._transform.backward(gradient, precise).to(logits.dtype), statistics

    def _read_in_blocks(
        self, logits: Tensor, targets: Tensor, temperature: float, diagnostics: bool, differentiate: bool
    ) -> tuple[Tensor | None, Tensor]:
        blocks = []
        for rows in blocks_of(logits):
            gradient, figures = self._read_whole(logits[rows], targets[rows], temperature, diagnostics, differentiate)
            blocks.append(figures)
            if gradient is not None:
                logits[rows] = gradient
        return logits if differentiate else None, torch.cat(blocks, dim=1)

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss: SequenceLoss,
        batch: MicroBatch,
        diagnostics: bool,
    ) -> Compared:
        """As `compare_logits`, from the hidden states `[targets, width]` that predict the targets."""
        differentiate = torch.is_grad_enabled()

        def read(span: slice) -> tuple[Tensor | None, Tensor]:
            logits = F.linear(hidden[span], weight, bias)
            return self._read(logits, batch.targets[span], loss.temperature, diagnostics, differentiate)

        if not differentiate:
            statistics = torch.cat([read(span)[1] for span in spans(len(hidden), self._chunk_targets)], dim=1)
            value, figures = loss(-statistics[CROSS_ENTROPY], batch)
            return value, statistics, figures
        gradients = _Gradients(hidden, weight, bias)
        with torch.no_grad():
            ends = loss.term_ends(batch) if gradients.of_layer else [len(hidden)]
            value, statistics, figures = self._differentiate(read, partial(loss, batch=batch), ends, gradients)
        inputs, found = (hidden, weight, bias), (gradients.hidden, gradients.weight, gradients.bias)
        return with_gradients(value, inputs, found), statistics, figures

    def _differentiate(
        self,
        read: Callable[[slice], tuple[Tensor | None, Tensor]],
        loss: Callable[[Tensor], tuple[Tensor, Figures]],
        bundle_ends: Sequence[int],
        gradients: "_Gradients",
    ) -> Compared:
        chunks: list[Tensor] = []
        for part in _whole_bundles(bundle_ends, self._chunk_targets):
            within = spans(part.stop - part.start, self._chunk_targets)
            *earlier, last = (slice(part.start + each.start, part.start + each.stop) for each in within)
            for span in (*earlier, last):
                gradient = None  # Or it would still be there beside the next chunk's logits.
                gradient, statistics = read(span)
                chunks.append(statistics)
                gradients.through_layer(span, gradient)
            known = torch.cat([each[CROSS_ENTROPY] for each in chunks])
            with torch.enable_grad():
                surprises = F.pad(known, (0, bundle_ends[-1] - part.stop), value=1).requires_grad_()
                value, figures = loss(-surprises)
                [scales] = torch.autograd.grad(value, surprises)
            gradients.hidden[part].mul_(scales[part, None])
            if gradients.of_layer:
                gradients.add_to_layer(last, gradient, scales)
                gradient = None
                for span in earlier:
                    gradients.add_to_layer(span, read(span)[0], scales)
        shares = {name: share.detach() for name, share in figures.items()}
        return value.detach(), torch.cat(chunks, dim=1), shares


class _Gradients:
    """Of the head's inputs, from those of each chunk's logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._inputs = hidden, weight
        self.hidden = torch.empty_like(hidden)
        self.weight = torch.zeros_like(weight) if weight.requires_grad else None
        self.bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        self.of_layer = self.weight is not None or self.bias is not None

    def through_layer(self, span: slice, gradient: Tensor | None) -> None:
        assert gradient is not None
        torch.mm(gradient, self._inputs[1], out=self.hidden[span])

    def add_to_layer(self, span: slice, gradient: Tensor | None, scales: Tensor) -> None:
        assert gradient is not None
        if self.weight is not None:  # The hidden states are far narrower than the logits, so they take the scales.
            self.weight.addmm_(gradient.T, (self._inputs[0][span] * scales[span, None]).to(gradient.dtype))
        if self.bias is not None:
            self.bias.addmv_(gradient.T, scales[span].to(gradient.dtype))


def _whole_bundles(ends: Sequence[int], size: int) -> Iterator[slice]:
    """Runs of bundles with up to `size` targets, or else of one bundle."""
    start = 0
    for end, following in zip(ends, [*ends[1:], None], strict=True):
        if following is None or following - start > size:
            yield slice(start, end)
            start = end
