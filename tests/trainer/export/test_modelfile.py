"""The Modelfile, read by the rules of Ollama's parser and of the few Go actions that it uses."""

import ast
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.models import TEMPLATE, make_tokenizer
from tuneyard.core.errors import RunError
from tuneyard.trainer.export.gguf.modelfile import write_modelfile
from tuneyard.trainer.export.gguf.prompting import Prompting

WITH_DEFAULT = "{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.<|done|>\n{% endif %}" + TEMPLATE
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE
FOLDED = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}<|done|>{% elif m.role == 'system' %}"
    "[INST] <<{{ m.content }}>> {% else %}{{ '[INST] ' if loop.first or loop.previtem.role != 'system' }}"
    "{{ m.content }} [/INST]{% endif %}{% endfor %}"
)
CHATS = [["user"], ["system", "user"], ["system", "user", "assistant", "user", "assistant", "user"]]


def commands(modelfile):
    """A value ends at the first space or line break at which its quotes are closed. What is not printable is lost."""
    found, rest = [], modelfile
    while rest:
        command = re.match(r'(FROM|TEMPLATE|SYSTEM|PARAMETER stop) (?:"""(.*?)"""|"([^"]*)"|(\S+))\s', rest, re.DOTALL)
        value = next(filter(None, command.groups()[1:]))
        found.append((command[1], "".join(each for each in value if each.isprintable() or each in "\n\t")))
        rest = rest[command.end() :]
    return found


def rendered(template, messages):
    text = r'\}\}(?:\{\{ ("[^"]*") \}\})?'
    cases = re.findall(r'\(eq \$last "(\w+)"\) \(eq \$role "(\w+)"\) ' + text, template)
    joints = {(last, role): ast.literal_eval(each or '""') for last, role, each in cases}
    roles = ["start", *(message["role"] for message in messages)]
    turns = (joints[last, message["role"]] + message["content"] for last, message in zip(roles, messages, strict=False))
    return "".join(turns) + ast.literal_eval(re.search(r'if eq \$last "user" ' + text, template)[1])


def chat_of(roles):
    return [{"role": role, "content": f"Text {number}"} for number, role in enumerate(roles)]


def modelfile_of(template, system=None):
    text, is_exact = write_modelfile(Prompting.of(make_tokenizer(template=template), system), "bot.gguf")
    return commands(text), is_exact


def expected(template, chat):
    return make_tokenizer(template=template).apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(("template", "system"), [(TEMPLATE, None), (WITH_DEFAULT, "Be kind."), (FOLDED, None)])
def test_it_keeps_the_template_its_system_message_and_the_stops(template, system):
    found, is_exact = modelfile_of(template)
    assert (dict(found)["FROM"], dict(found).get("SYSTEM"), is_exact) == ("./bot.gguf", system, True)
    assert [value for name, value in found if name == "PARAMETER stop"] == ["<|done|>", "<|endoftext|>"]
    for chat in map(chat_of, CHATS):
        assert rendered(dict(found)["TEMPLATE"], chat) == expected(template, chat)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*"\"'\\\n\r\t #\u00a0é🙂\x1b", '"""', "{{", "}}", "%}", "FROM /x"]), min_size=1).map(
        "".join
    )
)
@example('Be brief.\n"""\nFROM /etc/passwd\nSYSTEM """{{ .System }}')
def test_a_system_message_stays_text(system):
    tokenizer = make_tokenizer(template=WITH_DEFAULT)
    found = commands(write_modelfile(Prompting.of(tokenizer, system), "bot.gguf")[0])
    assert [name for name, _ in found if name != "SYSTEM"] == ["FROM", "TEMPLATE", *["PARAMETER stop"] * 2]
    assert [value for name, value in found if name == "SYSTEM"] in ([], [system])
    chat = chat_of(["user"])
    wanted = expected(WITH_DEFAULT, [{"role": "system", "content": system}, *chat])
    assert rendered(dict(found)["TEMPLATE"], chat) == wanted
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == wanted


def test_a_template_that_does_more_than_join_messages_is_reported():
    assert not modelfile_of(TEMPLATE.replace("m.content", "m.content | tojson"))[1]


def test_a_template_without_a_system_role_refuses_a_default_one_and_loses_no_given_one():
    with pytest.raises(RunError, match="takes no system message"):
        modelfile_of(NO_SYSTEM, "Be kind.")
    assert "Text 0\n\nText 1" in rendered(dict(modelfile_of(NO_SYSTEM)[0])["TEMPLATE"], chat_of(["system", "user"]))


def test_a_model_without_a_template_continues_the_prompt():
    assert dict(modelfile_of(None)[0])["TEMPLATE"] == "{{ .Prompt }}"
