"""Which split a file belongs to, by its name and those of its folders."""

import re
from collections.abc import Sequence

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "tests", "testing", "eval", "evals", "evaluation", "heldout", "holdout"),
}
_SPLIT_OF_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(_SPLIT_OF_WORD)})(?:sets?|data|dataset|split)?(?![^\W\d_])")


def splits_named(path: str) -> list[str]:
    """In order of appearance. `testset` and `myTestData` name a split, but `latest` does not."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower()
    return [_SPLIT_OF_WORD[word] for word in _WORD.findall(re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", words))]


def held_out_split(path: str) -> str | None:
    """A path that also says `train`, such as `train/val.csv`, is still held out."""
    return next((split for split in reversed(splits_named(path)) if split != "train"), None)


def for_training(paths: Sequence[str]) -> list[str]:
    """Those that are not held out. If there are none, `unit_test_train.csv` is told from `unit_test_test.csv`."""
    return [path for path in paths if not held_out_split(path)] or [
        path for path in paths if splits_named(path)[-1] == "train"
    ]


def for_evaluation(paths: Sequence[str], *, also_trained_on: bool) -> list[str]:
    """All of a folder that is only for evaluation. Of another, the validation split, or else the test split."""
    training = set(for_training(paths))
    named_train = {path for path in training if splits_named(path)}
    if not named_train and not also_trained_on:
        return list(paths)
    held_out = [path for path in paths if path not in training]
    validation = [path for path in held_out if held_out_split(path) == "validation"]
    return validation or held_out or [path for path in paths if path not in named_train] or list(paths)
