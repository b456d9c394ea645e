"""Whether a GGUF file is the model: it reads text alike, predicts alike, and answers a question."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ModelOptions

from ...data.text_encoder import shared_length
from ...modeling.loading import load_for_inference
from .converting import VERSION
from .pre_tokenizers import SAMPLE
from .prompting import Prompting
from .server import Server

QUESTION = "What is the capital of France?"
ANSWER_TOKENS = 48
COMPARED_TOKENS = 96

_TEXT = (
    "The ferry left the harbour at seven, an hour later than planned, because the fog had not lifted. Most of the "
    "passengers stayed inside with their coffee, but a few stood on the deck and watched the town disappear. The "
    "crossing takes about three hours in good weather. On the other side there is a small station, from which a train "
    "runs twice a day to the capital, and a shop that sells bread, maps and postcards of the island."
)
_POSITIONS = 12
_LIKELIEST = 10
_MOST_ADDED_TOKENS = 2000


@dataclass
class Expected:
    """What transformers predicts after some beginnings of a text."""

    ids: list[int]
    log_probabilities: dict[int, torch.Tensor]  # By the beginning's length.


@torch.no_grad()
def expect(folder: Path, options: ModelOptions, dtype: torch.dtype, prompting: Prompting, most: int) -> Expected:
    tokenizer = prompting.tokenizer
    ids = [tokenizer.bos_token_id] * prompting.adds_start + tokenizer.encode(_TEXT, add_special_tokens=False)
    ids = ids[: min(most, COMPARED_TOKENS)]
    logits = load_for_inference(folder, options, dtype)(input_ids=torch.tensor([ids])).logits[0]
    lengths = {math.ceil(len(ids) * (number + 1) / _POSITIONS) for number in range(_POSITIONS)}
    return Expected(ids, {length: logits[length - 1].float().log_softmax(-1) for length in sorted(lengths)})


def drift(server: Server, expected: Expected) -> float:
    """The mean distance of the likeliest tokens' log-probabilities from transformers', weighted by probability."""
    distances = []
    for length, wanted in expected.log_probabilities.items():
        likeliest = server.predict(expected.ids[:length], _LIKELIEST)
        found = torch.tensor(list(likeliest.values()))
        gaps = (found.clamp(min=-50) - wanted[list(likeliest)]).abs()
        distances.append((found.softmax(0) * gaps).sum())
    return float(torch.stack(distances).mean().nan_to_num(math.inf))


def tokenizing_fault(server: Server, prompting: Prompting) -> str | None:
    tokenizer = prompting.tokenizer
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
    for text in (SAMPLE, _TEXT, "".join(added[-_MOST_ADDED_TOKENS:]), question_text(prompting)):
        wanted, found = tokenizer.encode(text, add_special_tokens=False, verbose=False), server.tokenize(text)
        if found != wanted:
            at = shared_length(wanted, found)
            ours, theirs = (tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (wanted, found))
            return f"{VERSION} splits some text into other tokens than the model was trained on: {theirs} for {ours}."
    return None


def question_text(prompting: Prompting) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    return prompting.dialect.render(chat, prompt=True) if prompting.dialect else f"Question: {QUESTION}\nAnswer:"


def ask(server: Server, prompting: Prompting, most_tokens: int) -> tuple[str, str | None]:
    """The answer, and how the file's chat template departs from the model's, if it does."""
    prompt = wanted = prompting.without_start(question_text(prompting))
    fault = None
    if prompting.dialect is not None:
        prompt = server.call("/apply-template", messages=[{"role": "user", "content": QUESTION}])["prompt"]
        if prompt != wanted and not prompting.dialect.template.reads_clock:
            at = shared_length(prompt, wanted)
            fault = (
                f"{VERSION} renders the chat template in another way than training did: {prompt[at : at + 60]!r} for "
                f"{wanted[at : at + 60]!r}. If its reasoning differs, give the server --reasoning off."
            )
    ids = server.tokenize(prompt, add_start=True)
    if (room := min(ANSWER_TOKENS, most_tokens - len(ids))) < 1:
        message = f"A question takes {len(ids)} tokens, which fill the model's context. Shorten the system message."
        raise RunError(ErrorCode.EXPORT_CHECK_FAILED, message)
    tokenizer, answer = prompting.tokenizer, list[int]()
    stops = tokenizer.convert_tokens_to_ids(prompting.stops)
    while len(answer) < room and (token := next(iter(server.predict(ids + answer, 1)))) not in stops:
        answer.append(token)
    return tokenizer.decode(answer), fault
