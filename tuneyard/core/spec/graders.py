"""How an answer is scored. A spec holds no code and no address: an endpoint goes by the operator's name for it.

Patterns and schemas are compiled at submission (`core/inputs/graders.py`), as that needs a time limit.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from .expressions import Lookup, parse_formula, parse_template
from .types import Auto, ByType, Section, json_kind, one_of, refuse

GraderName = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$"),
    one_of("a name of up to 63 letters, digits, dots, dashes and underscores"),
]
# What `auto` can choose.
AUTO_GRADERS = ("exact_match", "json", "tool_call")

ANSWER = "{{sample.output_text}}"
EXPECTED = "{{expected}}"

_LONGEST_SCHEMA = 100_000
_UNAVAILABLE_METRICS = {"meteor": "WordNet's data", "cosine": "an embedding model"}
_JUDGE_PROMPT = (
    "Rate how well the answer agrees with the reference.\n\n"
    "<question>\n{{prompt}}\n</question>\n\n"
    "<reference>\n{{expected}}\n</reference>\n\n"
    "<answer>\n{{sample.output_text}}\n</answer>"
)


def _check_template(template: str) -> str:
    try:
        parse_template(template)
    except ValueError as error:
        refuse(str(error))
    return template


Template = Annotated[str, Field(max_length=100_000), AfterValidator(_check_template)]


class _Grader(Section):
    type: str
    name: GraderName | None = None
    """What its score is called. Null is its `type`."""
    weight: Annotated[float, Field(ge=-1000, le=1000)] = 1
    """What its score is multiplied by where it is a reward. An evaluation does not use it."""

    @property
    def label(self) -> str:
        return self.name or self.type


class _Comparison(_Grader):
    input: Template = ANSWER
    """A template for the text to grade."""
    reference: Template = EXPECTED
    """A template for what it is compared with."""


class ExactMatch(_Comparison):
    """1 if the answer is the expected one."""

    type: Literal["exact_match"] = "exact_match"
    operation: Literal["equals", "differs", "contains"] = "equals"
    """With `contains`, the reference may stand anywhere in the answer."""
    ignore_case: bool = False
    """Take upper and lower case as the same."""
    normalize: bool = True
    """Drop outer whitespace, and take Unicode's spellings of one character as the same (NFC)."""


class Regex(_Comparison):
    """1 if the pattern is found in the answer."""

    type: Literal["regex"] = "regex"
    pattern: Annotated[str, Field(min_length=1, max_length=10_000)]
    """A regular expression in Python's syntax."""
    group: Annotated[
        Annotated[int, Field(ge=0, le=10_000)] | Annotated[str, Field(max_length=100)] | None,
        one_of("a group's number or name"),
    ] = None
    """The group of the first match that must equal the reference. 0 is the whole match. Null compares nothing."""

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.group is None and self.reference != EXPECTED:
            refuse("is required with a reference: the group to compare with it, or 0 for the whole match", key="group")
        return self


class Math(_Comparison):
    """1 if the answer's final result equals the expected one."""

    type: Literal["math"] = "math"


with warnings.catch_warnings():
    # It takes the name of a deprecated method of pydantic's. An alias would have to be asked for in every dump.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class Json(_Comparison):
        """0 unless the answer is JSON that fits the schema, and then as `compare` says."""

        type: Literal["json"] = "json"
        schema: dict[str, JsonValue] | None = None  # type: ignore[assignment]
        """A JSON Schema. Its `$ref`s can point only into itself."""
        compare: Literal[Auto, "fields", "whole", "none"] = "auto"
        """`fields` scores the share of right fields, `whole` 1 if all are right, and `none` 1. `auto` is `fields`, or
        without a `reference` it is `none` if there is a schema or the row has no answer."""
        allow_fence: bool = False
        """Also accept an answer that is one Markdown code block."""

        @model_validator(mode="after")
        def _check_size(self) -> Self:
            if len(json.dumps(self.schema)) > _LONGEST_SCHEMA:
                refuse(f"is longer than {_LONGEST_SCHEMA:,} characters; shorten it", key="schema")
            return self


class ToolCall(_Comparison):
    """1 if the answer makes the expected calls and no others."""

    type: Literal["tool_call"] = "tool_call"
    compare: Literal["arguments", "names"] = "arguments"
    """With `names`, calling the right tools is enough."""
    ordered: bool = False
    """Require the calls in the expected order."""


def _refuse_unavailable(metric: Any) -> Any:
    if isinstance(metric, str) and metric in _UNAVAILABLE_METRICS:
        refuse(f"{metric} is not supported, as it needs {_UNAVAILABLE_METRICS[metric]}; use chrf, rouge_l or a judge")
    return metric


class Similarity(_Comparison):
    """How close the answer's text is to the expected one's, from 0 to 1."""

    type: Literal["similarity"] = "similarity"
    metric: Annotated[
        Literal[
            "fuzzy_match", "chrf", "bleu", "gleu", "rouge_1", "rouge_2", "rouge_3", "rouge_4", "rouge_5", "rouge_l"
        ],
        BeforeValidator(_refuse_unavailable),
    ] = "fuzzy_match"
    """The first two compare characters, and the others words."""


class JudgeMessage(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: Template


class _Remote(_Grader):
    endpoint: GraderName
    """Its name in the operator's `TUNEYARD_GRADER_ENDPOINTS`."""


class Judge(_Remote):
    """Another model's verdict."""

    type: Literal["judge"] = "judge"
    prompt: (
        Annotated[
            Annotated[Template, Tag("<text>")]
            | Annotated[list[JudgeMessage], Field(min_length=1, max_length=50), Tag("<list>")],
            Discriminator(json_kind, custom_error_type="prompt", custom_error_message="should be text or a list"),
        ]
        | None
    ) = None
    """A template, or a list of messages that each have a `role` and a template as `content`. Null asks how well the
    answer agrees with the expected one."""
    range: Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], Field(min_length=2, max_length=2)] = [0, 1]
    """The worst and the best score. One outside is clamped."""
    labels: (
        Annotated[dict[Annotated[str, Field(min_length=1, max_length=100)], float], Field(min_length=2, max_length=100)]
        | None
    ) = None
    """Ask for one of these labels in place of a number. Each has its score, within `range`."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = 0
    """Null leaves it to the endpoint, which some reasoning models require."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Null leaves it to the endpoint."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """Null leaves it to the endpoint."""
    max_tokens: Annotated[int, Field(ge=1, le=100_000)] | None = 2048
    """The longest reply, with its reasoning. Null leaves it to the endpoint."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """Null leaves it to the endpoint."""

    @property
    def messages(self) -> list[JudgeMessage]:
        if isinstance(self.prompt, list):
            return self.prompt
        return [JudgeMessage(role="user", content=_JUDGE_PROMPT if self.prompt is None else self.prompt)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        worst, best = self.range
        if worst >= best:
            refuse("should be the worst score and then a higher one, such as [1, 5]", key="range")
        if not all(worst <= score <= best for score in (self.labels or {}).values()):
            refuse(f"has a score outside range, which is {worst:g} to {best:g}; change either", key="labels")
        parts = (part for message in self.messages for part in parse_template(message["content"]))
        if not any(isinstance(part, Lookup) and part.root == "sample" for part in parts):
            refuse(f"never shows the judge the answer; put {ANSWER} in it", key="prompt")
        return self


class Http(_Remote):
    """The score that a service of your own gives."""

    type: Literal["http"] = "http"


SingleGrader = Annotated[ExactMatch | Regex | Math | Json | ToolCall | Similarity | Judge | Http, ByType()]


class Multi(_Grader):
    """A formula over other graders' scores."""

    type: Literal["multi"] = "multi"
    graders: Annotated[dict[str, SingleGrader], Field(min_length=1, max_length=20)]
    """The graders, each under the key that the formula calls it by. None can be a `multi`."""
    formula: Annotated[str, Field(max_length=1000)]
    """Such as `0.8 * right + 0.2 * tidy`. It has `+ - * / ^`, `min`, `max`, `abs`, `floor`, `ceil`, `exp`, `sqrt` and
    `log`."""

    @model_validator(mode="after")
    def _check_formula(self) -> Self:
        if not all(key.isascii() and key.isidentifier() and len(key) < 64 for key in self.graders):
            refuse("should have keys of up to 63 letters, digits and underscores, with no digit first", key="graders")
        try:
            parse_formula(self.formula, self.graders)
        except ValueError as error:
            refuse(str(error), key="formula")
        return self


Grader = Annotated[ExactMatch | Regex | Math | Json | ToolCall | Similarity | Judge | Http | Multi, ByType()]


def single_graders(graders: Mapping[str, Grader]) -> Iterator[tuple[str, SingleGrader]]:
    """Each with the key that names it, and a `multi`'s graders in its place."""
    for key, grader in graders.items():
        if isinstance(grader, Multi):
            yield from ((f"{key}.graders.{name}", part) for name, part in grader.graders.items())
        else:
            yield key, grader


def columns_read(graders: Mapping[str, Grader]) -> list[str]:
    templates: list[str] = []
    for _, grader in single_graders(graders):
        if isinstance(grader, _Comparison):
            templates += [grader.input, grader.reference]
        elif isinstance(grader, Judge):
            templates += [message["content"] for message in grader.messages]
    lookups = (part for template in templates for part in parse_template(template) if isinstance(part, Lookup))
    return sorted({str(each.steps[0]) for each in lookups if each.root == "item" and each.steps})


def _require_distinct_names(graders: Sequence[_Grader]) -> Sequence[_Grader]:
    labels = [each.label for each in graders]
    for number, label in enumerate(labels):
        if label in labels[:number]:
            refuse(f'would be a second score called "{label}"; give it another name', key=f"{number}.name")
    return graders


Graders = Annotated[list[Grader], Field(max_length=20), AfterValidator(_require_distinct_names)]
