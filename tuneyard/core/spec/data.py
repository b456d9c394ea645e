"""What a job trains on, and how it is read."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, JsonValue, Tag, model_validator

from .columns import Columns
from .types import Count, Name, Reference, Section, Seed, json_kind, refuse

# Of blocks, parts of documents and evaluation windows, where the spec has no `max_length`.
BLOCK_LENGTH = 2048
LONGEST_TEMPLATE = 100_000
JINJA = re.compile(r"\{[{%]")


def _known_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        refuse('should be the name of a text encoding, such as "utf-8", "cp1251" or "shift_jis"')
    return encoding


Encoding = Annotated[Name, AfterValidator(_known_encoding)]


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

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, values: Any) -> Any:
        for key in Source.model_fields if isinstance(values, dict) else ():
            if key in values:
                refuse(f'belongs outside the dataset, as in {{"source": {{"dataset": ...}}, "{key}": ...}}', key=key)
        return values


def _form(value: Any) -> str | None:
    """None for an object that names no data."""
    if isinstance(value, Source) or (isinstance(value, dict) and "source" in value):
        return "<source>"
    return None if isinstance(value, dict) and "dataset" not in value else json_kind(value)


def _one_of_forms(forms: str) -> Discriminator:
    return Discriminator(_form, custom_error_type="source", custom_error_message=f"should be {forms}")


_Named = Annotated[Reference, Tag("<text>")]
_OnHub = Annotated[HubDataset, Tag("<object>")]
DataSource = Annotated[_Named | _OnHub, _one_of_forms('one file or folder, or a hub dataset as {"dataset": ...}')]


class Source(Section):
    """A data source with its own settings."""

    source: DataSource
    """An uploaded file's id, a file, a folder, an `s3://` URL or a hub dataset."""
    columns: Columns | None = None
    """Overrides `data.columns`."""
    encoding: Encoding | None = None
    """Overrides `data.encoding`."""
    sheet: Name | None = None
    """The sheet of an .xlsx file to read, if several hold data."""
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    """How often each example appears in an epoch. 0.5 uses half of them, chosen by the seed."""
    max_examples: Count | None = None
    """Use only the source's first rows or blocks, up to this many, before `weight` applies."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, values: Any) -> Any:
        for key in HubDataset.model_fields if isinstance(values, dict) else ():
            if key in values:
                inside = '"dataset": ...' if key == "dataset" else f'"dataset": ..., "{key}": ...'
                refuse(f'is for a hub dataset, and belongs inside "source", as in {{"source": {{{inside}}}}}', key=key)
        return values


_FORMS = 'a file or folder, a hub dataset as {"dataset": ...}, or either with settings as {"source": ...}'
_WithSettings = Annotated[Source, Tag("<source>")]
_Entry = Annotated[_Named | _OnHub | _WithSettings, _one_of_forms(_FORMS)]
DataSources = Annotated[
    _Named | _OnHub | _WithSettings | Annotated[list[_Entry], Field(min_length=1, max_length=1000), Tag("<list>")],
    _one_of_forms(f"{_FORMS}, or a list of them"),
]


class FromTeacher(Section):
    """Train on what the teacher writes. The rows supply only the prompts."""

    max_new_tokens: Annotated[int, Field(ge=1, le=2**24)] = 1024
    """The longest continuation. `data.max_length` also limits the prompt and continuation together."""
    temperature: Annotated[float, Field(ge=0)] = 0.7
    """The sampling temperature; 0 is greedy. The model's own penalties and cut-offs are not applied."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample from the likeliest tokens that make up this much probability."""
    prompt_characters: Count = 128
    """How many characters at the start of a plain text form its prompt."""


_Length = Annotated[int, Field(ge=2, le=2**24)]
_System = Annotated[str, Field(min_length=1, max_length=100_000)]
_TemplateOptions = Annotated[dict[str, JsonValue], Field(max_length=100)]
_ChatTemplate = Annotated[str, Field(min_length=1, max_length=LONGEST_TEMPLATE)]
_TextMode = Literal["documents", "blocks"]
_TextUnit = Literal["paragraph", "line", "file"]
_Format = Literal["json", "csv", "text"]
_Share = Annotated[float, Field(ge=0, le=1)]


class Data(Section):
    train: DataSources
    """The training data: an uploaded file's id, a file, a folder, an `s3://` URL or a hub dataset. It can also be an
    object with a `source` and its own settings, or a list of any of these."""
    eval: DataSources | None = None
    """The evaluation (validation) data, in the same forms."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The fraction of `train` to hold out instead of `eval`, chosen by the seed. Each side gets at least one
    example."""
    split_seed: Seed | None = None
    """The seed that chooses the held-out examples, and those of them that are graded. Null is `training.seed`."""
    max_length: _Length | None = None
    """The maximum sequence length in tokens. Longer examples are truncated on the right and reported. With null, a
    chat may fill the model's context, and text is split every 2,048 tokens."""
    max_examples: Count | None = None
    """Train on at most this many rows or blocks, taken equally from the start of each source. Later rows are counted
    but not checked. The rows for `eval_fraction` are read in addition."""
    shuffle: bool = True
    """Shuffle the examples in each epoch, by the seed. False keeps the file order."""
    train_on: Literal["assistant", "all"] = "assistant"
    """Which tokens of a chat count in the loss. `all` trains on every token, whatever a turn's `weight`."""
    columns: Columns = Columns()
    """Which columns to use, if they are not detected correctly."""
    system: _System | None = None
    """A system message for every chat that has none."""
    template_options: _TemplateOptions = {}
    """Variables for the chat template, such as `enable_thinking`. A row's own values take precedence."""
    chat_template: _ChatTemplate | None = None
    """A chat template to use and export instead of the model's: Jinja text, a file, another model (a hub id may end in
    `@<revision>`), or `default` for the built-in one."""
    template_tokens: Annotated[list[Name], Field(max_length=1000)] = []
    """Special tokens to add for `chat_template`. Those of another model's template are added automatically. Unlike
    `model.special_tokens`, they stay ordinary text inside a message."""
    text_mode: _TextMode = "documents"
    """Whether plain text gives one example per document, or is joined and cut into blocks of `max_length` tokens."""
    split_text_by: _TextUnit | None = None
    """How a text file is split into documents. Null means paragraphs, or the whole file with `blocks`."""
    format: _Format | None = None
    """How to read files that are not Parquet, Arrow or .xlsx. Null detects it from each file's content and name."""
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark, such as `cp1251`. Null is UTF-8."""
    skip_invalid_rows: bool = False
    """Report invalid rows and continue without them. Otherwise they stop the job before training."""
    max_dropped_fraction: _Share = 0.5
    """Stop before training if more than this fraction of the rows would be dropped. 1 allows any."""
    from_teacher: FromTeacher | None = None
    """Train on a teacher's continuations of the rows' prompts."""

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

    def settings_of(self, sources: DataSources | None) -> list[Source]:
        """Each of `train` or `eval`, with the columns and the encoding that apply to it."""
        return [
            each.model_copy(
                update={"columns": each.columns or self.columns, "encoding": each.encoding or self.encoding}
            )
            for each in _as_sources(sources)
        ]

    @property
    def template_name(self) -> str | None:
        return template_name_in(self.chat_template)

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction > 0


class EvaluationData(Section):
    """It is read as training data is. To score a job as it was trained, repeat its `columns` and `system`."""

    eval: DataSources
    """The data, in any form that `data.train` takes. With graders that need no expected answer, prompts will do."""
    split_seed: Seed | None = None
    """The seed that chooses the examples that are graded. Null is 42."""
    max_length: _Length | None = None
    """As for training."""
    max_examples: Count | None = None
    """Read at most this many rows or blocks."""
    columns: Columns = Columns()
    """As for training."""
    system: _System | None = None
    """As for training."""
    template_options: _TemplateOptions = {}
    """As for training."""
    chat_template: _ChatTemplate | None = None
    """As for training, but it can add no tokens."""
    text_mode: _TextMode = "documents"
    """As for training."""
    split_text_by: _TextUnit | None = None
    """As for training."""
    format: _Format | None = None
    """As for training."""
    encoding: Encoding | None = None
    """As for training."""
    skip_invalid_rows: bool = False
    """As for training."""
    max_dropped_fraction: _Share = 0.5
    """As for training."""


def template_name_in(chat_template: str | None) -> str | None:
    """The file or the model that it names. None for a template's text, and for the built-in one."""
    given = chat_template or "default"
    return None if given == "default" or JINJA.search(given) else given


def listed(sources: DataSources | None) -> list[str | HubDataset]:
    """What each entry names, without its settings."""
    return [each.source for each in _as_sources(sources)]


def _as_sources(sources: DataSources | None) -> list[Source]:
    entries = [] if sources is None else sources if isinstance(sources, list) else [sources]
    return [each if isinstance(each, Source) else Source.model_construct(source=each) for each in entries]
