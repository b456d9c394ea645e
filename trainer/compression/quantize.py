"""Quantization as a compression method: calibrate, train through the quantizer, and pack."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Quantize
from tuneyard.models._layers import weight_matrix

from ..modeling.adapter import linear_layers
from ..modeling.structure import blocks
from ..modeling.towers import stored_name
from ..runtime.result_store import ResultStore
from .calibration import Calibrator, memory
from .calibration.blockwise import BlockwiseForward, GramTarget
from .calibration.sequential import fit_in_order
from .clipping import clip, search_bounds
from .gptq import Rounder
from .method import Method
from .quantized_layer import QuantizedLayer
from .quantizers import QUANTIZERS, WEIGHTS_AT_ONCE, IntegerQuantizer, quantize

# Their outputs meet in a product, so a layer's own error says little about the harm that clipping does.
_QUERY_OR_KEY = re.compile(r"(^|\.)(q_\w+|k_\w+|w[qk]|c_attn|\w*(qkv|query|key)\w*)$", re.IGNORECASE)
# A model is refused if more than this share of its blocks would stay as it is.
_MOST_LEFT_OUT = 0.5
# Fast kernels take the first three. Below 16, the scales would weigh more than a quarter of the 4-bit codes.
_GROUP_SIZES = (128, 64, 32, *range(127, 15, -1))


def build(options: Quantize) -> Method:
    return Quantization(options)


class Quantization(Method):
    """An instance serves one model."""

    def __init__(self, options: Quantize) -> None:
        self._options = options
        self._quantizer = QUANTIZERS[options.format]
        self._names: list[str] = []

    @property
    def _group_size(self) -> int:
        return int(self._options.group_size)

    def choose(self, skeleton: PreTrainedModel) -> dict[str, Any]:
        common = math.gcd(*(weight_matrix(layer).shape[1] for layer in linear_layers(skeleton).values()))
        return {"group_size": next((size for size in _GROUP_SIZES if common % size == 0), -1)}

    def describe(self, skeleton: PreTrainedModel) -> list[str]:
        options, layers = self._options, linear_layers(skeleton)
        if hasattr(skeleton.config, "basis_sharing"):
            message = "A Basis Sharing model cannot be quantized, as its bases would stay whole. Quantize the original."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        if any(hasattr(module, "A_log") for module in skeleton.modules()):
            raise RunError(
                ErrorCode.MODEL_UNSUPPORTED,
                f"This {skeleton.config.model_type} model cannot be quantized: its state-space layers would not load "
                "from a packed export. Choose a model with attention only.",
            )
        if options.clip and getattr(skeleton.config.get_text_config(), "num_kv_shared_layers", None):
            message = "This model's blocks share keys and values, so they cannot be calibrated one at a time."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{message} Set compression.clip to false.")
        weights = sum(layer.weight.numel() for layer in layers.values())
        in_blocks = sum(each.numel() for block in blocks(skeleton) for each in block.parameters() if each.requires_grad)
        if weights < (1 - _MOST_LEFT_OUT) * in_blocks:
            raise RunError(
                ErrorCode.MODEL_UNSUPPORTED,
                f"This {skeleton.config.model_type} model cannot be quantized: only {weights / in_blocks:.0%} of its "
                "blocks' weights are in linear layers, as with experts that are stored as one tensor. "
                "Choose a dense model.",
            )
        self._require_whole_groups({name: weight_matrix(layer).shape[1] for name, layer in layers.items()})
        grouping = "whole rows" if options.group_size == -1 else f"groups of {options.group_size}"
        lines = [f"Quantizing {len(layers)} layers, with {weights:,} weights, to {options.format} in {grouping}."]
        if reason := self._why_unpacked(layers):
            lines.append(f"The export will hold the rounded values at full size: {reason}.")
        return lines

    def _require_whole_groups(self, widths: dict[str, int]) -> None:
        size = self._group_size
        if misfit := next((name for name, width in widths.items() if width % size), None):
            common = math.gcd(*widths.values())
            fitting = sorted(
                (each for each in range(2, common + 1) if common % each == 0), key=lambda each: abs(each - size)
            )
            sizes = ", ".join(map(str, sorted(fitting[:6])))
            raise RunError(
                ErrorCode.INVALID_SPEC,
                f"compression.group_size is {size}, which does not divide the {widths[misfit]} inputs of {misfit}. "
                f"Use {f'one of {sizes}, which divide every layer, or ' if sizes else ''}-1 for whole rows.",
            )

    def _why_unpacked(self, layers: dict[str, torch.nn.Module]) -> str | None:
        if not isinstance(self._quantizer, IntegerQuantizer):
            return "no runtime reads packed NF3, and int3 is the packed 3-bit format"
        if not all(isinstance(layer, torch.nn.Linear) for layer in layers.values()):
            return "compressed-tensors cannot pack the transposed layers of GPT-2's family"
        return None

    def _is_clipped(self, name: str) -> bool:
        return not self._is_fitted(name) and not _QUERY_OR_KEY.search(name)

    def _is_fitted(self, name: str) -> bool:
        """GPTQ follows each token through both models, but a router may send it to another expert in each."""
        return self._options.recipe == "gptq" and "experts" not in name.split(".")

    def _clipped_by_block(self, model: PreTrainedModel) -> list[dict[str, torch.nn.Module]]:
        names = {layer: name for name, layer in linear_layers(model).items() if self._is_clipped(name)}
        return [{names[layer]: layer for layer in block.modules() if layer in names} for block in blocks(model)]

    def _fitted(self, model: PreTrainedModel) -> dict[str, torch.nn.Module]:
        return {name: layer for name, layer in linear_layers(model).items() if self._is_fitted(name)}

    def calibration_need(self, widths: memory.Widths, lengths: list[int]) -> memory.CalibrationNeed:
        if self._options.recipe == "gptq":
            return memory.sequential_need(widths, lengths)
        size = widths.mlp_width if self._group_size == -1 else self._group_size
        search = 32 * min(WEIGHTS_AT_ONCE["cuda"], widths.width * widths.mlp_width)
        device = 12 * size * widths.mlp_width + search + memory.block_bytes(widths, max(lengths))
        return memory.CalibrationNeed(device, memory.hidden_state_bytes(widths, sum(lengths)))

    def calibrate(self, calibrator: Calibrator) -> None:
        clipped, fitted = self._clipped_by_block(calibrator.model), self._fitted(calibrator.model)
        midway = 1 if not fitted else 0.5 if any(clipped) else 0
        self._search_clipping(calibrator.part(0, midway), clipped)
        if fitted:
            rounder = Rounder(self._quantizer, self._group_size, calibrator.model.dtype)
            fit_in_order(calibrator.part(midway, 1), fitted, rounder)
            # Such as those outside the blocks. With a piece for each layer, a lost one cannot go unnoticed.
            passed_over = calibrator.my_share(sorted(fitted.keys() - calibrator.finished()))
            calibrator.keep({name: {"weight": weight_matrix(fitted[name]).detach()} for name in passed_over})

    def _search_clipping(self, calibrator: Calibrator, by_block: list[dict[str, torch.nn.Module]]) -> None:
        forward, finished = BlockwiseForward(calibrator), calibrator.finished()
        for index, layers in enumerate(by_block):
            targets = {name: self._gram_target(layer) for name, layer in layers.items() if name not in finished}
            grams, made = forward.measure(index + 1, targets) if targets else {}, {}
            for name in calibrator.my_share(list(grams)):
                low, high = search_bounds(weight_matrix(layers[name]), grams[name], self._quantizer, forward.report)
                made[name] = {"low": low, "high": high}
            calibrator.keep(made)

    def _gram_target(self, layer: torch.nn.Module) -> GramTarget:
        inputs, size = weight_matrix(layer).shape[1], self._group_size
        return GramTarget([layer], inputs, inputs if size == -1 else size)

    @torch.no_grad()
    def transform(self, model: PreTrainedModel, result_store: ResultStore | None) -> None:
        self._names = list(linear_layers(model))
        if result_store is None or not self._options.clip:
            return
        stored = result_store.names()
        for layers in self._clipped_by_block(model):
            for name, layer in layers.items():
                clip(weight_matrix(layer), **result_store.get(stored_name(name, stored)))
        for name, layer in self._fitted(model).items():
            weight_matrix(layer).copy_(result_store.get(name)["weight"])

    def wrap(self, model: PreTrainedModel) -> None:
        dtype = model.dtype
        for name in self._names:
            layer = model.get_submodule(name)
            if isinstance(layer, LoraLayer):
                # peft keeps adapters in fp32, but the engine does not, and the export must round the sum that it did.
                layer.to(dtype)
            model.set_submodule(name, QuantizedLayer(layer, self._options.format, self._group_size))

    def unwrap(self, model: PreTrainedModel) -> None:
        for name in self._names:
            model.set_submodule(name, model.get_submodule(name).layer)

    def for_further_training(self, model: PreTrainedModel) -> Method:
        self.unwrap(model)
        return Method()

    @torch.no_grad()
    def save(self, model: PreTrainedModel, folder: Path) -> None:
        layers, size = {name: model.get_submodule(name) for name in self._names}, self._group_size
        tensors = model.state_dict()
        if isinstance(self._quantizer, IntegerQuantizer) and not self._why_unpacked(layers):
            # Imported late, as it takes a second that only this export needs to spend.
            from .packing import pack, quantization_config

            for name in layers:
                packed = pack(tensors.pop(f"{name}.weight"), self._quantizer, size)
                tensors |= {f"{name}.{part}": tensor for part, tensor in packed.items()}
            others = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
            unquantized = [name for name in others if name not in layers]
            model.config.quantization_config = quantization_config(self._quantizer.bits, size, unquantized)
        for weight in map(weight_matrix, layers.values()):
            weight.copy_(quantize(weight, self._quantizer, size, training=False))
        model.save_pretrained(folder, state_dict=tensors)

    def loading_advice(self) -> list[str]:
        return ["If its configuration has a `quantization_config`, loading it needs `compressed-tensors`."]
