"""What the `auto` resources mean for a model on some hardware. None of these choices changes the result."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from tuneyard.core.spec import GrpoLoss, Resources

from ..batching.bundles import repeated_share
from ..batching.loader import Loader
from ..forward.compiling import FEW_KINDS
from ..preparation.prepared import PreparedRun
from .budget import MemoryBudget
from .long_examples import LongStep, long_steps
from .memory import MOMENTS, Execution, Offload, Workload
from .size import ModelSize

# The resources that decide how much memory a run takes.
ADJUSTABLE = ("micro_batch_tokens", "gradient_checkpointing", "zero_stage", "offload", *LongStep._fields)
# Most examples are longer than this, and run alone.
FEWEST_TOKENS = 256

_CPU_TOKENS = 1024
_CPU_TOKENS_FOR_GROUPS = (_CPU_TOKENS, 2048, 4096)
# Each micro-batch costs a fixed time as well. Below the last of these, that outweighs recomputing the blocks.
_GPU_TOKENS = (65_536, 49_152, 32_768, 24_576, 16_384, 12_288, 8_192, 6_144, 4_096)
_EVALUATION_TOKENS = 4096
_SAMPLED_STEPS = 4
# Sharing copies queries, keys and values once more, which a smaller saving may not repay.
_WORTH_SHARING = 0.05


def head_chunk(on_gpu: bool) -> int:
    return 4096 if on_gpu else 512


def evaluation_capacity(wanted: Resources, on_gpu: bool) -> int:
    """For a model that is scored without a plan."""
    if wanted.micro_batch_tokens != "auto":
        return wanted.micro_batch_tokens
    return _EVALUATION_TOKENS if on_gpu else _CPU_TOKENS


def describe_job(run: PreparedRun, size: ModelSize, resources: Resources | None = None) -> Workload:
    """With `resources`, as it would be on their ranks and nodes."""
    spec, groups = run.spec, np.sort(run.plan.group_lengths)
    resources, longest = resources or spec.resources, int(run.data.train.lengths.max())
    if isinstance(spec.loss, GrpoLoss):  # Each prompt becomes a group of whole answers.
        longest = run.longest
        groups = np.minimum(groups + spec.loss.max_new_tokens, longest) * spec.loss.group_size
    longest_step = int(groups[-run.plan.batch_size :].sum())
    has_pairs, is_padded = spec.loss.feedback == "pairs", spec.batching == "pad"
    has_chats_to_share = (
        bool(groups[-1] > longest or len(groups) < len(run.data.train)) and not is_padded and not has_pairs
    )
    return Workload(
        size,
        resources.ranks,
        len(MOMENTS[spec.training.optimizer]),
        longest,
        share_tokens=min(longest_step, math.ceil(longest_step / resources.ranks) + int(groups[-1])),
        nodes=resources.nodes,
        trains=run.plan.total_steps > 0,
        needs_whole_model=bool(spec.compression or (spec.data.from_teacher and not spec.teacher_options)),
        group_tokens=int(groups[-1]) if has_chats_to_share else 0,
        pair_tokens=has_pairs * (2 * longest if is_padded else int(groups[-1])),
        can_split=not is_padded,
    )


def should_share_prefixes(run: PreparedRun, plan: Execution) -> bool:
    """Judged by the groups, and by the first rank's first steps. It holds for the whole run, which needs one graph."""
    wanted = run.spec.resources
    if wanted.share_prefixes != "auto":
        return wanted.share_prefixes
    compares_answers = run.spec.loss.feedback == "pairs" or isinstance(run.spec.loss, GrpoLoss)
    if compares_answers or repeated_share(run.data.train, plan.micro_batch_tokens) >= _WORTH_SHARING:
        return True
    loader = Loader(0, wanted.ranks, plan.micro_batch_tokens, packed=True, multiple=1, shares_prefixes=True)
    steps = range(1, min(run.plan.steps_per_epoch, _SAMPLED_STEPS) + 1)
    loaded = (loader.step(each, loader.batch(run.data.train, run.plan.examples(each)), "token") for each in steps)
    counts = [(each.input_ids.numel(), sum(each.lengths or [])) for step in loaded for each in step.micro_batches]
    computed, given = np.sum(counts, axis=0)
    return bool(computed <= (1 - _WORTH_SHARING) * given)


def on_auto(wanted: Resources) -> Resources:
    return wanted.model_copy(update=dict.fromkeys(ADJUSTABLE, "auto"))


def plan_execution(wanted: Resources, job: Workload, budget: MemoryBudget) -> Execution:
    """The fastest settings that should fit, or else those that are least over.

    What the spec set is given up only where it clearly cannot fit and something else might, as a restart would do.
    """
    as_asked = all_plans(wanted, job, on_gpu=budget.on_gpu)
    plans = (
        [plan for plan in as_asked if budget.might_fit(plan, job)]
        or [plan for plan in all_plans(on_auto(wanted), job, on_gpu=budget.on_gpu) if budget.might_fit(plan, job)]
        # Less of the GPU is free than the machine has. Running out there is safer than running out on the host.
        or [plan for plan in as_asked if replace(budget, gpu=budget.gpu and math.inf).might_fit(plan, job)]
        or as_asked
    )
    return budget.with_staging(min(plans, key=lambda plan: budget.excess(plan, job)), job)


def _named_offload(wanted: Resources) -> Offload | Literal["auto"]:
    if isinstance(wanted.offload, bool):
        return "optimizer" if wanted.offload else "none"
    return wanted.offload


def departs_from(wanted: Resources, plan: Execution) -> bool:
    asked = {key: getattr(wanted, key) for key in ADJUSTABLE} | {"offload": _named_offload(wanted)}
    # A model may lack what a switch turns on.
    return any(value is not True and value not in ("auto", getattr(plan, key)) for key, value in asked.items())


def all_plans(wanted: Resources, job: Workload, *, on_gpu: bool) -> list[Execution]:
    """Fastest first."""
    # On one rank, stages 1 and 2 differ only if they offload.
    stages = [wanted.zero_stage] if wanted.zero_stage != "auto" else [2, 3] if job.ranks > 1 else [1, 2, 3]
    offloads: list[Offload] = ["none", "optimizer", "all"] if on_gpu else ["none"]
    if (named := _named_offload(wanted)) != "auto":
        offloads = [named]
    recomputing = [False, True] if wanted.gradient_checkpointing == "auto" else [wanted.gradient_checkpointing]
    if not job.size.can_recompute:
        recomputing = [False]
    has_few_kinds = all(each.block_kinds <= FEW_KINDS for each in (job.size, *job.size.extra_models))
    compiled = on_gpu and has_few_kinds if wanted.compile == "auto" else wanted.compile
    # DeepSpeed's default would give an adapter of a few megabytes a gigabyte.
    bucket = min(1 << job.size.trainable.bit_length(), 1 << (28 if on_gpu else 24))
    steps = long_steps(wanted, job, on_gpu=on_gpu)
    return [
        taking(step, Execution(stage, offload, recompute, tokens, compiled, head_chunk(on_gpu), bucket, on_gpu, pinned))
        for capacities in _capacities(wanted, job, on_gpu)
        for offload in offloads
        for pinned in ([True, False] if on_gpu and offload != "none" else [False])
        for step in steps
        for recompute in recomputing
        for stage in stages
        for tokens in capacities
        if (offload != "all" or stage == 3) and (recompute or not step.offload_activations)
        if step is steps[0] or job.unsplit_tokens > tokens
    ]


def taking(step: LongStep, plan: Execution) -> Execution:
    # The compiler would merge the tiles' recomputation with their block's.
    return replace(plan, **step._asdict(), compile=plan.compile and not step.tiled_mlp)


def _capacities(wanted: Resources, job: Workload, on_gpu: bool) -> list[list[int]]:
    """The usual sizes, and those of last resort."""
    if wanted.micro_batch_tokens != "auto":
        return [[wanted.micro_batch_tokens]]
    if not on_gpu:
        sizes, needed = _CPU_TOKENS_FOR_GROUPS, job.group_tokens if wanted.share_prefixes is not False else 0
        return [_halving(next((tokens for tokens in sizes if tokens >= needed), sizes[-1]))]
    # One that no micro-batch would fill would leave nothing to shrink after running out of memory.
    enough = min((tokens for tokens in _GPU_TOKENS if tokens >= job.share_tokens), default=_GPU_TOKENS[0])
    return [[tokens for tokens in _GPU_TOKENS if tokens <= enough], _halving(_GPU_TOKENS[-1] // 2)]


def _halving(tokens: int) -> list[int]:
    return [tokens, *_halving(tokens // 2)] if tokens >= 2 * FEWEST_TOKENS else [tokens]
