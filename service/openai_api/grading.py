"""`client.fine_tuning.alpha.graders`: checking a grader, and trying it on one answer."""

import time
from collections import Counter
from typing import Any

import anyio
from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field, JsonValue

from tuneyard.core.endpoints import Endpoint, named_endpoints
from tuneyard.core.inputs.graders import grader_problems
from tuneyard.core.spec.graders import Grader, Judge, Multi
from tuneyard.core.spec.parsing import SpecError, check_storable, parse_spec
from tuneyard.core.spec.types import Section
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Grade, Question, Sample

from ..backend.context import UsesBackend, UsesCaller
from ..backend.upload_slots import UploadSlots
from .graders import Document, OpenAIGrader, OpenAIMulti, as_reward, as_shown, judges_for, naming_keys

router = APIRouter(prefix="/fine_tuning/alpha/graders")

MOST_AT_ONCE = 4
MOST_SECONDS = 60
MOST_WAITING_SECONDS = 30

_slots = UploadSlots(own=0, spare=MOST_AT_ONCE)


class OpenAIGraderRequest(Section):
    grader: OpenAIGrader

    def to_reward(self, project: str, endpoints: dict[str, Endpoint]) -> Grader:
        """Through a spec, so that what passes here passes in a job."""
        with naming_keys(self.grader, "grader"):
            check_storable(self.grader.model_dump(), ("grader",))
            loss = {"type": "grpo", "rewards": [as_reward(self.grader, judges_for(project, endpoints))]}
            graders = parse_spec({"model": "any", "data": {"train": "any"}, "loss": loss}).named_graders
            if problems := grader_problems(graders, endpoints, project):
                raise SpecError(*problems)
        return next(iter(graders.values()))


class OpenAIRunRequest(OpenAIGraderRequest):
    model_sample: str
    item: dict[str, JsonValue] | None = None


class OpenAIValidGrader(BaseModel):
    grader: Document


class OpenAIGraderErrors(BaseModel):
    formula_parse_error: bool
    invalid_variable_error: bool
    model_grader_parse_error: bool
    model_grader_server_error: bool
    model_grader_server_error_details: str | None
    unresponsive_reward_error: bool
    other_error: bool
    model_grader_refusal_error: bool = False
    python_grader_runtime_error: bool = False
    python_grader_server_error: bool = False
    sample_parse_error: bool = False
    truncated_observation_error: bool = False
    message: str | None = Field(description="Why the grader failed. The reward is then 0, where a job would have none.")


class OpenAIRunMetadata(BaseModel):
    name: str
    type: str
    errors: OpenAIGraderErrors
    execution_time: float
    scores: dict[str, float]
    token_usage: int | None
    sampled_model_name: str | None


class OpenAIGraderRun(BaseModel):
    reward: float
    sub_rewards: dict[str, float | None] = Field(description="Those of a `multi`'s graders. Null if one failed.")
    model_grader_token_usage_per_model: dict[str, dict[str, int]]
    metadata: OpenAIRunMetadata


@router.post("/validate")
def openai_validate_grader(wanted: OpenAIGraderRequest, backend: UsesBackend, caller: UsesCaller) -> OpenAIValidGrader:
    wanted.to_reward(caller.project, backend.settings.grader_endpoints)
    return OpenAIValidGrader(grader=as_shown(wanted.grader))


@router.post("/run")
async def openai_run_grader(wanted: OpenAIRunRequest, backend: UsesBackend, caller: UsesCaller) -> OpenAIGraderRun:
    with anyio.move_on_after(MOST_WAITING_SECONDS) as waiting:
        async with _slots.taken(caller.project):
            waiting.deadline = float("inf")
            return await anyio.to_thread.run_sync(run, wanted, caller.project, backend.settings.grader_endpoints)
    message = f"The service runs {MOST_AT_ONCE} graders at once, and none came free. Send fewer at a time."
    raise HTTPException(429, message, {"Retry-After": "5"})


def run(wanted: OpenAIRunRequest, project: str, endpoints: dict[str, Endpoint]) -> OpenAIGraderRun:
    grader, item, start = wanted.to_reward(project, endpoints), wanted.item or {}, time.monotonic()
    check_storable({"item": item, "model_sample": wanted.model_sample})

    def watch_time() -> None:
        if time.monotonic() - start > MOST_SECONDS:
            raise TimeoutError

    sample = Sample(Question(_messages(item), item=item), wanted.model_sample)
    try:
        with Panel([grader], named_endpoints({"": grader}, endpoints)) as panel:
            grade = panel.grade([sample], watch_time)[0][grader.label]
    except TimeoutError:
        grade = Grade(None, f"The grader gave no score in {MOST_SECONDS} s.", cause="limit")
    name, usage = wanted.grader.name or wanted.grader.type, _usage(wanted.grader, grader, grade)
    return OpenAIGraderRun(
        reward=grade.score or 0,
        sub_rewards={key: part.score for key, part in (grade.parts or {}).items()},
        model_grader_token_usage_per_model=usage,
        metadata=OpenAIRunMetadata(
            name=name,
            type=wanted.grader.type,
            errors=_errors(grade),
            execution_time=time.monotonic() - start,
            scores={} if grade.score is None else {name: grade.score},
            token_usage=sum(each.get("total_tokens", 0) for each in usage.values()) if usage else None,
            sampled_model_name=next(iter(usage), None),
        ),
    )


def _messages(item: dict[str, Any]) -> list[dict[str, Any]]:
    given = item["messages"] if isinstance(item.get("messages"), list) else []
    return [each for each in given if isinstance(each, dict) and {"role", "content"} <= each.keys()]


def _usage(sent: OpenAIGrader, grader: Grader, grade: Grade) -> dict[str, dict[str, int]]:
    """By the model as the request names it."""
    parts = sent.parts if isinstance(sent, OpenAIMulti) else {"": sent}
    natives = grader.graders if isinstance(grader, Multi) else {"": grader}
    totals: dict[str, Counter[str]] = {}
    for key, part in (grade.parts or {"": grade}).items():
        if part.usage and isinstance(natives[key], Judge):
            totals.setdefault(dict(parts[key])["model"], Counter()).update(part.usage)
    return {model: dict(counts) for model, counts in totals.items()}


def _errors(grade: Grade) -> OpenAIGraderErrors:
    grades = [grade, *(grade.parts or {}).values()]
    causes = {each.cause: each.error for each in grades if each.error}
    return OpenAIGraderErrors(
        formula_parse_error="formula" in causes,
        invalid_variable_error="template" in causes,
        model_grader_parse_error="reply" in causes,
        model_grader_server_error="endpoint" in causes,
        model_grader_server_error_details=causes.get("endpoint"),
        unresponsive_reward_error="limit" in causes,
        other_error=not causes.keys().isdisjoint(("reference", "other", None)),
        message=grade.error,
    )
