"""What the keys of a row mean."""

from typing import Annotated

from pydantic import Field

from tuneyard.core.spec.types import Name, Section


class Columns(Section):
    """Which column or key holds what. A path such as `answers.text.0` reaches inside a value."""

    messages: Name | None = None
    """A chat's turns."""
    tools: Name | None = None
    """The tools that a chat may call."""
    system: Name | None = None
    """A system message."""
    prompt: Name | None = None
    """The user's message."""
    input: Name | None = None
    """More of the user's message, as in Alpaca's rows."""
    response: Name | None = None
    """The answer to train on."""
    text: Name | None = None
    """Plain text."""
    ignore: Annotated[list[Name], Field(max_length=1000)] = []
    """Columns to leave unread, and keys of messages as `messages.KEY`. `*` stands for all that would stop the job."""
