"""Basis Sharing as a compression method: calibrate, factorise, refit, and export each basis once."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import BasisSharing
from tuneyard.models._architectures import factorised_config
from tuneyard.models._layers import Layout, Projection, factorise_layers, weight_matrix

from ...runtime.result_store import ResultStore
from ..calibration import Calibrator, memory
from ..method import Method
from . import published, weighted
from .factorisation import rank_for
from .groups import install

log = logging.getLogger(__name__)


class _Family(NamedTuple):
    blocks: str
    shared: list[str]
    private: list[str]  # Each layer has a basis of its own.


_Q, _K, _V, _O = (f"self_attn.{letter}_proj" for letter in "qkvo")
_UP, _GATE, _DOWN = (f"mlp.{name}_proj" for name in ("up", "gate", "down"))
_LLAMA = _Family("model.layers", [_Q, _K, _V, _UP, _GATE], [_O, _DOWN])
_FAMILIES = {
    "gpt2": _Family("transformer.h", ["attn.c_attn", "attn.c_proj", "mlp.c_fc"], ["mlp.c_proj"]),
    "llama": _LLAMA,
    "mistral": _Family("model.layers", [_Q, _UP, _GATE], [_K, _V, _O, _DOWN]),
    "opt": _Family("model.decoder.layers", [_Q, _K, _V, "fc1"], ["self_attn.out_proj", "fc2"]),
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}


def build(options: BasisSharing) -> Method:
    return BasisSharingMethod(options)


class BasisSharingMethod(Method):
    """An instance serves one model."""

    def __init__(self, options: BasisSharing) -> None:
        self._options = options
        self._layout = Layout("", {})
        self._chosen: Layout | None = None  # By calibration.
        # What the dense export fills in again. Their weights are let go of.
        self._replaced: dict[str, torch.nn.Module] = {}

    @property
    def _is_weighted(self) -> bool:
        return self._options.recipe == "weighted"

    def _plan(self, model: PreTrainedModel) -> Layout:
        """The published ranks. Those that calibration chooses add up to no more."""
        options, family = self._options, _FAMILIES.get(model.config.model_type)
        if family is None or not type(model).__module__.startswith("transformers.models."):
            supported = ", ".join(_FAMILIES)
            message = f"Basis Sharing does not support {model.config.model_type} models. Choose one of: {supported}."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        if options.layers_per_basis > (count := len(model.get_submodule(family.blocks))):
            message = f"compression.layers_per_basis is more than the model's {count} layers. Lower it."
            raise RunError(ErrorCode.INVALID_SPEC, message)
        projections = {}
        for path in family.shared + family.private:
            layers = options.layers_per_basis if path in family.shared else 1
            outputs, inputs = weight_matrix(model.get_submodule(f"{family.blocks}.0.{path}")).shape
            projections[path] = Projection(layers, [rank := rank_for(inputs, outputs, layers, options.reduction)])
            if rank == 0:
                message = f"compression.reduction is {options.reduction}, which leaves nothing of {path}. Lower it."
                raise RunError(ErrorCode.INVALID_SPEC, message)
        return Layout(family.blocks, projections)

    def describe(self, skeleton: PreTrainedModel) -> list[str]:
        before = skeleton.num_parameters()
        self.transform(skeleton, None)
        if skeleton.num_parameters() >= before:
            raise RunError(
                ErrorCode.INVALID_SPEC,
                "The model would be no smaller, because its last group of layers is short and keeps a full group's "
                "rank. Raise compression.reduction, or use a layers_per_basis that divides the number of layers.",
            )
        change = f"Basis Sharing turns {before:,} parameters into"
        lines = [
            f"{change} at most {skeleton.num_parameters():,}. Calibration chooses the ranks."
            if self._is_weighted
            else f"{change} {skeleton.num_parameters():,}. Ranks: {_ranks_of(self._layout)}."
        ]
        if self._options.export == "dense":
            lines.append('The export will hold the products at full size, since compression.export is "dense".')
        return lines

    def calibration_need(self, widths: memory.Widths, lengths: list[int]) -> memory.CalibrationNeed:
        options, (blocks, width, mlp_width) = self._options, widths[:3]
        span, longest = options.layers_per_basis, max(lengths)
        # The planner counts the compressed model's weights, and this is what the original has more.
        removed = options.reduction * blocks * (4 * width + 3 * mlp_width) * width * widths.bytes_per_value
        solving = 32 * span * width * mlp_width  # A group's weights in float64, and their factors.
        if not self._is_weighted:
            grams = (8 * span + 32) * mlp_width**2 + memory.block_bytes(widths, longest)
            return memory.CalibrationNeed(removed + grams + solving, memory.hidden_state_bytes(widths, sum(lengths)))
        sums = 8 * (5 + 2 * span) * width**2  # Of one run of blocks. More room only saves passes.
        passing = sums + max(memory.backward_bytes(widths, longest, recomputes=True), solving + 48 * width**2)
        if not options.refits:
            return memory.CalibrationNeed(removed + passing)
        refitted_on = [min(each, weighted.REFIT_TOKENS) for each in weighted.for_refit(lengths)]
        refitting = memory.sequential_need(widths, refitted_on)
        return refitting._replace(device=removed + max(passing, refitting.device))

    def calibrate(self, calibrator: Calibrator) -> None:
        layout, refits = self._plan(calibrator.model), self._options.refits
        if self._is_weighted:
            log.info("Ranks: %s.", _ranks_of(weighted.calibrate(calibrator, layout, self._chosen, refits=refits)))
        else:
            published.calibrate(calibrator, layout, refits=refits)

    def decisions(self, result_store: ResultStore) -> dict[str, Any]:
        return weighted.stored_layout(result_store).to_config() if self._is_weighted else {}

    def follow(self, decisions: dict[str, Any]) -> None:
        self._chosen = Layout.from_config(decisions)

    @torch.no_grad()
    def transform(self, model: PreTrainedModel, result_store: ResultStore | None) -> None:
        even, refits = self._plan(model), self._options.refits
        self._layout = self._chosen or even
        if result_store is not None and refits:
            for name in self._layout.whole_layers(model):
                weight_matrix(model.get_submodule(name)).copy_(result_store.get(name)["weight"])
        stored_factors = weighted.stored_factors if self._is_weighted else published.stored_factors
        for group in list(self._layout.groups(model)):
            replaced = {name: model.get_submodule(name) for name in group.names}
            if result_store is None:
                factorise_layers(model, group)
            else:
                install(model, group, stored_factors(result_store, group, refits=refits))
            for layer in replaced.values():
                layer.weight = torch.nn.Parameter(torch.empty_like(layer.weight, device="meta"))
            self._replaced |= replaced

    def config(self, model: PreTrainedModel) -> PreTrainedConfig:
        return factorised_config(model.config, self._layout) if self._options.export == "shared" else model.config

    @torch.no_grad()
    def save(self, model: PreTrainedModel, folder: Path) -> None:
        if self._options.export == "shared":
            model.save_pretrained(folder)
            self.config(model).save_pretrained(folder)
            return
        for name, dense in self._replaced.items():
            factored = model.get_submodule(name)
            dense.weight = torch.nn.Parameter(torch.empty_like(dense.weight, device=model.device))  # type: ignore[arg-type]
            dense.bias = factored.coefficients.bias
            weight_matrix(dense).copy_(factored.weight)
            model.set_submodule(name, dense)
        model.save_pretrained(folder)

    def loading_advice(self) -> list[str]:
        advice = "To load it, install `tuneyard` and `import tuneyard.models` first."
        return [advice] if self._options.export == "shared" else []


def _ranks_of(layout: Layout) -> str:
    ranks = {path: " ".join(str(rank or "whole") for rank in each.ranks) for path, each in layout.projections.items()}
    return ", ".join(f"{path} {listed}" for path, listed in ranks.items())
