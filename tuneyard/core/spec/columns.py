"""What the keys of a row mean."""

from typing import Annotated

from pydantic import Field

from .types import Name, Section, one_of

Template = Annotated[str, Field(min_length=1, max_length=100_000)]


class Columns(Section):
    """Maps a row's columns or keys to their roles. A path such as `answers.text.0` reaches inside a value.

    The system message, prompt, response and text may be a template, such as `Subject: {subject}`.
    """

    messages: Name | None = None
    """The list of a chat's messages."""
    tools: Name | None = None
    """The tools that a chat may call."""
    system: Template | None = None
    """A system message."""
    prompt: Template | None = None
    """The user's message."""
    input: Name | None = None
    """Text that is appended to the user's message, as in Alpaca."""
    reasoning: Name | None = None
    """The reasoning that comes before the last answer."""
    response: (
        Annotated[
            Template | Annotated[list[Name], Field(min_length=1, max_length=1000)],
            one_of("a column, a template, or a list of columns"),
        ]
        | None
    ) = None
    """The answer to train on. A list of columns gives a JSON object with those keys."""
    chosen: Name | None = None
    """The better answer of a pair, or the whole conversation that ends on it."""
    rejected: Name | None = None
    """The worse one."""
    label: Name | None = None
    """For KTO, a column that is 1 or true where the answer is desirable, and 0 or false where it is not."""
    text: Template | None = None
    """Plain text."""
    weight: Name | None = None
    """A column that is 1 or true in the rows to train on, and 0 or false in the rows to skip."""
    ignore: Annotated[list[Name], Field(max_length=1000)] = []
    """Unused columns that should not stop the job, or `*` for all. Name a message's key as `messages.KEY`."""
