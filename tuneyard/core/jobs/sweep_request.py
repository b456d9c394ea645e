"""From what `POST /sweeps` takes to its members' specs."""

import hashlib
import itertools
import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, JsonValue, Tag, ValidationError, field_validator, model_validator

from ..spec import AnySpec, Spec
from ..spec.editing import with_value
from ..spec.parsing import MAX_NESTING, MAX_PROBLEMS, Problem, SpecError, check_storable, parse_spec
from ..spec.types import Name, Section, json_kind, refuse
from .held_out import require_one_split
from .sweeps import MOST_MEMBERS, StopEarly

Values = dict[str, JsonValue]

# All members' specs go into Redis in one transaction.
MOST_SPEC_BYTES = 8 << 20

_MOST_KEYS = 20
_MOST_DRAWS = 100 * MOST_MEMBERS
_LONGEST_NAME = 256
_LONGEST_VALUE = 60
_Bound = Annotated[float, Field(ge=-1e15, le=1e15)]


class Range(Section):
    """Numbers to draw from, with both ends."""

    min: _Bound
    max: _Bound
    scale: Literal["linear", "log"] = "linear"
    """With `log`, each factor of ten is as likely as any other."""
    integer: bool = False
    """Draw only whole numbers."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.min >= self.max:
            refuse("should be above min", key="max")
        if self.scale == "log" and self.min <= 0:
            refuse('should be above 0 with the scale "log"', key="min")
        if self.integer and (self.min % 1 or self.max % 1):
            refuse("needs whole numbers as min and max", key="integer")
        return self

    def at(self, share: float) -> float:
        """The number that has this share of all draws below it."""
        low, high = self.min, self.max + self.integer
        if self.scale == "log":
            value = math.exp(math.log(low) + share * (math.log(high) - math.log(low)))
        else:
            value = low + share * (high - low)
        if self.integer:
            return int(min(max(math.floor(value), self.min), self.max))
        # Few enough digits to read, and enough to tell a narrow range's numbers apart.
        digits = 3 + math.ceil(math.log10(max(1, abs(value) / (high - low))))
        return min(max(float(f"{value:.{digits}g}"), self.min), self.max)


_Choices = Annotated[
    Annotated[list[JsonValue], Field(min_length=1, max_length=1000), Tag("<list>")] | Annotated[Range, Tag("<object>")],
    Discriminator(
        json_kind,
        custom_error_type="choices",
        custom_error_message='should be a list of values, or a range such as {"min": 1, "max": 2}',
    ),
]


class Planned(NamedTuple):
    """A member that is yet to be made."""

    values: Values
    spec: AnySpec


class SweepRequest(Section):
    spec: dict[str, Any]
    """What the members share. It need not be complete without the varied keys."""
    vary: Annotated[dict[str, _Choices], Field(min_length=1, max_length=_MOST_KEYS)]
    """By a spec's dotted key, the values to try, or a range to draw them from."""
    sample: Annotated[int, Field(ge=1, le=MOST_MEMBERS)] | None = None
    """Draw this many different members at random. Null runs every combination."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    """Decides the sample."""
    name: Name | None = None
    """Null is the spec's."""
    stop_early: StopEarly | bool = False
    """Stop hopeless members. True takes the rule's defaults."""

    @field_validator("stop_early", mode="before")
    @classmethod
    def _one_error(cls, given: Any) -> Any:
        return given if isinstance(given, bool) else StopEarly.model_validate(given)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        for key, choices in self.vary.items():
            if not all(key.split(".")) or key.count(".") >= MAX_NESTING:
                refuse("should be a spec's key, such as training.learning_rate", key=f"vary.{key[:200]}")
            if isinstance(choices, Range) and self.sample is None:
                refuse("is a range; list its values, or set sample to how many members to draw", key=f"vary.{key}")
            if isinstance(choices, list) and len(set(map(_canonical, choices))) < len(choices):
                refuse("has a value twice; keep one, and vary training.seed to repeat a run", key=f"vary.{key}")
        if self.sample is None and (size := math.prod(map(len, self._lists))) > MOST_MEMBERS:
            message = f"has {size:,} combinations, and a sweep may have {MOST_MEMBERS} members"
            refuse(f"{message}; list fewer values, or set sample to draw some of them", key="vary")
        return self

    @classmethod
    def parse(cls, document: object) -> Self:
        if not isinstance(document, dict):
            raise SpecError.at("", 'a sweep is an object such as {"spec": {...}, "vary": {"training.seed": [1, 2]}}')
        check_storable(document)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise SpecError(*map(_problem, error.errors()[:MAX_PROBLEMS])) from None

    @property
    def title(self) -> str | None:
        name = self.name or self.spec.get("name")
        return name[:_LONGEST_NAME] if isinstance(name, str) else None

    @property
    def rule(self) -> StopEarly | None:
        return StopEarly() if self.stop_early is True else self.stop_early or None

    @property
    def digest(self) -> str:
        """The same for a repeat of the request, whatever the order of its keys."""
        return hashlib.sha256(_canonical(self.model_dump(mode="json", exclude_unset=True)).encode()).hexdigest()

    def members(self) -> list[Planned]:
        """All are valid, and have one held-out split."""
        members, size = [], 0
        for values in self._combinations():
            with blaming(values):
                members.append(Planned(values, self._spec_with(values)))
            if (size := size + len(members[-1].spec.model_dump_json().encode())) > MOST_SPEC_BYTES:
                message = f"the members' specs may have {MOST_SPEC_BYTES:,} bytes together"
                raise SpecError.at("", f"{message}; shorten the spec, or have fewer members")
        if isinstance(first := members[0].spec, Spec):
            members = [Planned(values, _split_by(spec, first.training.seed)) for values, spec in members]
        require_one_split([member.spec for member in members])
        return members

    @property
    def _lists(self) -> list[list[JsonValue]]:
        return [choices for choices in self.vary.values() if isinstance(choices, list)]

    def _combinations(self) -> list[Values]:
        if self.sample is None:
            return [dict(zip(self.vary, values, strict=True)) for values in itertools.product(*self._lists)]
        # `random` alone gives the same numbers in every version of Python.
        draw, found = random.Random(self.seed).random, dict[tuple[float, ...], Values]()
        for _ in range(_MOST_DRAWS):
            picks = tuple(
                each.at(draw()) if isinstance(each, Range) else int(draw() * len(each)) for each in self.vary.values()
            )
            found[picks] = {
                key: pick if isinstance(choices, Range) else choices[int(pick)]
                for (key, choices), pick in zip(self.vary.items(), picks, strict=True)
            }
            if len(found) == self.sample:
                return list(found.values())
        message = f"is {self.sample}, and vary gives only {len(found)} different members"
        raise SpecError.at("sample", f"{message}; lower it, or add values")

    def _spec_with(self, values: Values) -> AnySpec:
        document = self.spec
        for key in sorted(values):  # A section before the keys in it.
            document = with_value(document, key, values[key])
        spec = parse_spec(document)
        if "name" in values:
            return spec
        name = f"{self.title}: {describe(values)}" if self.title else describe(values)
        return spec.model_copy(update={"name": name[:_LONGEST_NAME]})


def value_text(value: JsonValue) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # Paths and ids differ at their ends.
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"


def describe(values: Values) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in values.items())


@contextmanager
def blaming(values: Values) -> Iterator[None]:
    """Say which member a spec's problems were found in."""
    try:
        yield
    except SpecError as error:
        whose = f" (in the member with {describe(values)})"
        problems = (each.model_copy(update={"message": each.message + whose}) for each in error.problems)
        raise SpecError(*problems) from None


def _split_by(spec: AnySpec, seed: int) -> AnySpec:
    if not isinstance(spec, Spec) or spec.data.split_seed is not None:
        return spec
    return spec.model_copy(update={"data": spec.data.model_copy(update={"split_seed": seed})})


def _canonical(value: JsonValue) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def _problem(error: Any) -> Problem:
    path = [str(part) for part in error["loc"] if not str(part).startswith("<")]
    key = error.get("ctx", {}).get("key")
    section = SweepRequest if len(path) == 1 else Range if path[:1] == ["vary"] else StopEarly
    messages = {
        "missing": "is required",
        "extra_forbidden": f"unknown key; the keys here are {', '.join(section.model_fields)}",
        "model_type": "should be true, false or an object",
    }
    message = messages.get(error["type"], error["msg"].removeprefix("Input "))
    return Problem(field=".".join([*path, key] if key else path), message=message)
