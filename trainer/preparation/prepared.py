"""A run with its spec resolved and its data tokenized, and the recipes of its models."""

from dataclasses import dataclass, field

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.hardware import Machine, host_memory_mib
from tuneyard.core.runs import JobWarning
from tuneyard.core.spec import Calibration, GrpoLoss, Spec

from ..batching.steps import StepPlan
from ..building.model import Recipe
from ..data.examples import Examples
from ..data.prepare import PreparedData
from .exam import Exam
from .resolved import ResolvedSpec


@dataclass(frozen=True)
class PreparedRun:
    resolved: ResolvedSpec
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    data: PreparedData
    plan: StepPlan
    calibration: Examples | None  # If it has data of its own.
    notes: list[str]  # What compression will do.
    warnings: list[JobWarning]
    # The ids of evaluation.prompts. The template is a user's program, and runs only under the limits on preparation.
    prompts: list[list[int]] = field(default_factory=list)
    exam: Exam | None = None
    endpoints: dict[str, Endpoint] = field(default_factory=dict)  # That its graders call.
    host_memory_mib: int = field(default_factory=host_memory_mib)  # That a node's ranks may plan with.
    too_small: list[Machine] = field(default_factory=list)  # Of the request's machines.

    @property
    def spec(self) -> Spec:
        return self.resolved.spec

    @property
    def host_bytes_per_rank(self) -> int:
        return (self.host_memory_mib << 20) // self.spec.resources.gpus_per_node

    @property
    def longest(self) -> int:
        longest = max(int(each.lengths.max()) for each in (self.data.train, self.data.eval) if each is not None)
        if isinstance(self.spec.loss, GrpoLoss):
            return min(longest + self.spec.loss.max_new_tokens, self.data.report.max_length)
        # KTO also scores one row's prompt with another's answer.
        return min(2 * longest, self.data.report.max_length) if self.spec.loss.feedback == "labels" else longest

    def calibration_ids(self, options: Calibration) -> list[torch.Tensor]:
        examples = self.calibration or self.data.train
        chosen = examples.take(examples.sample(options.examples, self.spec.training.seed).tolist())
        return [torch.from_numpy(example.input_ids[: options.max_length]) for example in chosen]


def make_recipe(run: PreparedRun) -> Recipe:
    spec, tokenizer = run.spec, run.tokenizer
    return Recipe(
        source=run.resolved.model,
        options=spec.model_options,
        precision="fp32" if spec.training.precision == "fp32" else "bf16",
        seed=spec.training.seed,
        adapter=spec.adapter,
        compression=spec.compression,
        tokenizer_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        end_token_ids=list(run.data.end_token_ids),
        template_token_ids=list(run.data.template_token_ids),
        special_token_ids=tokenizer.convert_tokens_to_ids(
            [*spec.model_options.special_tokens, *spec.data.template_tokens]
        ),
        narrow_targets=False,
    )


def teacher_recipe(run: PreparedRun) -> Recipe:
    """It is the job's own model, as it was before compression, unless the spec names another."""
    other = {"source": run.resolved.teacher, "options": run.spec.teacher_options} if run.resolved.teacher else {}
    return make_recipe(run).model_copy(update={"adapter": None, "compression": None} | other)
