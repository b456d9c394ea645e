"""The GPU kernels for packed attention, and choosing one that has been seen to agree with the plain path."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.runs import FastPath

from ..modeling.config import Heads, head_shapes, setting
from ..runtime.failures import first_line
from ..runtime.fallbacks import fast_paths
from ..runtime.gpus import has_bf16
from . import triton_attention
from .attention import Kernel, Options, Packing, plain_kernel
from .cpu_attention import cpu_kernel

log = logging.getLogger(__name__)

_TOLERANCE = 0.03  # Relative error in norm; bf16 rounding alone gives under 0.01.
_LARGEST_HEAD = 256  # That any kernel takes.
_HOPPER = 9
_ONLY_BY_NAME = ("triton",)  # Until the GPU kit has shown it to be the faster.


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Not a number when either side is not finite, so compare it with `<=`."""
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-12))


def _flash_attn_kernel() -> Kernel:
    from flash_attn import flash_attn_varlen_func

    def kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
        return flash_attn_varlen_func(  # type: ignore[no-any-return]
            *(query, key, value, packing.boundaries, packing.boundaries, packing.longest, packing.longest),
            dropout_p=options.dropout,
            softmax_scale=options.scale,
            causal=True,
            window_size=(-1, -1) if options.window is None else (options.window - 1, 0),
            softcap=options.soft_cap or 0.0,
        )

    return kernel


def torch_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
    # The operator behind torch.nn.attention.varlen, whose wrapper has no dropout, nor grouped queries before 2.12.
    if options.soft_cap is not None:
        raise NotImplementedError("it has no soft cap")
    return torch.ops.aten._flash_attention_forward(  # type: ignore[no-any-return]
        *(query, key, value, packing.boundaries, packing.boundaries, packing.longest, packing.longest),
        dropout_p=options.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=options.scale,
        window_size_left=None if options.window is None else options.window - 1,
        window_size_right=None if options.window is None else 0,
    )[0]


def suits_torch_kernel(query: Tensor, value: Tensor) -> bool:
    size, is_allowed = query.shape[-1], fast_paths.allows(FastPath.TORCH_ATTENTION)
    is_shaped = size == value.shape[-1] and size <= _LARGEST_HEAD and size % 8 == 0
    return is_shaped and is_allowed and query.dtype == torch.bfloat16 and has_bf16(query.device)


def _triton_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
    """A model may have some layers that it cannot serve."""
    is_suited = triton_attention.can_attend(query.shape[-1], value.shape[-1], options.dropout)
    other = torch_kernel if options.soft_cap is None else plain_kernel
    return (triton_attention.triton_kernel if is_suited else other)(query, key, value, packing, options)


GPU_KERNELS: dict[str, Callable[[], Kernel]] = {
    "triton": lambda: _triton_kernel,
    "flash_attn": _flash_attn_kernel,
    "torch": lambda: torch_kernel,
}
_FAST_PATHS = {
    "triton": FastPath.TRITON_ATTENTION,
    "flash_attn": FastPath.FLASH_ATTN,
    "torch": FastPath.TORCH_ATTENTION,
}


def why_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return "it needs a GPU and bf16"
    if name == "triton" and torch.cuda.get_device_capability(device)[0] != _HOPPER:
        return "it is made for an H100 or H200"
    if name != "torch" and importlib.util.find_spec(name) is None:
        return "it is not installed"
    return None


def _why_unsuited(name: str, config: Any) -> str | None:
    if name != "triton":
        return None
    dropout = setting(config, "attention_dropout", "attn_pdrop") or 0
    if any(triton_attention.can_attend(each.size, each.value_size, dropout) for each in head_shapes(config)):
        return None
    return f"it has no dropout, and takes heads of {', '.join(map(str, triton_attention.TILINGS))} values"


def choose_kernel(
    wanted: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    on_any_rank: Callable[[bool], bool] = bool,
    kernels: Mapping[str, Callable[[], Kernel]] = GPU_KERNELS,
    why_unavailable: Callable[[str, torch.device, torch.dtype], str | None] = why_unavailable,
) -> tuple[str, Kernel]:
    """The first kernel that suits the model and passes the check on all ranks. One that is asked for by name must."""
    if wanted in _FAST_PATHS and not fast_paths.allows(_FAST_PATHS[wanted]):
        wanted = "auto"
    for name, load in kernels.items():
        is_wanted = wanted == name or (wanted == "auto" and name not in _ONLY_BY_NAME)
        if not is_wanted or not fast_paths.allows(_FAST_PATHS[name]):
            continue
        absence = why_unavailable(name, device, dtype) or _why_unsuited(name, config)
        problem = absence or disagreement(load, config, device, dtype)
        if not on_any_rank(problem is not None):
            fast_paths.take(_FAST_PATHS[name])
            return name, _for_any_head(load())
        problem = problem or "it does not work on another rank"
        if wanted == name:
            message = f'The {name} attention kernel cannot be used: {problem}. Set resources.attention to "auto".'
            raise RunError(ErrorCode.INVALID_SPEC, message)
        if absence is None:
            fast_paths.report(_FAST_PATHS[name], problem)
        elif device.type == "cuda":
            log.info("Not using the %s attention kernel: %s.", name, absence)
    return "plain", cpu_kernel if device.type == "cpu" else plain_kernel


def _for_any_head(kernel: Kernel) -> Kernel:
    """Gemma 4's few global layers have larger heads, and the others need not be slow for that."""

    def choose(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
        return (kernel if query.shape[-1] <= _LARGEST_HEAD else plain_kernel)(query, key, value, packing, options)

    return choose


def disagreement(load: Callable[[], Kernel], config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare a kernel with the plain path, in value and gradient, on a tiny packed batch of each layer's shape."""
    suited = (shape for shape in head_shapes(config) if shape.size <= _LARGEST_HEAD)
    return next(filter(None, (_disagreement(load, shape, config, device, dtype) for shape in suited)), None)


def _disagreement(
    load: Callable[[], Kernel], shape: Heads, config: Any, device: torch.device, dtype: torch.dtype
) -> str | None:
    heads, key_heads, size, value_size = shape
    lengths = [37, 1, 130, 24]
    packing = Packing.of(lengths, device)
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = [(heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)]
    *inputs, upstream = (random(sum(lengths), *shape).to(device, dtype) for shape in shapes)

    def results(kernel: Kernel, options: Options) -> list[Tensor]:
        query, key, value = (part.clone().requires_grad_() for part in inputs)
        output = kernel(query, key, value, packing, options)
        return [output.detach(), *torch.autograd.grad(output, (query, key, value), upstream)]

    # A window and a cap small enough to matter at this size stand in for the model's.
    soft_cap = 1.0 if getattr(config, "attn_logit_softcapping", None) else None
    for window in (None, 16) if setting(config, "sliding_window") else (None,):
        options = Options(size**-0.5, window=window, soft_cap=soft_cap)
        try:
            actual = results(load(), options)
        except Exception as error:
            return f"it failed on a test batch with {first_line(error)}"
        for got, expected in zip(actual, results(plain_kernel, options), strict=True):
            if not (error_size := relative_error(got, expected)) <= _TOLERANCE:
                return f"it differs from the plain path on a test batch, by a relative error of {error_size:.2g}"
    return None
