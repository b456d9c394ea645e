"""What a sweep's members must share, to be measured on the same examples in the same way."""

from collections.abc import Sequence

from ..spec import AnySpec
from ..spec.parsing import SpecError

# These decide what the held-out examples are, which are graded, and how.
_ALWAYS = (
    *("kind", "data.eval", "data.eval_fraction", "data.split_seed", "data.text_mode", "data.split_text_by"),
    *("data.format", "evaluation.graders", "evaluation.max_graded"),
)
# These decide which rows `eval_fraction` chooses from.
_WITH_FRACTION = (
    *("data.train", "data.max_examples", "data.max_length", "data.columns", "data.encoding"),
    *("data.skip_invalid_rows", "data.from_teacher"),
)


def require_one_split(specs: Sequence[AnySpec]) -> None:
    if not all(spec.data.has_eval for spec in specs):
        message = "a sweep ranks its members on held-out data, and there is none; set data.eval or data.eval_fraction"
        raise SpecError.at("data", message)

    def differs(key: str) -> bool:
        return any(_at(spec, key) != _at(specs[0], key) for spec in specs)

    for key in filter(differs, _ALWAYS):
        message = "differs between the members, which would then be measured differently; give it one value"
        raise SpecError.at(key, message)
    data = specs[0].data
    if data.eval is None:
        keys = (*_WITH_FRACTION, *["loss.teacher", "model"] * (_at(specs[0], "data.from_teacher") is not None))
        for key in filter(differs, keys):
            message = "differs between the members, so data.eval_fraction could hold out other examples for each"
            raise SpecError.at(key, f"{message}; give it one value, or give the held-out examples as data.eval")
    elif any(spec.data.settings_of(spec.data.eval) != data.settings_of(data.eval) for spec in specs):
        message = "differs between the members, which would read data.eval differently"
        key = "columns" if differs("data.columns") else "encoding"
        raise SpecError.at(f"data.{key}", f"{message}; give data.eval's sources their own {key}")


def _at(section: object, key: str) -> object:
    """None for a key that this kind of job does not have."""
    for name in key.split("."):
        section = getattr(section, name, None)
    return section
