"""Compiling the blocks in other ways."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch import config as partitioner
from torch._inductor import compile_fx, cudagraph_trees

from benchmarks.ideas import effects, instead_of
from tuneyard.trainer.generation import stepping
from tuneyard.trainer.training.engine import Engine


def _products(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return [node for node in graph.nodes if node.target is F.linear]


def _compile_blocks_with(compile_block: Callable[..., Any]) -> None:
    """It is given the compiler and its arguments, ahead of the compiler's cache. The head's graphs have no product."""

    @instead_of(compile_fx, "compile_fx")
    def _(compiler: Any, module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        # The compiler calls itself once more to apply its patches.
        if not _products(module.graph) or "inner_compile" in options:
            return compiler(module, inputs, **options)
        return compile_block(compiler, module, inputs, **options)


def fuse_products() -> None:
    """Products of one input become one: q, k and v, and gate and up. Joining the weights costs under 1% of a block."""

    def compile_fused(compiler: Any, module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        by_input: dict[torch.fx.Node, list[torch.fx.Node]] = {}
        for node in _products(module.graph):
            by_input.setdefault(node.args[0], []).append(node)
        for shared, group in by_input.items():
            if len(group) > 1 and all(node.args[2] is None for node in group):
                _fuse(module.graph, shared, group)
                effects["fuse_products"] += 1
        module.recompile()
        return compiler(module, inputs, **options)

    _compile_blocks_with(compile_fused)


def _fuse(graph: torch.fx.Graph, shared: torch.fx.Node, group: list[torch.fx.Node]) -> None:
    weights = [node.args[1] for node in group]
    sizes = [int(weight.meta["example_value"].shape[0]) for weight in weights]
    with graph.inserting_before(group[0]):
        product = graph.call_function(F.linear, (shared, graph.call_function(torch.cat, (weights,))))
        parts = graph.call_function(torch.split, (product, sizes, -1))
        for index, node in enumerate(group):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (parts, index)))
    for node in group:
        graph.erase_node(node)


def limit_activations(share: float) -> None:
    """The compiler saves that share of what it would, and recomputes what is cheapest: first `silu * up`."""

    def compile_limited(compiler: Any, *arguments: Any, **options: Any) -> Any:
        effects["limit_activations"] += 1
        with partitioner.patch(activation_memory_budget=share):
            return compiler(*arguments, **options)

    _compile_blocks_with(compile_limited)


def use_cuda_graphs() -> None:
    """A graph is recorded for each set of sizes, so it goes with the two ideas in `shapes`."""

    def compile_recorded(compiler: Any, *arguments: Any, config_patches: Any = None, **options: Any) -> Any:
        return compiler(*arguments, config_patches=(config_patches or {}) | {"triton.cudagraphs": True}, **options)

    _compile_blocks_with(compile_recorded)

    @instead_of(cudagraph_trees.CUDAGraphNode, "run_graph")
    def _(replay: Any, node: Any) -> None:
        effects["use_cuda_graphs"] += 1
        replay(node)

    @instead_of(Engine, "forward")
    def _(forward: Any, *arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return forward(*arguments)


def decode_without_graphs() -> None:
    """To show what the generator's CUDA graphs gain."""
    instead_of(stepping, "_can_replay")(lambda *_: False)
