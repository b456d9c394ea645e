"""Inductor's own lowering and fusion for an H100, which decide the sizes that a graph holds for.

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


def _lower(finish, traced, inputs, **options):
    """The traced graph stands in for the kernels, and gives results of the right shapes."""

    def stop(lowering):
        finish(lowering)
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


def _fuse(lowering):
    lowering.init_wrapper_code()
    scheduler.Scheduler(lowering.operations)


@contextmanager
def imagined_gpu(finish=_fuse):
    """Within it, `torch.compile` takes meta tensors for the GPU's, and a graph must be whole."""

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile=partial(_lower, finish))

    with ExitStack() as stack:
        for context in (
            patch.object(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True)),
            patch.object(scheduler, "has_triton", lambda: True),
            patch.object(torch.cuda, "get_device_properties", lambda *_: _H100),
            patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
            patch.object(CudaInterface, "get_device_properties", lambda *_: _H100),
            patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
            # It calls `copy_`, which a CPU build refuses on a GPU's tensors even if they have no data.
            patch.object(post_grad, "reinplace_inplaceable_ops", lambda *_: None),
            # Padding times products on the device, and folding would drop all that meta tensors compute.
            config.patch(
                force_disable_caches=True, shape_padding=False, compile_threads=1, joint_graph_constant_folding=False
            ),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            stack.enter_context(context)
        yield
