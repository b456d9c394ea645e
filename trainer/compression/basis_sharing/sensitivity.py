"""How much the loss depends on each direction of a group's weights, from one backward pass over the examples.

With G the Gram matrix of a layer's inputs and H that of the loss's gradients at its outputs, a change E to its weight
adds about trace(E'GEH) to the loss. One of the two is as wide as an MLP, so it is measured after passing through the
weight, and no matrix is wider than the model.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tuneyard.models._layers import Group, weight_matrix

from ...modeling.structure import blocks
from ..calibration import Calibrator, Piece
from ..calibration.grams import damp, damping, gram_of
from .factorisation import weighted_directions, with_plain_coefficients
from .groups import layers_of, shape_of, side_by_side

SAVE_EVERY_SECONDS = 600
_DAMPING = 1
_SUMS = "sums-"


class Sensitivity:
    """One group's sums. Its near side is that of its inputs, unless it is one layer with fewer outputs."""

    def __init__(self, model: PreTrainedModel, group: Group) -> None:
        self._layers, (inputs, outputs) = layers_of(model, group), shape_of(model, group)
        self._is_narrowing = len(self._layers) == 1 and outputs < inputs
        self._dtype = model.dtype
        near, far = (outputs, inputs) if self._is_narrowing else (inputs, outputs // len(self._layers))
        zeros = partial(torch.zeros, device=model.device, dtype=torch.promote_types(model.dtype, torch.float32))
        # The far side's Gram matrix, passed through the weights, and its own diagonal for each layer.
        self.sums = {"near": zeros(near, near), "passed": zeros(near, near), "far": zeros(len(self._layers), far)}

    @staticmethod
    def bytes_of(model: PreTrainedModel, group: Group) -> int:
        shape = shape_of(model, group)
        return 8 * (min(shape) if len(group.names) == 1 else shape[0]) ** 2

    def watch(self, hooks: ExitStack, gram: Callable[[Tensor], Tensor], is_recomputing: Callable[[], bool]) -> None:
        def add(name: str, values: Tensor) -> None:
            self.sums[name] += gram(values)

        def add_squares(index: int, values: Tensor) -> None:
            far = self.sums["far"][index]
            far += values.flatten(0, -2).to(far.dtype).square().sum(0)

        def before(index: int, _: torch.nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            # A view of its own gets the gradient that comes through this layer alone.
            own = given[0].view_as(given[0]) if given[0].requires_grad else given[0].detach().requires_grad_()
            if not is_recomputing():
                with torch.no_grad():
                    add_squares(index, given[0]) if self._is_narrowing else add("near", given[0])
                if not self._is_narrowing:
                    own.register_hook(partial(add, "passed"))
            return own

        def after(index: int, layer: torch.nn.Module, _: object, output: Tensor) -> None:
            if is_recomputing():
                return
            if self._is_narrowing:
                add("passed", output.detach() if layer.bias is None else output.detach() - layer.bias)  # type: ignore[operator]
            output.register_hook(partial(add, "near") if self._is_narrowing else partial(add_squares, index))

        for index, layer in enumerate(self._layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, index)))
            hooks.enter_context(layer.register_forward_hook(partial(after, index)))

    def factorise(self, tokens: int) -> Piece:
        """Each direction's `losses`, and factors of the highest rank that saves anything. Their start is a lower's."""
        weights, passed = side_by_side(self._layers), self.sums["passed"].double()
        for layer, diagonal in zip(self._layers, self.sums["far"], strict=True):
            weight = weight_matrix(layer).double()
            through = weight @ weight.T if self._is_narrowing else weight.T @ weight
            passed += damping(diagonal, tokens, _DAMPING) * through
        near = damp(self.sums["near"].double() / len(self._layers), tokens, _DAMPING)
        losses, outward, inward = weighted_directions(near, passed, weights.numel() // sum(weights.shape))
        factors = (weights @ inward.T, outward.T) if self._is_narrowing else (outward, inward @ weights)
        basis, coefficients = (each.to(self._dtype) for each in with_plain_coefficients(*factors))
        return {"losses": losses, "basis": basis, "coefficients": coefficients}


def measure(calibrator: Calibrator, groups: list[Group], *, recomputes: bool) -> dict[str, Sensitivity]:
    """By each group's first layer, over all ranks' examples. A long pass is saved as it goes. Collective."""
    model, ranks, examples = calibrator.model.requires_grad_(False), calibrator.ranks, calibrator.all_examples
    found = {group.names[0]: Sensitivity(model, group) for group in groups}
    sums = {f"{name}/{key}": each for name, sensitivity in found.items() for key, each in sensitivity.sums.items()}
    start, saved_at = ranks.from_main(partial(_restore, calibrator, sums)), time.monotonic()
    for first in range(start, len(examples), ranks.count):
        calibrator.progress(first / len(examples))
        for ids in calibrator.my_share(examples[first : first + ranks.count]):
            _add_example(model, list(found.values()), ids.to(ranks.device), recomputes=recomputes)
        if ranks.any(time.monotonic() - saved_at > SAVE_EVERY_SECONDS):
            _save(calibrator, sums, first + ranks.count)
            saved_at = time.monotonic()
    for each in sums.values():
        ranks.sum(each)
    return found


def _add_example(model: PreTrainedModel, watchers: list[Sensitivity], ids: Tensor, *, recomputes: bool) -> None:
    latest: list[Tensor] = []
    is_backward = False

    def gram(values: Tensor) -> Tensor:
        # Queries, keys and values are given the very same tensor, as are the gate and the up projection.
        if not latest or latest[0] is not values:
            latest[:] = values, gram_of(values.detach().flatten(0, -2))
        return latest[1]

    with ExitStack() as restore, torch.enable_grad():
        for watcher in watchers:
            watcher.watch(restore, gram, lambda: is_backward)
        for block in blocks(model) if recomputes else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            restore.callback(delattr, block, "forward")
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        loss = F.cross_entropy(
            logits.to(torch.promote_types(logits.dtype, torch.float32)), ids[1:].long(), reduction="sum"
        )
        del logits
        is_backward = True
        loss.backward()


def _save(calibrator: Calibrator, sums: Piece, examples: int) -> None:
    """The main rank takes over what the others have summed."""
    ranks, store = calibrator.ranks, calibrator.result_store
    for each in sums.values():
        ranks.sum(each).mul_(ranks.is_main)
    if ranks.is_main:
        store.put(name := f"{_SUMS}{examples}-{next(iter(sums)).partition('/')[0]}", sums)
        for earlier in store.names() - {name}:
            if earlier.startswith(_SUMS):
                store.remove(earlier)


def _restore(calibrator: Calibrator, sums: Piece) -> int:
    """How many examples the saved sums are of, if they are these groups'."""
    store = calibrator.result_store
    saved = {int(name.split("-")[1]): name for name in store.names() if name.startswith(_SUMS)}
    for examples in sorted(saved, reverse=True):
        if (stored := store.get(saved[examples])).keys() >= sums.keys():
            for name, each in sums.items():
                each.copy_(stored[name])
            return examples
    return 0
