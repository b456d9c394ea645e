"""Ollama's Modelfile. Ollama runs Go's templates, so one is written from what the model's own makes of sample chats."""

from itertools import pairwise

from tuneyard.reading.records import Message

from ...data.chat.dialect import Dialect
from ...data.chat.matching import between
from ...data.chat.probes import ANSWER, NEXT_QUESTION, QUESTION
from .prompting import SYSTEM, Prompting

MODELFILE = "Modelfile"

_START, _END = "start", "end"
# For each role and the next, a chat that ends with the two.
_CHATS: dict[tuple[str, str], list[Message]] = {
    (_START, "system"): [SYSTEM, QUESTION],
    (_START, "user"): [QUESTION],
    ("system", "user"): [SYSTEM, QUESTION],
    ("user", "assistant"): [QUESTION, ANSWER, NEXT_QUESTION],
    ("assistant", "user"): [QUESTION, ANSWER, NEXT_QUESTION],
    ("user", _END): [QUESTION],
    (_START, "assistant"): [ANSWER, QUESTION],
    ("system", "assistant"): [SYSTEM, ANSWER, QUESTION],
    ("user", "user"): [QUESTION, NEXT_QUESTION],
}
_TRIALS: list[list[tuple[str, str]]] = [
    [("user", 'One "a"\nb')],
    [("system", "One"), ("user", "Two")],
    [("user", "One"), ("assistant", "Two"), ("user", "Three")],
    [("system", "One"), ("user", "Two"), ("assistant", "Three"), ("user", "Four"), ("assistant", "5"), ("user", "6")],
]
# Ollama also has tools' results, and system messages in the middle of a chat. They are shown as the user's.
_ROLE = (
    '{{- $role := "user" }}\n'
    '{{- if or (eq .Role "assistant") (and (eq .Role "system") (eq $last "start")) }}{{ $role = .Role }}{{ end }}'
)

Joints = dict[tuple[str, str], str]


def write_modelfile(prompting: Prompting, gguf_name: str) -> tuple[str, bool]:
    """Also whether it prompts the model as the chat template does."""
    lines, is_exact = [f"FROM ./{gguf_name}"], True
    if (dialect := prompting.dialect) is None:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        joints = _joints(dialect)
        is_exact = all(_writes_alike(joints, dialect, chat) for chat in _TRIALS)
        joints = {pair: prompting.without_start(text) if pair[0] == _START else text for pair, text in joints.items()}
        lines.append(f'TEMPLATE """{_go_template(joints)}"""')
    # The template has the default system message too, which is what keeps one that a Modelfile cannot spell.
    if prompting.system is not None and _can_be_spelled(prompting.system):
        lines.append(f'SYSTEM """{prompting.system}"""')
    for stop in filter(_can_be_spelled, prompting.stops):
        quote = '"""' if '"' in stop or "\n" in stop else '"'
        lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    return "\n".join(lines) + "\n", is_exact


def _can_be_spelled(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what is not printable."""
    is_printable = text.replace("\n", "").replace("\t", "").isprintable()
    return is_printable and '"""' not in text and '"' not in (text[0], text[-1])


def _joints(dialect: Dialect) -> Joints:
    """What the template writes between one role's message and the next's."""
    joints: Joints = {}
    for (first, second), chat in _CHATS.items():
        text = dialect.probe(chat, prompt=True)
        roles = [_START, *(message["role"] for message in chat), _END]
        marks = ["\0start", *(message["content"] for message in chat), "\0end"]
        index = list(pairwise(roles)).index((first, second))
        if all(mark in text for mark in marks[1:-1]):
            joints[first, second] = between(marks[0] + text + marks[-1], marks[index], marks[index + 1]) or ""
    # A template may refuse a system message, and any order but the usual one.
    answering = joints.get(("user", "assistant"), "")
    for first, second in _CHATS:
        opening = joints.get((_START, "user"), "") if first == _START else ""
        rest = answering if second == "assistant" else "" if first == _START else "\n\n"
        joints.setdefault((first, second), opening + rest)
    return joints


def _writes_alike(joints: Joints, dialect: Dialect, chat: list[tuple[str, str]]) -> bool:
    expected = dialect.probe([{"role": role, "content": content} for role, content in chat], prompt=True)
    turns = pairwise([(_START, ""), *chat, (_END, "")])
    return not expected or expected == "".join(joints[last, role] + content for (last, _), (role, content) in turns)


def _go_template(joints: Joints) -> str:
    cases = [
        f'if and (eq $last "{last}") (eq $role "{role}") }}}}{_go_text(text)}'
        for (last, role), text in joints.items()
        if role != _END
    ]
    return "\n".join(
        [
            '{{- $last := "start" }}',
            "{{- range .Messages }}",
            _ROLE,
            "{{- " + "\n{{- else ".join(cases),
            "{{- end }}{{ .Content }}{{ $last = $role }}",
            "{{- end }}",
            '{{- if eq $last "user" }}' + _go_text(joints["user", _END]) + "{{ end }}",
        ]
    )


def _go_text(text: str) -> str:
    """As a string in an action, with no quote of its own: it can end neither that nor the Modelfile's value."""
    named = {"\n": r"\n", "\\": "\\\\", '"': r"\x22"}
    escaped = (named.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
