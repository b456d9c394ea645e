"""The GPU's attention kernels on one micro-batch of the `1b` workload's lengths, forward and backward.

python -m benchmarks.attention [--tune]      # --tune times each tiling of our own kernels, for `TILINGS`
"""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch

from benchmarks.workloads import WORKLOADS
from tuneyard.core.hardware import visible_gpus
from tuneyard.core.settings import usable_cores
from tuneyard.trainer.forward import kernels, triton_attention
from tuneyard.trainer.forward.attention import Options, Packing
from tuneyard.trainer.forward.triton_attention import Tiling

TOKENS = 16_384
# Query heads, key heads and their size.
SHAPES = {
    "Llama-3.2-1B": (32, 8, 64),
    "Llama-3.1-8B": (32, 8, 128),
    "Qwen2.5-7B": (28, 4, 128),
    "Gemma-2": (16, 8, 256),
}
KERNELS = ("attend", "differentiate_queries", "differentiate_keys")
_FEWEST_WARPS = 4


def mixed_lengths() -> list[int]:
    """Longest first, as they are dealt."""
    lengths: list[int] = []
    for length in WORKLOADS["1b"].lengths():
        if sum(lengths) + length >= TOKENS:
            break
        lengths.append(length)
    return sorted([*lengths, TOKENS - sum(lengths)], reverse=True)


@cache
def inputs_of(shape: tuple[int, int, int], tokens: int = TOKENS) -> list[torch.Tensor]:
    """Queries, keys, values and the result's gradient."""
    heads, key_heads, size = shape
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    return [normal(tokens, count, size) for count in (heads, key_heads, key_heads, heads)]


def milliseconds(function: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return float(do_bench(function, warmup=5, rep=25, return_mode="median"))


def both_passes(kernel: Callable[..., torch.Tensor], shape: tuple[int, int, int], packing: Packing) -> None:
    *parts, upstream = inputs_of(shape)
    torch.autograd.grad(kernel(*parts, packing, Options(shape[2] ** -0.5)), parts, upstream)


def compare() -> list[str]:
    names = [name for name in kernels.GPU_KERNELS if not kernels.why_unavailable(name, torch.device(0), torch.bfloat16)]
    rows = [f"| Milliseconds | Lengths | {' | '.join(names)} |", "|---" * (2 + len(names)) + "|"]
    for (model, shape), lengths in itertools.product(SHAPES.items(), (mixed_lengths(), [TOKENS])):
        passes = (
            partial(both_passes, kernels.GPU_KERNELS[name](), shape, Packing.of(lengths, "cuda")) for name in names
        )
        times = " | ".join(f"{milliseconds(each):.2f}" for each in passes)
        rows.append(f"| {model} | {'Mixed' if len(lengths) > 1 else f'{TOKENS:,}'} | {times} |")
    return rows


def tilings(name: str, size: int) -> list[Tiling]:
    """Each four warps multiply 64 rows at a time, and hold their results in registers."""
    found = []
    for own, other, stages in itertools.product((64, 128), (32, 64, 128), (2, 3)):
        if other * size <= 128 * 128 and (other > 32 or size > 64):
            sides, warps = (other, own) if name == KERNELS[2] else (own, other), _FEWEST_WARPS * own // 64
            found.append(Tiling(*sides, warps, stages))
            if size * other <= 64 * 64:
                found.append(Tiling(*sides, warps, stages, 128 if warps == 8 or name != KERNELS[2] else 168))
    return found


def launcher(name: str, shape: tuple[int, int, int], tiling: Tiling, lengths: list[int]) -> Callable[[], None]:
    query, key, value, given = (each.detach() for each in inputs_of(shape, sum(lengths)))
    firsts, ends = triton_attention.spans(Packing.of(lengths, "cuda").boundaries, len(query), None)
    figures = torch.full((2, query[..., 0].numel()), 8.0, device="cuda")
    others = [
        [torch.empty_like(query), figures[0], firsts],
        [given.clone(), given, *figures, torch.empty_like(query), firsts],
        [given, *figures, torch.empty_like(key), torch.empty_like(key), ends],
    ][KERNELS.index(name)]
    return partial(triton_attention.launch, name, tiling, [query, key, value, *others], shape[2] ** -0.5, None)


def builds(trial: tuple[str, tuple[int, int, int], Tiling]) -> bool:
    from triton import OutOfResources

    try:
        launcher(*trial, [128])()
    except OutOfResources:
        return False
    return True


def tune() -> None:
    by_size = {shape[2]: shape for shape in reversed(SHAPES.values())}
    groups = [(name, shape) for shape in by_size.values() for name in KERNELS]
    trials = [(name, shape, tiling) for name, shape in groups for tiling in tilings(name, shape[2])]
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:  # To compile.
        trials = list(itertools.compress(trials, pool.map(builds, trials)))
    for group, own in itertools.groupby(trials, lambda trial: trial[:2]):
        timed = [(milliseconds(launcher(*each, mixed_lengths())), tuple(each[2])) for each in own]
        print(*group, *(f"\n  {time:.3f} ms {tiling}" for time, tiling in sorted(timed, key=lambda each: each[0])[:5]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    if not visible_gpus():
        sys.exit("This machine has no GPU.")
    if options.tune:
        tune()
    else:
        print(*compare(), sep="\n")


if __name__ == "__main__":
    main()
