"""Each fast path of one device against its plain twin, in value and gradient."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from transformers import PreTrainedModel

from tuneyard.core.launch.doctor_checks import Finding, Verdict
from tuneyard.core.spec import CrossEntropyLoss, DistillLoss, Lora, Loss

from ..batching.micro_batch import MicroBatch
from ..building.four_bit import pack_base, round_base
from ..building.fp8 import use_fp8
from ..building.model import BuiltModel, Recipe
from ..building.placing import place
from ..forward import attention, kernels
from ..forward.install import loader_for
from ..forward.path import ForwardPath
from ..modeling.adapter import add_lora
from ..objectives import build_objective
from ..objectives.extra_model import ExtraModel
from ..objectives.module import Guidance, TrainingModule
from .harness import (
    TOLERANCES,
    Harness,
    Values,
    compare,
    labelled,
    plain_loss,
    random_examples,
    random_model,
    skipped,
    target_weight,
    values_of,
)

_CHUNK_TARGETS = 48
_FP8_TOLERANCE = 0.6  # Its rounding alone moves a gradient by 0.2.
_QLORA = Lora(rank=16, alpha=16, base_bits=4)
_CROSS_ENTROPY = CrossEntropyLoss()
DIVERGENCES = [
    DistillLoss(divergence=name, gamma=0.4 if name == "cakld" else "auto")
    for name in get_args(DistillLoss.model_fields["divergence"].annotation)
]


def _fast(harness: Harness, model: PreTrainedModel, path: ForwardPath, loss: Loss, *, compiled: bool = False) -> Values:
    """In two micro-batches of different sizes."""
    objective, guide = build_objective(loss), None
    if objective.extra_models:
        teacher = random_model(model.dtype, seed=1).model.eval()
        teacher.set_attn_implementation(model.config._attn_implementation)
        guide = partial(_teach, ExtraModel(place(teacher, harness.alone), True, _CHUNK_TARGETS))
    place(model, harness.alone)
    module = TrainingModule(model, path, objective.loss, _CHUNK_TARGETS, compiled=compiled, guide=guide).train()
    examples, loader, losses = random_examples(), loader_for(path, 1 << 20, harness.alone), []
    for group in (examples[:4], examples[4:]):
        losses.append(module(loader.collate(group, [target_weight(examples)] * len(group)).to(harness.device)).loss)
        losses[-1].backward()
    return values_of(model, torch.stack(losses).sum())


def _teach(teacher: ExtraModel, batch: MicroBatch) -> Guidance:
    return Guidance(teacher.logits(batch, batch.positions), batch.weights)


def _plain(loss: Loss, model: PreTrainedModel | None = None) -> Values:
    model = model or random_model(torch.float32).model
    objective = build_objective(loss)
    teacher = random_model(torch.float32, seed=1).model if objective.extra_models else None
    (value := plain_loss(model, objective.loss, teacher)).backward()
    return values_of(model, value)


def layout(harness: Harness, *, batching: str = "pack", share: bool = False, trim: bool = False) -> Finding:
    model = random_model(harness.dtype).model
    path = replace(
        harness.install_path(model, batching=batching, share=share), chunked_head=False, trims_last_block=trim
    )
    return compare(
        _fast(harness, model, path, _CROSS_ENTROPY), _plain(_CROSS_ENTROPY), TOLERANCES[harness.dtype], str(path)
    )


def head(harness: Harness, losses: Sequence[Loss], *, compiled: bool = False) -> Finding:
    actual: Values = {}
    expected: Values = {}
    for loss in losses:
        model, label = random_model(harness.dtype).model, f"with {getattr(loss, 'divergence', loss.type)}"
        actual |= labelled(label, _fast(harness, model, harness.install_path(model), loss, compiled=compiled))
        expected |= labelled(label, _plain(loss))
    return compare(actual, expected, TOLERANCES[harness.dtype])


def gradient_checkpointing(harness: Harness) -> Finding:
    model = random_model(harness.dtype).model
    path = replace(harness.install_path(model), trims_last_block=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    actual = _fast(harness, model, path, _CROSS_ENTROPY, compiled=harness.compiles)
    return compare(actual, _plain(_CROSS_ENTROPY), TOLERANCES[harness.dtype], "compiled" if harness.compiles else "")


def attention_kernel(harness: Harness, name: str) -> Finding:
    if absence := kernels.why_unavailable(name, harness.device, harness.dtype):
        return skipped(absence)
    return compare_kernel(harness, name, kernels.GPU_KERNELS[name]())


def compare_kernel(harness: Harness, name: str, kernel: attention.Kernel) -> Finding:
    model = random_model(harness.dtype).model
    model.set_attn_implementation(attention.register(name, kernel))
    actual = _fast(harness, model, ForwardPath(name, packed=True, chunked_head=False), _CROSS_ENTROPY)
    # Each job tries a kernel before it uses it, and passes over one that is wrong.
    finding = compare(actual, _plain(_CROSS_ENTROPY), TOLERANCES[harness.dtype])
    return finding.model_copy(update={"stops_training": False})


def compiler(harness: Harness) -> Finding:
    def normalise(rows: torch.Tensor) -> torch.Tensor:
        return rows.sin() * rows.square().mean(-1, keepdim=True).rsqrt()

    def values(rows: torch.Tensor, compiled: bool) -> Values:
        result = (torch.compile(normalise) if compiled else normalise)(rows.requires_grad_())
        return {"a compiled value": result.detach(), "its gradient": torch.autograd.grad(result.sum(), rows)[0]}

    rows, graphs = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)), _graphs()
    actual = values(rows.clone().to(harness.device), compiled=True)
    if _graphs() == graphs:
        fix = "Unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS."
        return Finding(verdict=Verdict.WARNING, detail="nothing was compiled, so jobs run uncompiled", fix=fix)
    return compare(actual, values(rows, compiled=False), TOLERANCES[torch.float32])


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def fp8(harness: Harness) -> Finding:
    on_gpu = harness.device.type == "cuda"
    if on_gpu and torch.cuda.get_device_capability(harness.device) < (8, 9):
        return skipped("this GPU has no fp8, which came with the L4, L40S and H100")
    built = random_model(torch.bfloat16)
    path = harness.install_path(built.model)
    use_fp8(built, harness.device, packed=path.packed)
    actual = _fast(harness, built.model, path, _CROSS_ENTROPY, compiled=harness.compiles)
    return compare(actual, _plain(_CROSS_ENTROPY), _FP8_TOLERANCE, "" if on_gpu else "emulated")


def _adapted(dtype: torch.dtype) -> BuiltModel:
    built = random_model(dtype)
    built = replace(built, peft=add_lora(built.model, _QLORA, []))
    random = torch.Generator().manual_seed(0)
    for parameter in built.trainable().values():  # Half of them start at zero, and would give the rest no gradient.
        parameter.data = (0.03 * torch.randn(parameter.shape, generator=random)).bfloat16().to(dtype)
    return built


def four_bit_base(harness: Harness) -> Finding:
    """The twin has its base rounded on the CPU, as the export has."""
    built, twin = _adapted(harness.dtype), _adapted(torch.float32)
    round_base(twin, Recipe.model_construct(adapter=_QLORA))  # type: ignore[call-arg]
    path = harness.install_path(built.model)
    pack_base(built, harness.device)
    actual = _fast(harness, built.model, path, _CROSS_ENTROPY, compiled=harness.compiles)
    return compare(actual, _plain(_CROSS_ENTROPY, twin.model), TOLERANCES[harness.dtype])
