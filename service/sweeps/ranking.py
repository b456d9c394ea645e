"""Which member's exported model is best, and whether its lead could be chance."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.jobs.sweeps import Metric, Ranked, Ranking, SweepRecord
from tuneyard.core.runs import Summary
from tuneyard.core.spec import GrpoLoss, Spec
from tuneyard.core.storage.blobs import side_by_side
from tuneyard.grading.intervals import Interval, share_interval

from .evidence import Evidence

# Only so many members' answers are read. The others are compared by their intervals.
MOST_PAIRED = 10
PREFERENCE_ACCURACY = "eval_preference_accuracy"
_Z = NormalDist().inv_cdf(0.975)

_NOT_COMPARABLE = (
    "The members cannot be ranked: their losses are means over different tokens, as with different tokenizers, chat "
    "templates or lengths. Name a grader in evaluation.graders, whose score compares any models."
)
_OTHER_EXAMPLES = (
    "The members cannot be ranked: they were graded on different examples, as when each drops other rows. Give the "
    "held-out examples as data.eval, and only such as every member can use."
)
_OTHER_REWARDS = (
    "The members cannot be ranked: their rewards differ, so a higher one need not be a better model. Set "
    "evaluation.metric to a grader that all of them have."
)


class _Entry(NamedTuple):
    job: JobRecord
    value: float
    interval: Interval | None
    graded: int | None = None


def shared_figure(jobs: Sequence[JobRecord]) -> str:
    """Without graders: the members' own metric if it means the same for all, and else the cross-entropy.

    On preferences it is the accuracy unless they ask for a loss, as the objective's scale depends on `beta`.
    """
    specs = [job.spec for job in jobs if isinstance(job.spec, Spec)]
    feedback = {spec.loss.feedback for spec in specs}
    usual = PREFERENCE_ACCURACY if len(feedback) == 1 and None not in feedback else "eval_loss"
    if not specs or specs[0].is_judged_by_grader or (specs[0].loss.feedback and specs[0].evaluation.metric == "auto"):
        return usual
    meanings = [(spec.metric, spec.loss, spec.loss.learns_from_original and spec.model) for spec in specs]
    return specs[0].metric if all(each == meanings[0] for each in meanings) else usual


def has_rewards(jobs: Sequence[JobRecord]) -> bool:
    return any(isinstance(job.spec, Spec) and isinstance(job.spec.loss, GrpoLoss) for job in jobs)


def shared_reward(jobs: Sequence[JobRecord]) -> str | None:
    """The score that members with rewards are judged by, if it is graded in the same way for all."""
    meanings = [_graded_by(job.spec) for job in jobs if isinstance(job.spec, Spec)]
    name, graders = meanings[0]
    return name if graders and all(each == meanings[0] for each in meanings) else None


def _graded_by(spec: Spec) -> tuple[str, dict[str, object]]:
    graders = {each.label: each for each in spec.named_graders.values()}
    name = spec.metric if spec.is_judged_by_grader and spec.metric != "score" else next(iter(graders), "")
    if name in graders:
        return name, {name: graders[name].model_dump(exclude={"weight"})}
    return name, {each.label: each for each in spec.loss.rewards} if isinstance(spec.loss, GrpoLoss) else {}


def same_pairs(jobs: Sequence[JobRecord], evidence: Evidence) -> bool:
    """Members hold out the same rows, but one can drop some as too long."""
    return len(set(side_by_side(evidence.judged, jobs)) - {None}) <= 1


def same_targets(jobs: Sequence[JobRecord], evidence: Evidence) -> bool:
    """A loss is the held-out text's log-likelihood per target, so as many targets make two comparable."""
    counts = set(side_by_side(evidence.targets, jobs))
    if None not in counts:
        return len(counts) == 1
    return len(counts) <= 2 and all(job.spec.model == jobs[0].spec.model for job in jobs)


def rank(sweep: SweepRecord, jobs: Sequence[JobRecord], evidence: Evidence) -> Ranking:
    done = [(job, job.summary) for job in jobs if job.status is Status.SUCCEEDED and job.summary]
    is_over = all(job.status.has_ended for job in jobs)
    if not has_rewards(jobs):
        name = shared_figure(jobs)
        by_figure = _by_accuracy(done, evidence) if name == PREFERENCE_ACCURACY else _by_loss(done, name)
        metric, entries = _by_first_score(done) or by_figure
    elif reward := shared_reward(jobs):
        metric, entries = _by_score(done, reward)
    else:
        return Ranking(verdict=_OTHER_REWARDS)
    if not entries:
        return Ranking(verdict=f"No member has succeeded with a held-out figure{'' if is_over else ' yet'}.")
    if not metric.is_score and not same_targets([entry.job for entry in entries], evidence):
        return Ranking(verdict=_NOT_COMPARABLE)
    if metric.name == PREFERENCE_ACCURACY and not same_pairs([entry.job for entry in entries], evidence):
        return Ranking(verdict=_OTHER_EXAMPLES)
    is_graded = metric.is_score and metric.name != PREFERENCE_ACCURACY
    first = entries[:MOST_PAIRED] if is_graded and len(entries) > 1 else []
    if len(set(side_by_side(lambda entry: evidence.examples(entry.job, metric.name), first)) - {None}) > 1:
        return Ranking(verdict=_OTHER_EXAMPLES)

    values = {member.id: member.values for member in sweep.members}
    ranked = []
    for place, (job, value, interval, graded) in enumerate(entries):
        paired = evidence.paired_gap(entries[0].job, job, metric.name) if 0 < place < len(first) else None
        gap = paired or (_unpaired_gap(entries[0], entries[place], metric) if place else None)
        ranked.append(
            Ranked(
                id=job.id,
                values=values[job.id],
                rank=place + 1,
                value=value,
                count=graded,
                interval=interval,
                gap_interval=gap,
                is_paired=paired is not None,
                within_noise=None if gap is None else gap[0] <= 0,
            )
        )
    # Where there are paired verdicts, the cruder ones of the members further behind do not overrule them.
    rivals = [each for each in ranked if each.is_paired] or ranked[1:]
    doubts = {each.within_noise for each in rivals}
    within_noise = True if True in doubts else False if doubts == {False} else None
    verdict = _verdict(ranked, metric, within_noise, is_over)
    return Ranking(metric=metric, ranking=ranked, best=ranked[0].id, within_noise=within_noise, verdict=verdict)


def _by_first_score(done: list[tuple[JobRecord, Summary]]) -> tuple[Metric, list[_Entry]] | None:
    names = {next(iter(summary.scores), None) for _, summary in done}
    if len(names) != 1 or (name := names.pop()) is None:
        return None
    metric, entries = _by_score(done, name)
    return (metric, entries) if entries else None


def _by_score(done: list[tuple[JobRecord, Summary]], name: str) -> tuple[Metric, list[_Entry]]:
    """Of equal scores, the lower loss goes first."""
    by_loss = sorted(done, key=lambda each: _loss(each[1], "eval_loss"))
    scores = [(job, summary.scores[name]) for job, summary in by_loss if name in summary.scores]
    entries = [_Entry(job, each.model, each.interval, each.count) for job, each in scores if each.model is not None]
    return Metric(name=name, is_score=True), sorted(entries, key=lambda entry: -entry.value)


def _by_accuracy(done: list[tuple[JobRecord, Summary]], evidence: Evidence) -> tuple[Metric, list[_Entry]]:
    entries = []
    done = sorted(done, key=lambda each: _loss(each[1], "eval_loss"))
    for (job, summary), pairs in zip(done, side_by_side(evidence.judged, [job for job, _ in done]), strict=True):
        if summary.exported_eval and (share := summary.exported_eval.eval_preference_accuracy) is not None:
            entries.append(_Entry(job, share, share_interval(share, pairs) if pairs else None, pairs))
    return Metric(name=PREFERENCE_ACCURACY, is_score=True), sorted(entries, key=lambda entry: -entry.value)


def _by_loss(done: list[tuple[JobRecord, Summary]], name: str) -> tuple[Metric, list[_Entry]]:
    entries = []
    for job, summary in done:
        if math.isfinite(value := _loss(summary, name)):
            margin = _Z * _loss(summary, f"{name}_error")
            entries.append(_Entry(job, value, (value - margin, value + margin) if math.isfinite(margin) else None))
    return Metric(name=name, is_score=False), sorted(entries, key=lambda entry: entry.value)


def _loss(summary: Summary, name: str) -> float:
    value = getattr(summary.exported_eval, name, None)
    return math.inf if value is None else float(value)


def _unpaired_gap(best: _Entry, other: _Entry, metric: Metric) -> Interval | None:
    """From each figure's own interval, as if their examples were not the same."""
    high, low = (best, other) if metric.is_score else (other, best)
    if high.interval is None or low.interval is None:
        return None
    gap = high.value - low.value
    return (
        gap - math.hypot(high.value - high.interval[0], low.interval[1] - low.value),
        gap + math.hypot(high.interval[1] - high.value, low.value - low.interval[0]),
    )


def _verdict(ranked: list[Ranked], metric: Metric, within_noise: bool | None, is_over: bool) -> str:
    so_far, figure = "" if is_over else " so far", f"{metric.name} {ranked[0].value:.4g}"
    if len(ranked) == 1:
        return f"Only one member has a result{so_far}: {figure}."
    lead = f"The best{so_far} has {figure}, and the next {ranked[1].value:.4g}."
    if within_noise is None:
        return f"{lead} There is no measure of this figure's noise."
    if not within_noise:
        return f"{lead} The lead is larger than the noise."
    tied = sum(bool(each.within_noise) for each in ranked)
    others = "1 other member" if tied == 1 else f"{tied} other members"
    return f"{lead} The lead is within the noise: {others} may be as good. More held-out examples would tell."
