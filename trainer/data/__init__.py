"""From a team's files to token ids and labels, with every row trained on or accounted for."""

from .examples import Example, Examples
from .prepare import PreparedData, prepare_data
from .records import IGNORE_INDEX
from .report.counts import DataReport
from .tokenizer import load_tokenizer, prompt_ids

__all__ = [
    "IGNORE_INDEX",
    "DataReport",
    "Example",
    "Examples",
    "PreparedData",
    "load_tokenizer",
    "prepare_data",
    "prompt_ids",
]
