"""Compiling a model's blocks, so that no micro-batch's size calls for a new graph while all ranks wait."""

from collections.abc import Iterable, Sequence

import torch
from peft.tuners.lora import ParamWrapper
from torch.fx.experimental import _config as shapes

# Up to this many kinds of block, compiling is expected to repay its time.
FEW_KINDS = 4


def count_kinds(blocks: Iterable[torch.nn.Module]) -> int:
    """Blocks whose weights differ in shape take graphs of their own, as do most with ranks chosen by calibration."""
    return len({tuple(parameter.shape for parameter in block.parameters()) for block in blocks})


def compile_blocks(blocks: Sequence[torch.nn.Module]) -> None:
    import torch._inductor.config as inductor

    # Or sizes that happen to be equal in the first micro-batch are taken for one, and compiled again when they part.
    shapes.use_duck_shape = False
    # A block's floats never change. As symbols, they would have it traced twice.
    torch._dynamo.config.specialize_float = True
    # Or it fuses a norm's two sums only between certain token counts, and compiles again on crossing each.
    inductor.triton.mix_order_reduction_non_strict_mode = True
    # Training, evaluation, a teacher and each kind of block take a graph each.
    limit = max(torch._dynamo.config.recompile_limit, 16 * max(FEW_KINDS, count_kinds(blocks)))
    torch._dynamo.config.recompile_limit = limit
    torch._dynamo.config.accumulated_recompile_limit = 4 * limit
    # No rank may leave the compiled path alone; `fallbacks.py` says why.
    torch._dynamo.config.suppress_errors = False
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    # transformers' attention sets a variable and resets it. Under gradient checkpointing that would break the graph.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # `forward`, not the module: ZeRO-3's hooks then stay outside the graph. All blocks share one graph.
    for block in blocks:
        # peft gives adapted experts a new class in each forward pass, for which no graph would hold.
        for wrapper in (module for module in block.modules() if isinstance(module, ParamWrapper)):
            wrapper.forward = torch.compiler.disable(wrapper.forward)
        block.forward = torch.compile(block.forward, dynamic=True)
