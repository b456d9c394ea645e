"""How alike two texts are, from 0 to 1. Call it only in a sandbox: some take the square of the length."""

import re
import unicodedata
from collections import Counter

SECONDS = 5

_LIBRARIES = {"bleu": "sacrebleu", "chrf": "sacrebleu", "gleu": "nltk.translate.gleu_score"}
# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


def library_of(metric: str) -> str:
    return _LIBRARIES.get(metric, "rapidfuzz")


def words(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    kept = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text.casefold())
    return _UNSPACED.sub(r" \g<0> ", kept).split()


def similarity(metric: str, answer: str, reference: str) -> float:
    answer, reference = answer.strip(), reference.strip()
    if metric == "fuzzy_match":
        from rapidfuzz import fuzz

        return fuzz.ratio(answer, reference) / 100
    if metric in ("bleu", "chrf"):
        from sacrebleu import sentence_bleu, sentence_chrf

        score = (sentence_bleu if metric == "bleu" else sentence_chrf)(answer, [reference]).score
        return min(float(score) / 100, 1.0)
    if metric == "gleu":
        from nltk.translate.gleu_score import sentence_gleu

        return float(sentence_gleu([words(reference)], words(answer)))
    return _rouge(metric.removeprefix("rouge_"), words(answer), words(reference))


def _rouge(order: str, answer: list[str], reference: list[str]) -> float:
    """The F1 score, with no stemming."""
    if order == "l":
        from rapidfuzz.distance import LCSseq

        shared, total = LCSseq.similarity(answer, reference), len(answer) + len(reference)
    else:
        ours, theirs = (
            Counter(zip(*(each[start:] for start in range(int(order))), strict=False)) for each in (answer, reference)
        )
        shared, total = (ours & theirs).total(), ours.total() + theirs.total()
    return 2 * shared / total if total else 0.0
