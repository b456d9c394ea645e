"""Which member's exported model is best, and whether its lead could be chance."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.jobs.sweeps import Metric, Ranked, Ranking, SweepRecord
from tuneyard.core.runs import Summary
from tuneyard.core.storage.blobs import side_by_side
from tuneyard.grading.intervals import Interval, share_interval

from .evidence import Evidence
from .figures import (
    PREFERENCE_ACCURACY,
    has_rewards,
    same_pairs,
    same_targets,
    shared_figure,
    shared_score,
    tie_breaker,
)

# Only so many members' answers are read. The others are compared by their intervals.
MOST_PAIRED = 10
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
    "The members cannot be ranked: their rewards differ, so a higher one need not be a better model. Name a "
    "grader in evaluation.graders, whose score compares any models."
)
_OTHER_ACCURACIES = (
    "The members cannot be ranked: their preference accuracies measure different things, as DPO and KTO measure from "
    "the starting model, and SimPO and ORPO from none. Name a grader in evaluation.graders, whose score compares any "
    "models."
)


class _Entry(NamedTuple):
    job: JobRecord
    value: float
    interval: Interval | None
    graded: int | None = None


def rank(sweep: SweepRecord, jobs: Sequence[JobRecord], evidence: Evidence) -> Ranking:
    done = [(job, job.summary) for job in jobs if job.status is Status.SUCCEEDED and job.summary]
    is_over = all(job.status.has_ended for job in jobs)
    if has_rewards(jobs):
        if (name := shared_score(jobs)) is None:
            return Ranking(verdict=_OTHER_REWARDS)
        metric, entries = _by_score(done, name)
    elif graded_ones := _by_first_score(done):
        metric, entries = graded_ones
    elif name := shared_figure(jobs):
        metric, entries = _by_accuracy(done, evidence) if name == PREFERENCE_ACCURACY else _by_loss(done, name)
    elif done:
        return Ranking(verdict=_OTHER_ACCURACIES)
    else:  # They may yet turn out to have a grader.
        entries = []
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
    entries, jobs = [], [job for job, _ in done]
    name, counted = tie_breaker(jobs), zip(done, side_by_side(evidence.judged, jobs), strict=True)
    for (job, summary), pairs in sorted(counted, key=lambda each: _loss(each[0][1], name)):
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
