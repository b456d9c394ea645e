"""Inductor's own lowering, fusion and code for an H100, which decide the sizes that a graph holds for.

A model is traced on meta tensors, since a CPU build of torch has no autograd for others, and its graphs are then
moved to the GPU that is not there.
"""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch.utils._pytree import tree_map_only

_GPU = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


def _moved(device):
    return _GPU if device.type == "meta" else device


def _empty_twin(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_moved(tensor.device))


class _Lowered(BaseException):
    """Ends Inductor's work before it would build kernels."""


def _lower(sources, traced, inputs, **options):
    """The traced graph stands in for the kernels, and gives results of the right shapes."""

    def stop(lowering):
        sources.append(lowering.codegen()[0].value)
        raise _Lowered

    graph = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, _moved, (node.args, dict(node.kwargs)))
    graph.recompile()
    with detect_fake_mode(inputs):
        inputs = tree_map_only(torch.Tensor, _empty_twin, list(inputs))
    with patch.object(GraphLowering, "compile_to_module", stop), pytest.raises(_Lowered):
        compile_fx.compile_fx_inner(graph, inputs, **options)

    def run(arguments):
        return traced(*arguments)

    run._boxed_call = True
    return run


@contextmanager
def imagined_gpu():
    """Within it, `torch.compile` takes meta tensors for the GPU's, and a graph must be whole. Gives each one's code."""
    sources = []

    def backend(graph, inputs, options=None):
        return compile_fx.compile_fx(graph, inputs, inner_compile=partial(_lower, sources), config_patches=options)

    with ExitStack() as stack:
        for context in (
            patch.object(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True)),
            patch.object(scheduler, "has_triton", lambda: True),
            patch.object(torch.cuda, "get_device_properties", lambda *_: _H100),
            patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
            patch.object(CudaInterface, "get_device_properties", lambda *_: _H100),
            patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
            patch.object(CudaInterface, "current_device", lambda: 0),
            patch.object(torch.cuda, "current_device", lambda: 0),
            patch.object(torch.utils._triton, "triton_hash_with_backend", lambda: ""),
            # It calls `copy_`, which a CPU build refuses on a GPU's tensors even if they have no data.
            patch.object(post_grad, "reinplace_inplaceable_ops", lambda *_: None),
            # Padding times products on the device, and folding would drop all that meta tensors compute.
            config.patch(
                fx_graph_cache=False, shape_padding=False, compile_threads=1, joint_graph_constant_folding=False
            ),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        ):
            stack.enter_context(context)
        yield sources
