"""What to start again with after running out of memory: the first change that lowers the peak of the work in hand."""

from collections.abc import Callable
from dataclasses import replace

from tuneyard.core.errors import Work
from tuneyard.core.runs import Planned
from tuneyard.core.spec import Resources

from .budget import MemoryBudget
from .long_examples import LongStep, long_steps
from .memory import Execution, Memory, Offload, Workload, estimate_host_memory, estimate_memory
from .planning import ADJUSTABLE, FEWEST_TOKENS, on_auto, taking

# Fastest first. A run only ever moves down this list, so its restarts come to an end.
_LAYOUTS: list[tuple[int, Offload]] = [
    *((1, "none"), (2, "none"), (3, "none")),
    *((1, "optimizer"), (2, "optimizer"), (3, "optimizer"), (3, "all")),
]
_WORTH_A_RESTART = 0.98


def fewer_tokens(tokens: int, longest: int = 0) -> int | None:
    """The longest example is a micro-batch of its own, so smaller ones would not lower the peak."""
    fewest = max(FEWEST_TOKENS, longest)
    return max(fewest, tokens // 4) if tokens > fewest else None


def remedies(wanted: Resources, plan: Execution, job: Workload, budget: MemoryBudget) -> Planned:
    """For a shortage on the device that trains. Work for which nothing would help is left out."""

    def settled(each: Execution) -> Resources:
        return wanted.model_copy(update={key: getattr(each, key) for key in ADJUSTABLE})

    def with_tokens(tokens: int | None) -> Execution | None:
        return None if tokens is None else replace(plan, micro_batch_tokens=tokens)

    can_recompute = job.size.can_recompute and not plan.gradient_checkpointing
    holding_less = _next_layout(plan, job, budget, lambda memory: memory.resident)
    further = _next_layout(plan, job, budget, _in_a_pass), _next_long_step(wanted, plan, job, budget)
    choices = {
        Work.FORWARD_BACKWARD: with_tokens(fewer_tokens(plan.micro_batch_tokens, job.fewest_tokens(plan)))
        or (replace(plan, gradient_checkpointing=True) if can_recompute else None)
        or min(filter(None, further), key=lambda each: _in_a_pass(estimate_memory(each, job)), default=None),
        Work.OPTIMIZER_STEP: _next_layout(plan, job, budget, lambda memory: memory.resident + memory.step),
        Work.EVALUATION: with_tokens(fewer_tokens(plan.micro_batch_tokens)) or holding_less,
        # With a plan, this is the objective's precomputation, which comes before the engine.
        Work.CALIBRATION: with_tokens(fewer_tokens(plan.micro_batch_tokens, job.fewest_tokens(plan))),
        **dict.fromkeys((Work.LOADING, Work.SAMPLING, Work.ANSWERING, Work.CHECKPOINT), holding_less),
    }
    return Planned(used=settled(plan), smaller={work: settled(each) for work, each in choices.items() if each})


def _in_a_pass(memory: Memory) -> float:
    return memory.resident + memory.activations


def _next_long_step(wanted: Resources, plan: Execution, job: Workload, budget: MemoryBudget) -> Execution | None:
    """Nothing that the plan has is given up."""
    taken, peak = (plan.sequence_parallel, plan.tiled_mlp, plan.offload_activations), estimate_memory(plan, job)
    for step in long_steps(on_auto(wanted), job, on_gpu=budget.on_gpu):
        other = taking(LongStep._make(map(max, step, taken)), plan)
        other = replace(other, micro_batch_tokens=min(plan.micro_batch_tokens, job.fewest_tokens(other)))
        helps = _in_a_pass(estimate_memory(other, job)) < _WORTH_A_RESTART * _in_a_pass(peak)
        if helps and job.fewest_tokens(other) >= FEWEST_TOKENS and budget.might_fit(other, job):
            return other
    return None


def _next_layout(
    plan: Execution, job: Workload, budget: MemoryBudget, peak: Callable[[Memory], float]
) -> Execution | None:
    def measure(each: Execution) -> float:
        offloaded = 0 if budget.on_gpu else estimate_host_memory(each, job).offloaded / job.local_ranks
        return peak(estimate_memory(each, job)) + offloaded

    for stage, offload in _LAYOUTS[_LAYOUTS.index((plan.zero_stage, plan.offload)) + 1 :]:
        other = replace(plan, zero_stage=stage, offload=offload, pinned=False, staging_bytes=0)
        is_offered = budget.on_gpu or offload == plan.offload
        if is_offered and budget.might_fit(other, job) and measure(other) < _WORTH_A_RESTART * measure(plan):
            return other
    return None
