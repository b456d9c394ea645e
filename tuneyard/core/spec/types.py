"""Building blocks of the spec, shaped so that each mistake gives one readable error."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, NoReturn, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError

from .s3_urls import SCHEME, S3Url


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _whole_numbers(cls, values: Any) -> Any:
        """JSON has one kind of number, so 8.0 and 1e3 are counts too."""
        if not isinstance(values, dict):
            return values
        whole = {key: int(value) for key, value in values.items() if isinstance(value, float) and value.is_integer()}
        return values | whole


def refuse(message: str, *, key: str = "") -> NoReturn:
    """Reject the value under validation, or its `key` (a dotted path) when a whole section is being checked."""
    raise PydanticCustomError("refused", "{message}", {"key": key, "message": message})


def one_of(expected: str) -> WrapValidator:
    """Report a union's failure once, in place of once per member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            refuse(f"should be {expected}")

    return WrapValidator(validate)


def json_kind(value: Any) -> str:
    """Choose a union's member by the value's JSON type. Tags in angle brackets are left out of error paths."""
    if isinstance(value, dict | BaseModel):
        return "<object>"
    return "<list>" if isinstance(value, list) else "<text>"


@dataclass(frozen=True)
class ByType:
    """Marks a union of sections, of which `key` chooses one."""

    default: str | None = None
    key: str = "type"

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        if not get_args(union):
            return handler(union)
        members = {member.model_fields[self.key].default: member for member in get_args(union)}
        *others, last = (f'"{name}"' for name in members)
        message = f"should be {', '.join(others)} or {last}"
        choice = Discriminator(
            self._tag,
            custom_error_type="unknown_type",
            custom_error_message=message,
            custom_error_context={"key": self.key},
        )
        tagged = reduce(or_, (Annotated[member, Tag(f"<{name}>")] for name, member in members.items()))
        return handler.generate_schema(Annotated[tagged, choice])

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Without the key, a value would match several members, which `oneOf` forbids."""
        union = handler(schema)
        for tag, member in zip(schema.get("choices", ()), union.get("oneOf", ()), strict=True):
            if tag != f"<{self.default}>":
                member["required"] = [self.key]
        return union

    def _tag(self, value: Any) -> str:
        values = vars(value) if isinstance(value, BaseModel) else value
        return f"<{values.get(self.key, self.default) if isinstance(values, dict) else self.default}>"


def _check_reference(name: str) -> str:
    if name.startswith(SCHEME):
        try:
            S3Url.parse(name)
        except ValueError as error:
            refuse(str(error))
    elif "://" in name:
        refuse("URLs other than s3:// are not supported; use an uploaded file, a path or a hub id")
    if not name.strip() or any(ord(character) < 32 for character in name):
        refuse("should be a name that is not blank and has no control characters")
    return name


Reference = Annotated[str, Field(max_length=4096), AfterValidator(_check_reference)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Auto = Literal["auto"]
Switch = Annotated[Auto | bool, one_of('"auto", true or false')]
