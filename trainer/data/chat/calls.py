"""Tool calls and their results, rearranged for templates that are particular about them."""

import json
from dataclasses import replace
from typing import Any

from tuneyard.reading.records import BrokenRowError, Chat, Message

from .templates import USE_ANOTHER


def with_text_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls}


def _results(messages: list[Message], index: int) -> dict[int, int]:
    """For each call that has a result, the result's index. They pair by id, then by name, then in order."""
    calls: list[dict[str, Any]] = messages[index]["tool_calls"]
    end = next((each for each in range(index + 1, len(messages)) if messages[each]["role"] != "tool"), len(messages))
    free, paired = list(range(index + 1, end)), dict[int, int]()
    for key, values in (
        ("tool_call_id", [call.get("id") for call in calls]),
        ("name", [call["function"]["name"] for call in calls]),
        (None, [None] * len(calls)),
    ):
        for number, value in enumerate(values):
            fitting = (each for each in free if key is None or (value and messages[each].get(key) == value))
            if number not in paired and (found := next(fitting, None)) is not None:
                paired[number] = found
                free.remove(found)
    return paired


def with_ids(chat: Chat, *, needed: bool, length: int | None) -> Chat:
    """Numbers the calls that lack an id which is needed, or whose id has not the length that the template demands."""
    messages, count = list(chat.messages), 0
    for index, message in enumerate(chat.messages):
        if not (calls := list(message.get("tool_calls", []))):
            continue
        results = _results(chat.messages, index)
        for number, call in enumerate(calls):
            count += 1
            identifier = call.get("id")
            # Without ids, a template cannot tell which of several calls a result answers.
            if (len(identifier) != (length or len(identifier))) if identifier else (needed or len(calls) > 1):
                identifier = f"call{count:05}"
                calls[number] = {"id": identifier} | {key: value for key, value in call.items() if key != "id"}
            if identifier and number in results:
                messages[results[number]] = messages[results[number]] | {"tool_call_id": identifier}
        messages[index] = message | {"tool_calls": calls}
    return replace(chat, messages=messages)


def one_call_a_turn(chat: Chat) -> Chat:
    """Each of a turn's calls becomes a turn of its own, after the result of the call before."""
    turns: list[tuple[Message, bool]] = []
    moved: set[int] = set()
    for index, (message, trained) in enumerate(zip(chat.messages, chat.trained, strict=True)):
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            turns += [] if index in moved else [(message, trained)]
            continue
        results = _results(chat.messages, index)
        if any(number not in results for number in range(len(calls) - 1)):
            raise BrokenRowError(
                f"message {index + 1} makes {len(calls)} tool calls at once, and the chat template takes one call a "
                f"turn; add their results, so that they can be trained one after the other, or {USE_ANOTHER}"
            )
        for number, call in enumerate(calls):
            said = {"role": "assistant", "content": ""} if number else message
            turns.append((said | {"tool_calls": [call]}, trained))
            turns += [(chat.messages[results[number]], False)] if number in results else []
        moved.update(results.values())
    return replace(chat, messages=[message for message, _ in turns], trained=[trained for _, trained in turns])
