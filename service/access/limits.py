"""What a project's limits refuse at once. Placement sees to the rest of its quota."""

import math

from tuneyard.core.jobs.projects import LimitReachedError
from tuneyard.core.spec import Resources
from tuneyard.core.spec.parsing import SpecError

from .directory import Directory


def check_queue(queued: int, project: str, directory: Directory, more: int = 1) -> None:
    if (most := directory.limits(project).max_queued_jobs) is not None and queued + more > most:
        lack = f", so there is no room for {more} more" if more > 1 else ""
        raise LimitReachedError(
            f"The project {project} has {queued:,} queued or paused jobs, and may have {most:,}{lack}. "
            "Wait for some to start, cancel some, or have its max_queued_jobs raised."
        )


def room_left(stored: int, project: str, directory: Directory) -> float:
    most = directory.limits(project).max_stored_bytes
    return math.inf if most is None else most - stored


def check_room(stored: int, more: int, project: str, directory: Directory) -> None:
    if more > (left := room_left(stored, project, directory)):
        raise LimitReachedError(
            f"The project {project} has {stored:,} bytes in storage, and may have {stored + left:,}. "
            "Delete jobs or files, or have its max_stored_bytes raised."
        )


def allowed_priority(priority: int, project: str, directory: Directory) -> int:
    highest = directory.limits(project).max_priority
    return priority if highest is None else min(priority, highest)


def check_priority(priority: int, project: str, directory: Directory) -> None:
    if priority > (highest := allowed_priority(priority, project, directory)):
        raise SpecError.at("priority", f"is {priority}, and the project {project} may ask for {highest} at most")


def check_size(resources: Resources, project: str, directory: Directory) -> None:
    quota = directory.limits(project).gpu_quota
    if quota is not None and resources.ranks > quota:
        message = f"need {resources.ranks} GPUs, and the quota of the project {project} is {quota}"
        raise SpecError.at("resources", f"{message}; ask for fewer, or have the quota raised")
