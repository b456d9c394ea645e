"""Users' regular expressions and JSON Schemas. Call these only in a sandbox."""

import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema_rs import Validator

SECONDS = 2
SCHEMA_LIBRARY = "jsonschema_rs"


def search(pattern: str, text: str, group: int | str) -> str | None:
    """What the first match's group holds, or None."""
    found = re.search(pattern, text)
    return found and found[group]


def fits(schema: str, value: Any) -> bool:
    return _validator(schema).is_valid(value)


@lru_cache(maxsize=32)
def _validator(schema: str) -> "Validator":
    import jsonschema_rs

    # Past its own limit on backtracking it would call the answer invalid, where the grader has failed.
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**62)
    return jsonschema_rs.validator_for(
        json.loads(schema), validate_formats=True, pattern_options=patterns, offline=True
    )


def find_flaws(patterns: dict[str, tuple[str, int | str]], schemas: dict[str, Any]) -> dict[str, str]:
    """From graders' patterns with their groups, and their schemas, to what is wrong at each key of the spec."""
    flaws = {}
    for key, (pattern, group) in patterns.items():
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            flaws[f"{key}.pattern"] = f"is no regular expression: {error}"
        else:
            if group not in (*range(compiled.groups + 1), *compiled.groupindex):
                flaws[f"{key}.group"] = f"is no group of the pattern, which has {compiled.groups}; 0 is the whole match"
    for key, schema in schemas.items():
        try:
            _validator(json.dumps(schema))
        except ValueError as error:
            reason = str(error).partition("\n")[0][:300]
            flaws[f"{key}.schema"] = f"should be a JSON Schema that refers to nothing outside itself: {reason}"
    return flaws
