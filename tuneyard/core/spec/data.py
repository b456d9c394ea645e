"""What a job trains on, and how it is read."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from tuneyard.core.spec.columns import Columns
from tuneyard.core.spec.types import Count, Name, Reference, Section, json_kind, refuse

# Of blocks, parts of documents and evaluation windows, where the spec has no `max_length`.
BLOCK_LENGTH = 2048


class HubDataset(Section):
    """A dataset on the Hugging Face hub."""

    dataset: Reference
    """The dataset's hub id."""
    config: Name | None = None
    """Its configuration, if it has several."""
    split: Name = "train"
    """The split to read."""
    revision: Name | None = None
    """A branch, tag or commit."""


DataSource = Annotated[
    Annotated[Reference, Tag("<text>")] | Annotated[HubDataset, Tag("<object>")],
    Discriminator(json_kind, custom_error_type="source", custom_error_message="should be a file or a hub dataset"),
]


class Source(Section):
    """A source with settings of its own."""

    source: DataSource
    """Any of the forms of `data.train`, but not a list."""
    columns: Columns | None = None
    """In place of `data.columns`."""
    encoding: Name | None = None
    """In place of `data.encoding`."""
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    """How often an epoch takes each of its examples. 0.5 takes a half of them, chosen by the seed."""
    max_examples: Count | None = None
    """Take no more than this many of its examples, the first in file order, before `weight` applies."""


DataSources = Annotated[
    Annotated[Reference, Tag("<text>")]
    | Annotated[HubDataset, Tag("<object>")]
    | Annotated[list[DataSource], Field(min_length=1, max_length=1000), Tag("<list>")],
    Discriminator(json_kind),
]


class FromTeacher(Section):
    """Train on what the teacher writes. The rows supply only the prompts."""

    max_new_tokens: Annotated[int, Field(ge=1, le=2**24)] = 1024
    """`data.max_length` limits the prompt and its continuation together."""
    temperature: Annotated[float, Field(ge=0)] = 0.7
    """0 is greedy. The model's own penalties and cut-offs are not applied."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample from the likeliest tokens that make up this much probability."""
    prompt_characters: Count = 128
    """How much of a plain text's beginning is its prompt."""


class Data(Section):
    train: DataSources
    """An uploaded file's id, a file, a folder, an `s3://` URL or a hub dataset, or a list of them."""
    eval: DataSources | None = None
    """Held-out data, in the same forms."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of `train` to hold out in place of `eval`, chosen by the seed. Each side gets at least one example."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """In tokens. Longer examples are cut on the right and reported. Null cuts nothing: a chat may fill the model's
    context, and text comes in parts of 2,048 tokens."""
    max_examples: Count | None = None
    """Train on no more than this many examples, the first in file order. Later rows are counted, not checked. With
    `eval_fraction`, enough more are read to leave this many for training."""
    shuffle: bool = True
    """A new seeded order each epoch. False takes examples in file order."""
    train_on: Literal["assistant", "all"] = "assistant"
    """Which tokens of a chat are targets. `all` takes every one, whatever a turn's `weight`."""
    columns: Columns = Columns()
    """Needed only where detection goes wrong."""
    system: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """A system message for every chat that has none."""
    template_options: Annotated[dict[str, JsonValue], Field(max_length=100)] = {}
    """Variables for the chat template, such as `enable_thinking`. A row's own come first."""
    chat_template: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """A Jinja template to use and export in place of the model's."""
    text_mode: Literal["documents", "blocks"] = "documents"
    """Plain text as one example per document, or joined and cut into blocks of `max_length` tokens."""
    split_text_by: Literal["paragraph", "line", "file"] | None = None
    """What one document of a text file is. Null is a paragraph, or with blocks the whole file."""
    format: Literal["json", "csv", "text"] | None = None
    """How to read files that are not Parquet or Arrow. Null goes by each file's content and name."""
    encoding: Name | None = None
    """The encoding of files without a byte-order mark, such as `cp1251`. Null detects UTF-8, UTF-16, Windows-1252."""
    skip_invalid_rows: bool = False
    """Report broken rows and go on without them. Otherwise they stop the job before training."""
    from_teacher: FromTeacher | None = None
    """Train on a teacher's continuations of the rows' prompts."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            refuse('should be the name of a text encoding, such as "utf-8", "cp1251" or "shift_jis"')
        return encoding

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.from_teacher is not None and self.text_mode == "blocks":
            refuse('needs one prompt per row, which text_mode "blocks" joins; remove one of them', key="from_teacher")
        if self.eval is not None and self.eval_fraction:
            refuse("cannot be combined with data.eval; keep one of them", key="eval_fraction")
        return self

    @property
    def train_sources(self) -> list[str | HubDataset]:
        return listed(self.train)

    @property
    def eval_sources(self) -> list[str | HubDataset]:
        return listed(self.eval)

    def settings_of(self, sources: str | HubDataset | list[str | HubDataset] | None) -> list[Source]:
        """Each of `train` or `eval`, with the columns and the encoding that apply to it."""
        return [Source(source=each, columns=self.columns, encoding=self.encoding) for each in listed(sources)]

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction > 0


def listed(sources: str | HubDataset | list[str | HubDataset] | None) -> list[str | HubDataset]:
    if sources is None:
        return []
    return sources if isinstance(sources, list) else [sources]
