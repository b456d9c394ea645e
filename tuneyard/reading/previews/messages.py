"""What is asked of a preview, and what it answers. The service imports only this, and none of the readers."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tuneyard.core.spec import Columns
from tuneyard.core.spec.data import Encoding
from tuneyard.core.spec.graders import Graders
from tuneyard.core.spec.methods import Feedback
from tuneyard.core.spec.types import Name, Section

from ..report import Unit


class PreviewOptions(Section):
    """The keys of a spec's `data`, or of one of its sources, that decide how rows are read."""

    columns: Columns = Columns()
    system: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    text_mode: Literal["documents", "blocks"] = "documents"
    split_text_by: Literal["paragraph", "line", "file"] | None = None
    format: Literal["json", "csv", "text"] | None = None
    encoding: Encoding | None = None
    sheet: Name | None = None
    graders: Graders = Field(default=[])
    """Those of `evaluation.graders` and `loss.rewards`, whose templates can read further columns."""
    responses: Literal["required", "optional", "expected", "unused"] = "required"
    """They are `optional` in an `evaluate` job that names its graders, only `expected` by the graders with GRPO, and
    `unused` with `data.from_teacher`."""
    feedback: Feedback | None = None
    """`pairs` for DPO, SimPO and ORPO, and `labels` for KTO."""


class PreviewRequest(BaseModel):
    path: Path
    is_whole: bool
    """Otherwise the path has only the file's start."""
    options: PreviewOptions


class ExamplePart(BaseModel):
    role: str = Field(
        description="A message's role, `text` or `input_ids`. An answer's can be `chosen`, `rejected`, `desirable`, "
        "`undesirable` or `expected`."
    )
    content: str


class PreviewRow(BaseModel):
    line: int
    cells: list[str] = Field(description="One for each of the columns.")
    example: list[ExamplePart] = Field(default=[], description="Before the chat template. Empty if it gives none.")
    problem: str | None = Field(default=None, description="Why it gives none.")
    notes: list[str] = []
    ignored_columns: list[str] = []


class MissingColumn(BaseModel):
    part: str = Field(description="The key of `data.columns` that names it.")
    column: str


class FilePreview(BaseModel):
    """Long texts, long chats and wide rows are cut."""

    unavailable: str | None = Field(default=None, description="Why there is no preview. A job may still read the file.")
    error: str | None = Field(default=None, description="Why a job could not read the file, or would refuse it.")
    warnings: list[str] = []
    columns: list[str] = []
    missing: list[MissingColumn] = Field(default=[], description="Mapped, but not in the first rows.")
    needs_mapping: bool = Field(default=False, description="Whether none of the columns are known to make an example.")
    unit: Unit = Field(default="line", description="What a row's `line` counts.")
    rows: list[PreviewRow] = []
