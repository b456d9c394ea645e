"""Which held-out figure means the same for all of a sweep's members."""

from collections.abc import Sequence

from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.spec import GrpoLoss, PreferenceLoss, Spec
from tuneyard.core.storage.blobs import side_by_side

from .evidence import Evidence

PREFERENCE_ACCURACY = "eval_preference_accuracy"


def training_specs(jobs: Sequence[JobRecord]) -> list[Spec]:
    return [job.spec for job in jobs if isinstance(job.spec, Spec)]


def _are_same(values: Sequence[object]) -> bool:
    return all(each == values[0] for each in values)


def shared_figure(jobs: Sequence[JobRecord]) -> str | None:
    """Without graders: the members' own metric if it means the same for all, and else the cross-entropy.

    On preferences it is the accuracy unless they ask for a loss, whose scale depends on `beta`. None if they have no
    accuracy in common either.
    """
    specs = training_specs(jobs)
    if not specs or all(spec.metric == "eval_loss" for spec in specs):
        return "eval_loss"
    is_own = not specs[0].is_judged_by_grader and _are_same([spec.metric for spec in specs])
    is_own = is_own and _are_same([_objective(spec) for spec in specs])
    if not all(spec.loss.feedback for spec in specs):
        return specs[0].metric if is_own else "eval_loss"
    if is_own and specs[0].evaluation.metric != "auto":
        return specs[0].metric
    return PREFERENCE_ACCURACY if _are_same([(spec.loss.feedback, _reference(spec)) for spec in specs]) else None


def tie_breaker(jobs: Sequence[JobRecord]) -> str:
    """Of equal accuracies, the lower cross-entropy would favour the member that has learned least."""
    return "eval_objective" if _are_same([_objective(spec) for spec in training_specs(jobs)]) else "eval_loss"


def _objective(spec: Spec) -> object:
    return spec.loss, spec.loss.learns_from_original and spec.model, _reference(spec)


def _reference(spec: Spec) -> object:
    """DPO and KTO measure how a model has moved from this one, and not how good it is."""
    uses_one = isinstance(spec.loss, PreferenceLoss) and spec.loss.uses_reference
    return (spec.model, spec.compression) if uses_one else None


def has_rewards(jobs: Sequence[JobRecord]) -> bool:
    return any(isinstance(spec.loss, GrpoLoss) for spec in training_specs(jobs))


def shared_score(jobs: Sequence[JobRecord]) -> str | None:
    """For members with rewards: the first score that is graded in the same way for all."""
    for choices in zip(*map(_score_choices, training_specs(jobs)), strict=True):
        if choices[0] and _are_same(choices):
            return str(choices[0][0])
    return None


def _score_choices(spec: Spec) -> list[tuple[str, object] | None]:
    """Its own metric, its first grader and its first reward, each with how it is graded."""
    rewards = spec.loss.rewards if isinstance(spec.loss, GrpoLoss) else []
    ways: dict[str, object] = {spec.loss.score: rewards} if isinstance(spec.loss, GrpoLoss) else {}
    ways |= {each.label: each.model_copy(update={"weight": 1}) for each in spec.named_graders.values()}
    first_grader = next((each.label for each in spec.evaluation.named_graders.values()), None)
    first_reward = rewards[0].label if rewards and rewards[0].weight > 0 else None  # Less of a penalty is better.
    return [(name, ways[name]) if name in ways else None for name in (spec.metric, first_grader, first_reward)]


def same_pairs(jobs: Sequence[JobRecord], evidence: Evidence) -> bool:
    """Members hold out the same rows, but one can drop some as too long."""
    return len(set(side_by_side(evidence.judged, jobs)) - {None}) <= 1


def same_targets(jobs: Sequence[JobRecord], evidence: Evidence) -> bool:
    """A loss is the held-out text's log-likelihood per target, so as many targets make two comparable."""
    counts = set(side_by_side(evidence.targets, jobs))
    if None not in counts:
        return len(counts) == 1
    return len(counts) <= 2 and all(job.spec.model == jobs[0].spec.model for job in jobs)
