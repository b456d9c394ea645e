"""The spec of a job that answers chats."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import BaseSpec, Stage
from .model import ModelOptions
from .types import refuse

DEFAULT_IDLE_SECONDS = 300
IdleSeconds = Annotated[float, Field(ge=1, le=24 * 3600)]


class ServeSpec(BaseSpec):
    """Answers chats with a job's model. The first chat starts one, so submit it only to choose where it runs."""

    stages = (Stage.RUN,)
    result = "train.log"
    is_server = True

    kind: Literal["serve"] = "serve"
    """What the job does."""
    idle_seconds: IdleSeconds = DEFAULT_IDLE_SECONDS
    """It ends after this long without a chat, or without a slot."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.resources.ranks > 1:
            refuse("should be one slot on one node, which is all that a server uses", key="resources")
        options = self.model_options
        if options != ModelOptions(name=options.name, trust_remote_code=options.trust_remote_code):
            refuse("is served as it was exported; give only its name and trust_remote_code", key="model")
        return self
