"""Showing users' text as text."""


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
