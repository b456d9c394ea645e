"""Small chats from which a template's format is inferred. Their texts are in no template, and pass any filter."""

from tuneyard.reading.records import Message

QUESTION: Message = {"role": "user", "content": "Sample7question"}
ANSWER: Message = {"role": "assistant", "content": "Sample7answer"}
NEXT_QUESTION: Message = {"role": "user", "content": "Sample7sequel"}
REASONING = "Sample7reasoning"
FUNCTIONS = ("sample7find", "sample7fetch")
ARGUMENTS = {"word": "Sample7word"}
RESULT: Message = {"role": "tool", "content": "Sample7result", "name": FUNCTIONS[0], "tool_call_id": "000000000"}

_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": ["word"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Look it up", "parameters": _SCHEMA}}
    for name in FUNCTIONS
]


def calling(count: int, id_length: int = 9) -> Message:
    calls = [
        {"id": f"{number:0{id_length}}", "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
        for number, name in enumerate(FUNCTIONS[:count])
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
