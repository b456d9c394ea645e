"""Rows as questions to answer and grade: the prompt that inference builds, and what the row expects.

An example holds only token ids, so the rows that are wanted are read once more.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuneyard.grading.samples import Question
from tuneyard.reading.records import IGNORE_INDEX, Chat, Record, Tokens, UnusableRowError

from .chat.answers import AnswerFormat
from .encoding.row_encoder import RowEncoder
from .encoding.streams import SourcedRow
from .examples import Examples, Indices, digest_of

# A row's file and line, and its first example's digest. In a JSON array, rows can share a line.
Origin = tuple[int, int, int]

_ROWS, _INDEX = "questions.jsonl", "questions.npy"


class Asked(NamedTuple):
    file: int
    line: int
    prompt: list[int]
    expected_tokens: int
    question: Question


def origins(examples: Examples, indices: Indices) -> list[Origin]:
    return list(zip(*(examples.column(name)[indices].tolist() for name in ("file", "line", "digest")), strict=True))


def choose_rows(examples: Examples, most: int | None, seed: int) -> tuple[set[Origin], int]:
    """Up to `most` of the rows behind the examples, and how many there are."""
    firsts = examples.group_starts
    rows = np.stack([examples.column(name)[firsts].astype(np.uint64) for name in ("file", "line", "digest")], axis=1)
    distinct = firsts[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
    return set(origins(examples, np.random.RandomState(seed).permutation(distinct)[:most])), len(distinct)


class Questions:
    """In the order of their files and lines, and read as they are needed."""

    def __init__(self, folder: Path, available: int, answers: AnswerFormat) -> None:
        self.available = available  # The rows that they were chosen from.
        self.answers = answers
        # Open from now on, since another job may replace the folder.
        self._text = np.memmap(folder / _ROWS, mode="r") if (folder / _ROWS).stat().st_size else np.empty(0, np.uint8)
        index = np.load(folder / _INDEX, allow_pickle=False).tolist()
        self._spans = {(file, line, digest): (start, end) for file, line, digest, start, end in index}

    def __len__(self) -> int:
        return len(self._spans)

    def __iter__(self) -> Iterator[Asked]:
        return map(self.at, self._spans)

    def at(self, origin: Origin) -> Asked:
        *facts, question = json.loads(self._text[slice(*self._spans[origin])].tobytes())
        return Asked._make([*facts, Question(**question)])


class QuestionWriter:
    def __init__(self, encoder: RowEncoder, answers: AnswerFormat, *, prefers_calls: bool) -> None:
        """`encoder` is the one that made the examples."""
        self._encoder, self._answers, self._prefers_calls = encoder, answers, prefers_calls

    def write(self, rows: Iterable[SourcedRow], wanted: set[Origin], folder: Path) -> None:
        lines, missing, index = {(file, line) for file, line, _ in wanted}, set(wanted), []
        with (folder / _ROWS).open("wb") as output:
            for file, row, shapes in rows:
                if (file, row.line) not in lines:
                    continue
                [encoded] = self._encoder.encode([(row.value, shapes)])
                if not encoded.examples or (origin := (file, row.line, digest_of(encoded.examples[0]))) not in missing:
                    continue
                missing.remove(origin)
                if asked := self._ask(shapes.read_with_any_response(row.value), encoded.examples[0]):
                    prompt, expected_tokens, question = asked
                    question = replace(question, item=_as_item(row.value))
                    start = output.tell()
                    output.write(
                        json.dumps([file, row.line, prompt, expected_tokens, asdict(question)], default=str).encode()
                    )
                    index.append((*origin, start, output.tell()))
                    output.write(b"\n")
                if not missing:
                    break
        np.save(folder / _INDEX, np.array(index, dtype=np.uint64))

    def _ask(self, record: Record, example: Tokens) -> tuple[list[int], int, Question] | None:
        """None for plain text that is no prompt, and where the prompt leaves no room."""
        asked = None
        with suppress(UnusableRowError):
            if isinstance(record, Chat):
                asked = self._of_chat(record)
            elif isinstance(record, Tokens):
                asked = self._of_tokens(record)
            if asked is None and not self._encoder.needs_response:
                prompt = example.input_ids[:-1].tolist()
                asked = (
                    prompt,
                    0,
                    Question([{"role": "user", "content": self._encoder.encoder.tokenizer.decode(prompt)}]),
                )
        return asked if asked and len(asked[0]) < self._encoder.max_length else None

    def _of_chat(self, chat: Chat) -> tuple[list[int], int, Question]:
        place, messages = self._answer_in(chat), chat.messages
        prompt = self._encoder.chats.prompt(replace(chat, messages=messages[:place]), []).tolist()
        if place == len(messages):
            return prompt, 0, Question(messages)
        written = self._encoder.chats.last_answer(replace(chat, messages=messages[: place + 1]))
        calls = [call["function"] for call in messages[place].get("tool_calls", [])]
        question = Question(messages[:place], self._answers.read(written)[1], calls)
        return prompt, len(self._encoder.encoder.encode([written])[0]) + 1, question

    def _answer_in(self, chat: Chat) -> int:
        """The last one that is trained, or the last call. In a chat that ends on a question, the one to come."""
        trained = [
            place
            for place, message in enumerate(chat.messages)
            if chat.trained[place] and (message["content"].strip() or "tool_calls" in message)
        ]
        calls = [place for place in trained if self._prefers_calls and "tool_calls" in chat.messages[place]]
        if self._encoder.needs_response:
            return (calls or trained or [len(chat.messages)])[-1]
        return len(chat.messages) - (len(chat.messages) - 1 in trained)

    def _of_tokens(self, row: Tokens) -> tuple[list[int], int, Question] | None:
        """The answer is the last run of targets, if something comes before it."""
        targets = np.flatnonzero(row.labels[1:] != IGNORE_INDEX) + 1
        answer = np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1)[-1]
        if not len(answer) or answer[0] == 1:
            return None
        decode, prompt = self._encoder.encoder.tokenizer.decode, row.input_ids[: answer[0]].tolist()
        expected = self._answers.read(decode(row.labels[answer].tolist(), skip_special_tokens=True))[1]
        return prompt, len(answer), Question([{"role": "user", "content": decode(prompt)}], expected)


def _as_item(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"messages": value} if isinstance(value, list) else {}
    return {} if "input_ids" in value else {str(key): each for key, each in value.items()}
