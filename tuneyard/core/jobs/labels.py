"""What users can change of a job at any time: its name, its tags and its notes."""

from typing import Annotated

from pydantic import Field

from ..spec.types import Name, Section, one_of
from .records import EventType, JobChange, JobRecord
from .transitions import JobStateError

MOST_TAGS = 20
LONGEST_NOTES = 10_000

Tag = Annotated[
    str,
    Field(max_length=64, pattern=r"^[^\s,\x00-\x1f\x7f-\x9f]+$", examples=["baseline"]),
    one_of("1 to 64 characters, with no spaces or commas"),
]
_Tags = Annotated[list[Tag], Field(max_length=MOST_TAGS)]


class Labels(Section):
    """A key that is left out stays as it is."""

    name: Name | None = None
    """Null removes it. The spec keeps the name that it was submitted with."""
    tags: _Tags = Field(default=[])
    """In place of all that it has."""
    add_tags: _Tags = Field(default=[])
    remove_tags: _Tags = Field(default=[])
    notes: Annotated[str, Field(max_length=LONGEST_NOTES)] = ""


def relabel(job: JobRecord, now: float, *, labels: Labels) -> JobChange | None:
    """A transition."""
    wanted = labels.model_dump(include={"name", "tags", "notes"}, exclude_unset=True)
    tags = dict.fromkeys([*wanted.get("tags", job.tags), *labels.add_tags])
    wanted["tags"] = [tag for tag in tags if tag not in labels.remove_tags]
    if len(wanted["tags"]) > MOST_TAGS:
        raise JobStateError(f"{job.id} may have {MOST_TAGS} tags. Remove some first.")
    changed = [key for key, value in wanted.items() if getattr(job, key) != value]
    for key in changed:
        setattr(job, key, wanted[key])
    return JobChange(EventType.EDITED, f"Edited: {', '.join(changed)}.") if changed else None
