"""Refusing a job that clearly fits no machine, before it takes a GPU, and working out what would fit."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.hardware import Machine
from tuneyard.core.spec import Compression, Resources, Spec

from ..building.model import BuiltModel, Recipe, build_outline
from ..compression import compression_method
from ..compression.calibration.memory import CalibrationNeed, Widths
from ..modeling.source import settings_folder
from ..preparation.prepared import PreparedRun
from .budget import MemoryBudget, need_of
from .gpus import CARDS, identify
from .memory import GIB, Execution, Workload
from .planning import FEWEST_TOKENS, all_plans, describe_job, on_auto
from .size import ModelSize, size_of

log = logging.getLogger(__name__)

_ADAPTERS: dict[str, dict[str, Any]] = {"LoRA (adapter: {})": {}, "QLoRA (adapter.base_bits: 4)": {"base_bits": 4}}
_GPUS_IN_A_NODE, _MOST_GPUS = 8, 256


@dataclass(frozen=True)
class FitCheck:
    """A run's needs, from its models' configurations alone."""

    run: PreparedRun
    student: Recipe
    extra_models: list[Recipe]  # The objective's.

    @cached_property
    def _size(self) -> ModelSize:
        extra_models = [_outline(recipe).model for recipe in self.extra_models]
        return size_of(_outline(self.student), *extra_models, four_bit=self.student.has_four_bit_base)

    def job_on(self, gpu: str | None) -> Workload:
        precision = self.run.spec.training.precision
        lacks_bf16 = gpu is None or ((card := identify(gpu)) is not None and not CARDS[card].bf16_teraflops)
        is_fp32 = precision == "fp32" or (precision == "auto" and lacks_bf16)
        size = self._size.with_values_of(4 if is_fp32 else 2)
        return replace(describe_job(self.run, size), calibration=self._calibration(self.run.spec.compression, size))

    def _calibration(self, compression: Compression | None, size: ModelSize) -> CalibrationNeed:
        """It is over by the time a run plans its training, so only the check beforehand counts it."""
        if compression is None or (options := compression.needed_calibration) is None:
            return CalibrationNeed()
        lengths = list(map(len, self.run.calibration_ids(options)))
        widths = Widths(size.layers, size.width, size.mlp_width, size.vocabulary, size.bytes_per_value)
        return compression_method(compression).calibration_need(widths, lengths)

    def too_small(self, machines: Sequence[Machine]) -> list[Machine]:
        """Those on which no plan can fit. If that is all of them, the run is refused."""
        try:
            small = [machine for machine in machines if not self.might_fit(machine.gpu, MemoryBudget.of(machine))]
        except RunError:
            raise
        except Exception as error:  # A model that brings its own code may not build without weights.
            log.warning("The memory that this model needs cannot be estimated (%r).", error)
            return []
        if small and len(small) == len(machines):
            largest = max(small, key=lambda each: (bool(each.gpu), each.gpu_memory_mib or 0, each.host_memory_mib))
            raise self.too_large_error(largest.gpu, MemoryBudget.of(largest))
        return small

    def might_fit(self, gpu: str | None, budget: MemoryBudget) -> bool:
        job = self.job_on(gpu)
        return any(budget.might_fit(plan, job) for plan in self._plans(job, budget))

    def _plans(self, job: Workload, budget: MemoryBudget) -> list[Execution]:
        return all_plans(on_auto(self.run.spec.resources), job, on_gpu=budget.on_gpu)

    def _fits(self, job: Workload, budget: MemoryBudget) -> bool:
        return any(budget.fits(plan, job) for plan in self._plans(job, budget))

    def too_large_error(self, gpu: str | None, budget: MemoryBudget) -> RunError:
        job = self.job_on(gpu)
        machine = f"{job.ranks} x {gpu or 'CPU'}"
        if math.isfinite(budget.host):
            machine += f" with {budget.host / GIB:.3g} GiB of host memory{' a node' * (job.nodes > 1)}"
        ways = [*self._adapters(gpu, budget), *self._more_hardware(job, budget), *self._shorter_examples(job, budget)]
        ways += self._lighter_calibration(job, budget)
        advice = f"Each of these would fit: {'; '.join(ways)}." if ways else "No single change would make it fit."
        message = f"No plan fits {machine}: {self._shortfall(job, budget)}. {advice}"
        return RunError(ErrorCode.OUT_OF_MEMORY, message + ("" if ways else " Use a smaller model or larger machines."))

    def _shortfall(self, job: Workload, budget: MemoryBudget) -> str:
        needs = [need_of(plan, job, at_least=True) for plan in self._plans(job, budget)]
        if hosts := [need.host for need in needs if need.gpu <= (budget.gpu or math.inf)]:
            return f"the job needs at least {min(hosts) / GIB:.3g} GiB of host memory there"
        assert budget.gpu is not None
        return f"the job needs at least {min(needs).gpu / GIB:.3g} GiB on each GPU, which has {budget.gpu / GIB:.3g}"

    def _adapters(self, gpu: str | None, budget: MemoryBudget) -> Iterator[str]:
        document = self.run.spec.model_dump()
        for name, changes in _ADAPTERS.items():
            try:
                adapter = Spec.model_validate(document | {"adapter": (document["adapter"] or {}) | changes}).adapter
                other = replace(self, student=self.student.model_copy(update={"adapter": adapter}))
                if self._fits(other.job_on(gpu), budget):
                    yield name
            except (ValueError, RunError):  # It does not go with the rest of the spec, or with the model.
                continue

    def _more_hardware(self, job: Workload, budget: MemoryBudget) -> Iterator[str]:
        """On the same kind of GPU. More GPUs in a node are given no more host memory."""
        for ranks in (1 << power for power in range(job.ranks.bit_length(), _MOST_GPUS.bit_length()) if budget.on_gpu):
            nodes = max(1, ranks // _GPUS_IN_A_NODE)
            resources = Resources(gpus_per_node=ranks // nodes, nodes=nodes)
            if self._fits(replace(describe_job(self.run, job.size, resources), calibration=job.calibration), budget):
                yield f"{ranks} GPUs (resources.gpus_per_node: {ranks // nodes}{f', nodes: {nodes}' * (nodes > 1)})"
                break
        plans = [plan for plan in self._plans(job, budget) if MemoryBudget(budget.gpu).fits(plan, job)]
        if hosts := [budget.with_host_for(plan, job).host for plan in plans]:
            yield f"{math.floor(min(hosts) / GIB) + 1} GiB of host memory"

    def _shorter_examples(self, job: Workload, budget: MemoryBudget) -> Iterator[str]:
        length = 1 << job.longest.bit_length()
        while (length := length // 2) >= FEWEST_TOKENS:
            if self._fits(replace(job, longest=length, pair_tokens=min(job.pair_tokens, 2 * length)), budget):
                yield f"data.max_length: {length}"
                return

    def _lighter_calibration(self, job: Workload, budget: MemoryBudget) -> Iterator[str]:
        if (compression := self.run.spec.compression) is None or (options := compression.needed_calibration) is None:
            return
        shorter = options.model_copy(update={"max_length": max(2, options.max_length // 4)})
        changes = {f"calibration.max_length: {shorter.max_length}": {"calibration": shorter}}
        for name, change in (changes | {"recipe: published": {"recipe": "published"}}).items():
            need = self._calibration(compression.model_copy(update=change), job.size)
            if self._fits(replace(job, calibration=need), budget):
                yield f"compression.{name}"


def _outline(recipe: Recipe) -> BuiltModel:
    # Weights would say which of these rows train. The estimate assumes that all do.
    tokens = sorted({*recipe.special_token_ids, *recipe.end_token_ids, *recipe.template_token_ids})
    return build_outline(recipe, settings_folder(recipe.source), tokens)
