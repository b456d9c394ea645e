"""Finding a message in what a template makes of it, by rendering it with a sentinel at its end."""

from tuneyard.reading.records import Message


def sentinel(index: int) -> str:
    # Digits and tildes pass unchanged through trim, upper and tojson.
    return f"~7150394826:{index}~"


def with_sentinel(message: Message, index: int) -> Message:
    # It goes before trailing spaces, so that a template that trims still does.
    content = message["content"]
    body = content.rstrip()
    return message | {"content": body + sentinel(index) + content[len(body) :]}


def after_sentinel(text: str, index: int) -> str | None:
    _, found, tail = text.rpartition(sentinel(index))
    return tail if found else None
