"""From a team's files to token ids and labels, with every row trained on or accounted for."""

from tuneyard.trainer.data.examples import Example, Examples
from tuneyard.trainer.data.prepare import PreparedData, prepare_data
from tuneyard.trainer.data.records import IGNORE_INDEX
from tuneyard.trainer.data.report import DataReport
from tuneyard.trainer.data.tokenizer import load_tokenizer, prompt_ids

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
