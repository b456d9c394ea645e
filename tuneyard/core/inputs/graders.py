"""What is wrong with a spec's graders that the spec alone cannot show: endpoints, patterns and schemas."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache

from ..endpoints import Endpoint
from ..sandbox import patterns
from ..sandbox.process import Sandbox, SandboxError
from ..spec.graders import Grader, Http, Json, Judge, Regex, SingleGrader, single_graders
from ..spec.parsing import MAX_PROBLEMS, Problem
from ..text import printable


def grader_problems(
    graders: Mapping[str, Grader], endpoints: Mapping[str, Endpoint], project: str | None
) -> list[Problem]:
    """`graders` are by the key that names each."""
    singles = dict(single_graders(graders))
    usable = {name: endpoint for name, endpoint in endpoints.items() if endpoint.is_open_to(project)}
    flaws = dict(_unusable_endpoints(singles, usable)) | _flawed_patterns(singles)
    return [Problem(field=field, message=printable(message)) for field, message in flaws.items()][:MAX_PROBLEMS]


def _unusable_endpoints(graders: dict[str, SingleGrader], usable: dict[str, Endpoint]) -> Iterator[tuple[str, str]]:
    """Another project's endpoint looks like one that does not exist."""
    for key, grader in graders.items():
        if isinstance(grader, Judge | Http):
            is_judge = isinstance(grader, Judge)
            fitting = [name for name, endpoint in usable.items() if (endpoint.model is not None) == is_judge]
            if grader.endpoint not in fitting:
                choice = f"choose from {', '.join(fitting)}, or " if fitting else ""
                message = (
                    f"there is no {grader.type} endpoint called {grader.endpoint}; {choice}have it added to "
                    f"TUNEYARD_GRADER_ENDPOINTS, {'with' if is_judge else 'without'} a model"
                )
                yield f"{key}.endpoint", message


def _flawed_patterns(graders: dict[str, SingleGrader]) -> dict[str, str]:
    regexes = {key: (each.pattern, each.group or 0) for key, each in graders.items() if isinstance(each, Regex)}
    schemas = {key: each.schema for key, each in graders.items() if isinstance(each, Json) and each.schema is not None}
    if not regexes and not schemas:
        return {}
    try:
        return _compile(json.dumps([regexes, schemas]))
    except SandboxError as error:
        return {next(iter(regexes | schemas)): f"compiling the graders' patterns and schemas {error}"}


@lru_cache(maxsize=32)  # A sweep's members have the same ones.
def _compile(arguments: str) -> dict[str, str]:
    """All share one limit, which thus bounds a submission."""
    with Sandbox() as sandbox:
        return sandbox.call(patterns.find_flaws, *json.loads(arguments), seconds=patterns.SECONDS)
