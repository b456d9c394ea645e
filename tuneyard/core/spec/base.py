"""What every kind of job has, which is all that the queue, the workers and storage know of one."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, JsonValue, SerializerFunctionWrapHandler, model_serializer

from .data import HubDataset
from .graders import Grader, columns_read
from .model import Model, ModelOptions, as_options
from .resources import Resources
from .types import Name, Section, one_of

TEMPLATE_KEY = "data.chat_template"


class Stage(StrEnum):
    """A kind has one or more of these, in this order, and not the first alone."""

    # One process with no slot, under the limits on preparation. It is no attempt, and once done it stays done.
    PREPARE = "prepare"
    # A rank on each slot of `resources`.
    RUN = "train"
    # One process with no slot. After `RUN` it goes on under the same lease, on node 0.
    EXPORT = "export"

    @property
    def holds_slots(self) -> bool:
        return self is Stage.RUN


def _own_keys_first(keys: dict[str, Any]) -> dict[str, Any]:
    """The order in which a spec is shown, and which the reference and the dashboard's form follow."""
    for key in ("resources", "priority", "max_attempts", "metadata"):
        if key in keys:
            keys[key] = keys.pop(key)
    return keys


def _order_schema(schema: dict[str, Any]) -> None:
    _own_keys_first(schema["properties"])


class BaseSpec(Section):
    model_config = ConfigDict(json_schema_extra=_order_schema)

    stages: ClassVar[tuple[Stage, ...]]
    # The artifact that the job is run for.
    result: ClassVar[str]
    # It only lends a model to chats, so it yields to all other work, and keeps nothing from being deleted.
    is_server: ClassVar[bool] = False

    version: Annotated[int, Field(ge=1, le=1), one_of("1, the only version that this release reads")] = 1
    """The spec's format."""
    kind: str
    name: Name | None = None
    """Shown in lists and in the model card. It need not be unique."""
    model: Model
    """A hub id, a folder, an `s3://` URL, `job:<id>` or an alias, or an object with that as its `name`."""
    resources: Resources = Resources()
    """Where and how fast the job runs."""
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Higher runs first among its project's jobs. Below 0 it also yields to other projects'."""
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 3
    """The most crashes in a row with no new checkpoint between them. The cluster's faults do not count."""
    metadata: Annotated[dict[str, JsonValue], Field(max_length=100)] = {}
    """Yours: stored and returned as it is."""

    @model_serializer(mode="wrap")
    def _in_order(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """A return type would take the place of the spec's schema in the OpenAPI document."""
        return _own_keys_first(dump(self))

    @property
    def first_attempt_stage(self) -> Stage:
        """Where each attempt begins."""
        return next(stage for stage in self.stages if stage is not Stage.PREPARE)

    def exports_after(self, stage: Stage) -> bool:
        return stage is Stage.RUN and Stage.EXPORT in self.stages

    @property
    def takes_slots(self) -> bool:
        return Stage.RUN in self.stages

    @property
    def tool(self) -> str | None:
        """The program that its worker must have, for the stages that take no slot."""
        return None

    @property
    def model_options(self) -> ModelOptions:
        return as_options(self.model)

    @property
    def models(self) -> dict[str, ModelOptions]:
        """Every model that the job loads, by the key that names it."""
        return {"model": self.model_options}

    @property
    def data_sources(self) -> dict[str, list[str | HubDataset]]:
        """All data that the job reads, by the key that names it."""
        return {}

    @property
    def named_graders(self) -> dict[str, Grader]:
        """Every grader that the spec spells out, by the key that names it."""
        return {}

    @property
    def graded_columns(self) -> list[str]:
        """The keys of a row that its graders' templates read."""
        return columns_read(self.named_graders)

    @property
    def template_name(self) -> str | None:
        """The file or the model that its chat template comes from."""
        return None

    @property
    def keys_needing_shared_folder(self) -> list[str]:
        """Those in use for which one node reads what another wrote."""
        return []

    @property
    def data_files(self) -> list[str]:
        """The files and folders that the spec names, as it spells them."""
        return [source for named in self.data_sources.values() for source in named if isinstance(source, str)]

    @property
    def file_references(self) -> list[tuple[str, str]]:
        """Every name that may stand for a single file, after its key: the data's, and the chat template's."""
        data = [(key, each) for key, named in self.data_sources.items() for each in named if isinstance(each, str)]
        return data + ([(TEMPLATE_KEY, self.template_name)] if self.template_name else [])

    @property
    def file_names(self) -> list[str]:
        return [name for _, name in self.file_references]

    @property
    def model_references(self) -> dict[str, str]:
        """Every name that may stand for a model, by its key: those that are loaded, and the chat template's."""
        loaded = {key: options.name for key, options in self.models.items()}
        return loaded | ({TEMPLATE_KEY: self.template_name} if self.template_name else {})

    @property
    def model_names(self) -> list[str]:
        return list(self.model_references.values())
