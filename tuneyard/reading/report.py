"""What a reader says of a file, beside its rows."""

from typing import Literal

from pydantic import BaseModel

Unit = Literal["line", "row"]


class FileReport(BaseModel):
    source: str
    format: str
    encoding: str | None = None
    unit: Unit = "line"
    rows: int = 0
    first_unused: int | None = None
    """The first line past `max_examples`."""
    ignored_columns: list[str] = []
    """Those that were passed over as metadata, or under `*` in `columns.ignore`."""
    warnings: list[str] = []


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
