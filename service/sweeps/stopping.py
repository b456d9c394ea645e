"""The median rule, which stops hopeless members. Any number of replicas can apply it at once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any, NamedTuple

from tuneyard.core import runs
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.jobs.sweeps import StopEarly, SweepRecord
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.runs import SCORE_PREFIX
from tuneyard.core.spec import Spec
from tuneyard.core.storage.outputs import Outputs
from tuneyard.core.store.job_store import UnknownJobError
from tuneyard.core.store.sweep_store import SweepStore, UnknownSweepError

from ..http import reading
from .evidence import Evidence
from .figures import (
    PREFERENCE_ACCURACY,
    has_rewards,
    same_pairs,
    same_targets,
    shared_figure,
    shared_score,
    training_specs,
)


class Course(NamedTuple):
    """A member's evaluations after its first step. Lower figures are better."""

    id: str
    # The fraction of its steps, and the figure of the model that it would export if it ended there.
    points: list[tuple[float, float]]
    can_succeed: bool
    may_stop: bool

    def at(self, fraction: float) -> float | None:
        """None unless it has got so far."""
        earlier = [figure for reached, figure in self.points if reached <= fraction]
        return earlier[-1] if earlier and self.points[-1][0] >= fraction else None


class Hopeless(NamedTuple):
    course: Course
    leader: Course
    peers: list[float]


def hopeless(courses: Sequence[Course], rule: StopEarly) -> Iterator[Hopeless]:
    alive = [course for course in courses if course.can_succeed and course.points]
    leader = min(alive, key=lambda course: course.points[-1][1], default=None)
    for course in alive:
        fraction, figure = course.points[-1]
        if leader and course.may_stop and figure > leader.points[-1][1] and rule.after <= fraction < 1:
            peers = [found for other in courses if other is not course and (found := other.at(fraction)) is not None]
            if len(peers) >= rule.min_peers and 2 * sum(each < figure for each in peers) > len(peers):
                yield Hopeless(course, leader, peers)


@dataclass
class _Evaluations:
    """The evaluations' rows that have been read from one attempt's metrics."""

    output: str | None
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    last_step: int = 0
    is_complete: bool = False


class EarlyStopper:
    def __init__(self, store: SweepStore, outputs: Outputs, evidence: Evidence) -> None:
        self._store, self._outputs, self._evidence = store, outputs, evidence
        self._read: dict[str, dict[str, _Evaluations]] = {}

    def review(self) -> None:
        tickets = self._store.tickets()
        unfinished = {ticket.sweep for ticket in tickets}
        self._read = {sweep_id: read for sweep_id, read in self._read.items() if sweep_id in unfinished}
        for sweep_id in {ticket.sweep for ticket in tickets if ticket.sweep and ticket.lease}:
            with suppress(UnknownSweepError):
                if (sweep := self._store.sweep(sweep_id)).stop_early:
                    self._review(sweep, sweep.stop_early)

    def _review(self, sweep: SweepRecord, rule: StopEarly) -> None:
        members = self._store.members(sweep)
        rows = {job.id: self._evaluations(sweep, job) for job in members if job.attempt and job.progress.total_steps}
        if not (jobs := [job for job in members if rows.get(job.id)]):
            return
        if (name := _figure(members, rows[jobs[0].id][-1])) is None:
            return
        are_comparable = same_pairs if name == PREFERENCE_ACCURACY else same_targets
        if not name.startswith(SCORE_PREFIX) and not are_comparable(jobs, self._evidence):
            return
        sign, seen = _sign(name), {job.id: job.progress.held_out for job in jobs}
        for course, leader, peers in hopeless([_course(job, rows[job.id], name) for job in jobs], rule):
            fraction, figure = course.points[-1]
            others = f"the median of {len(peers)} other members" if len(peers) > 1 else "that of another member"
            why = (
                f"Stopped early by its sweep: at {fraction:.0%} of its steps its {name.removeprefix(SCORE_PREFIX)} was "
                f"{sign * figure:.4g}, and {others} {sign * median(peers):.4g}. Resume it to let it finish."
            )
            with suppress(JobStateError, UnknownJobError):
                self._store.apply(course.id, transitions.stop_early, other=leader.id, seen=seen, why=why)

    def _evaluations(self, sweep: SweepRecord, job: JobRecord) -> list[dict[str, Any]]:
        """Only what is new is read."""
        known = self._read.setdefault(sweep.id, {})
        if (read := known.get(job.id)) is None or read.output != job.output:
            read = known[job.id] = _Evaluations(job.output)
        if not read.is_complete and (file := self._outputs.open(job, runs.METRICS)):
            # A resumed run goes back to its checkpoint, and writes the later rows again.
            start = min(read.last_step, job.progress.step)
            read.rows = {step: row for step, row in read.rows.items() if step < start}
            with file.content as content, suppress(ValueError):
                for row in reading.metrics_from(content, start):
                    read.last_step = row["step"]
                    if row["kind"] == "eval" and row["step"]:
                        read.rows[row["step"]] = row
        read.is_complete = job.status is not Status.RUNNING
        return list(read.rows.values())


def _figure(jobs: Sequence[JobRecord], row: dict[str, Any]) -> str | None:
    """A score, if every evaluation of every member is graded. None if the members have no figure in common."""
    specs = training_specs(jobs)
    is_graded = all(spec.is_judged_by_grader for spec in specs)
    if has_rewards(jobs):
        return SCORE_PREFIX + score if is_graded and (score := shared_score(jobs)) else None
    if not is_graded:
        return shared_figure(jobs)
    named = (SCORE_PREFIX + grader.label for spec in specs for grader in spec.named_graders.values())
    return next(named, None) or next((name for name in row if name.startswith(SCORE_PREFIX)), SCORE_PREFIX)


def _sign(name: str) -> int:
    """What makes a lower figure the better one."""
    return -1 if name.startswith(SCORE_PREFIX) or name == PREFERENCE_ACCURACY else 1


def _course(job: JobRecord, rows: list[dict[str, Any]], name: str) -> Course:
    """A member chooses its best checkpoint by its own metric, which need not be the sweep's."""
    rows = [row for row in rows if row.get(name) is not None]
    exported = rows
    if isinstance(job.spec, Spec) and job.spec.checkpoint.export == "best":
        own = SCORE_PREFIX * job.spec.is_judged_by_grader + job.spec.metric
        own = own if all(row.get(own) is not None for row in rows) else name
        exported = list(accumulate(rows, partial(min, key=lambda row: _sign(own) * row[own])))
    steps = job.progress.total_steps or 1
    points = [(row["step"] / steps, _sign(name) * chosen[name]) for row, chosen in zip(rows, exported, strict=True)]
    return Course(job.id, points, job.can_succeed, may_stop=job.status is Status.RUNNING and not job.is_spared)
