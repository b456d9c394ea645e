"""Ideas for speed whose gain is not known. Each is a function that changes the trainer inside a rank.

A rank applies them if `site/` is on its PYTHONPATH and its spec names them, as in
`metadata: {ideas: {"head:use_chunks_of": [8192]}}`. `benchmarks.kit.experiments` runs each with and without.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

# How often each idea took effect, by its function's name. One that the trainer has grown away from stays at 0.
effects: Counter[str] = Counter()


def instead_of(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the original's place, and is given the original as its first argument."""
    original = getattr(owner, name)

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, name, lambda *arguments, **named: function(original, *arguments, **named))

    return install
