"""What a sweep's members must share, to be measured on the same examples in the same way."""

from collections.abc import Iterable, Sequence

from ..spec import AnySpec, Spec
from ..spec.parsing import SpecError

# These decide what the held-out examples are, which are graded, and how.
_ALWAYS = (
    *("kind", "data.eval", "data.eval_fraction", "data.split_seed", "data.text_mode", "data.split_text_by"),
    *("data.format", "evaluation.graders", "evaluation.max_graded"),
)
_READING = ("data.columns", "data.encoding")
# These decide which rows `eval_fraction` chooses from.
_WITH_FRACTION = (
    *("data.train", "data.max_examples", "data.max_length", "data.skip_invalid_rows", "data.from_teacher"),
    *_READING,
)


def require_one_split(specs: Sequence[AnySpec]) -> None:
    if any(isinstance(spec, Spec) and not spec.data.has_eval for spec in specs):
        message = "a sweep ranks its members on held-out data, and there is none; set data.eval or data.eval_fraction"
        raise SpecError.at("data", message)

    def require_same(keys: Iterable[str], why: str) -> None:
        for key in keys:
            if any(_at(spec, key) != _at(specs[0], key) for spec in specs):
                raise SpecError.at(key, f"differs between the members, {why}")

    measuring = "which would then be measured differently; give it one value"
    require_same(_ALWAYS, measuring)
    if not isinstance(first := specs[0], Spec):
        require_same(("data.max_examples", *_READING), measuring)
    elif first.data.eval is None:
        teachers = ("loss.teacher", "model") if first.data.from_teacher else ()
        why = "so data.eval_fraction could hold out other examples for each"
        require_same((*_WITH_FRACTION, *teachers), f"{why}; give it one value, or give those examples as data.eval")
    else:
        read_as = [spec.data.settings_of(spec.data.eval) for spec in specs if isinstance(spec, Spec)]
        if any(each != read_as[0] for each in read_as):
            require_same(_READING, "which would read data.eval differently; set it in data.eval's sources too")


def _at(section: object, key: str) -> object:
    """None for a key that this kind of job does not have."""
    for name in key.split("."):
        section = getattr(section, name, None)
    return section
