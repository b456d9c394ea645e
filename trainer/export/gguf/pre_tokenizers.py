"""Naming the rule by which a tokenizer splits text, for one that the converter does not know.

The converter knows published tokenizers by what they make of a text, which any other vocabulary changes.
"""

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

# It has what the usual rules split differently.
SAMPLE = (
    "We'll see, SHE'S sure: order #1234567 costs $30.05!\n\n\tif (fooBar[12] >= x_y) {return;}\n"
    "  two spaces,   three... Grüße aus Köln; 你好世界 2026年 🙂 end \n/next"
)

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# By llama.cpp's names. Its `dbrx` is the rule of GPT-4 and Llama 3, with none of the latter's other habits.
_RULES = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "dbrx": [_CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + _REST],
    "qwen2": [_CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + _REST],
}


def name_pre_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str | None:
    backend = tokenizer.backend_tokenizer
    if backend.pre_tokenizer is None:
        return None
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(SAMPLE)]
    for name, patterns in _RULES.items():
        rule = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in patterns])
        if [span for _, span in rule.pre_tokenize_str(SAMPLE)] == spans:
            return "llama-bpe" if name == "dbrx" and getattr(backend.model, "ignore_merges", False) else name
    return None
