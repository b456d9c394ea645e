"""Reading the chat template in a file, or in a model's folder. No tokenizer is loaded, so no model's code runs."""

import codecs
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..jobs.aliases import alias_in
from ..jobs.records import is_id, parse_job_reference
from ..spec.base import TEMPLATE_KEY
from ..spec.data import JINJA, LONGEST_TEMPLATE
from ..spec.parsing import SpecError
from ..spec.s3_urls import SCHEME
from ..storage.places import Place, read_start

KEY = TEMPLATE_KEY
UNKNOWN_FORM = (
    "is no Jinja template, which has {{ or {% in it, and names none; give a template's text, its file, a model that "
    'has it (a folder, a hub id such as org/name, or job:<id>), or "default"'
)

_ONE_LINE = re.compile(r"[^\x00-\x1f]{1,4096}")
_FILE_NAME = re.compile(r"(?!.*://).*\.(jinja2?|j2|json|txt)", re.IGNORECASE)
# With its owner, so that another trainer's name for a template, such as `chatml`, is refused at once.
_HUB_MODEL = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
# A processor keeps its template in the second.
_HOLDERS = ("tokenizer_config.json", "chat_template.json")
_TOKEN_FILES = ("special_tokens_map.json", "tokenizer_config.json", "tokenizer.json")
_LARGEST_FILE = 16 << 20
_LARGEST_TOKENIZER = 256 << 20
_TOO_LONG = f"is too large: a chat template has at most {LONGEST_TEMPLATE:,} characters; name another"


class NoTemplateError(Exception):
    """Its words follow the name of the file or the model, and repeat nothing of their content."""


def form_of(name: str) -> Literal["job", "place", "hub"] | None:
    """What `Data.template_name` stands for. A place is named as data is. None is text that names nothing."""
    if not _ONE_LINE.fullmatch(name):
        return None
    if parse_job_reference(name) or alias_in(name):
        return "job"
    # First, since `templates/chat.jinja` has the form of a hub id too.
    if name.startswith(("/", "./", "../", "~/", SCHEME)) or is_id("file", name) or _FILE_NAME.fullmatch(name):
        return "place"
    return "hub" if _HUB_MODEL.fullmatch(name) and ".." not in name else None


def require_template(name: str, place: Place) -> None:
    try:
        read_template(place)
    except NoTemplateError as error:
        raise SpecError.at(KEY, f"{name} {error}") from error


def needed_files(place: Place) -> Place:
    """Without a model's weights."""
    if isinstance(place, Path) or place.is_file:
        return place
    needed = {*_TEMPLATES.values(), *_HOLDERS, *_TOKEN_FILES}
    return replace(place, files={name: pieces for name, pieces in place.files.items() if name in needed})


def read_template(place: Place) -> str:
    if isinstance(place, Path):
        template = _in_folder(place) if place.is_dir() else _in_file(place.parent, place.name)
    else:
        template = _in_file(replace(place, is_file=False), *place.files) if place.is_file else _in_folder(place)
    if not JINJA.search(template):
        raise NoTemplateError("holds no Jinja chat template; name a file or a model that has one, or use default")
    if len(template) > LONGEST_TEMPLATE:
        raise NoTemplateError(_TOO_LONG)
    return template


def read_special_tokens(place: Path) -> tuple[dict[str, str], set[str]]:
    """Of a model or a tokenizer_config.json: those that a template reads by a name such as `bos_token`, and all."""
    if place.is_dir():
        mapped, config, tokenizer = (_object(_text(place, name, _LARGEST_TOKENIZER)) for name in _TOKEN_FILES)
    else:
        mapped, config, tokenizer = {}, _object(_text(place.parent, place.name)), {}
    settings = config | mapped
    given = settings | _mapping(settings.get("extra_special_tokens"))
    named = {key: token for key, value in given.items() if key.endswith("_token") and (token := _token(value))}
    added = [*_items(tokenizer.get("added_tokens")), *_items(config.get("added_tokens_decoder"))]
    listed = [each for key in ("additional_special_tokens", "extra_special_tokens") for each in _items(given.get(key))]
    tokens = map(_token, [*listed, *(each for each in added if _mapping(each).get("special"))])
    return named, {*named.values(), *filter(None, tokens)}


def _in_file(folder: Place, name: str) -> str:
    text = _text(folder, name)
    # Such as a tokenizer_config.json, which as a whole would pass for a template.
    return _joined(_held_by(document)) if (document := _object(text)) else text


def _in_folder(folder: Place) -> str:
    if in_files := {use: text for use, name in _TEMPLATES.items() if (text := _text(folder, name))}:
        return _joined(in_files)
    return next(filter(None, (_joined(_held_by(_object(_text(folder, name)))) for name in _HOLDERS)), "")


def _held_by(document: dict[str, Any]) -> dict[str, str]:
    held = document.get("chat_template")
    if isinstance(held, list):
        held = {str(_mapping(each).get("name")): _mapping(each).get("template") for each in held}
    named = held if isinstance(held, dict) else {"default": held}
    return {use: text for use, text in named.items() if isinstance(text, str)}


def _joined(named: dict[str, str]) -> str:
    """One template that chooses between a model's as transformers would."""
    plain = named.get("default") or next(iter(named.values()), "")
    if (with_tools := named.get("tool_use", plain)) == plain:
        return plain
    # Jinja drops a template's last line break, and the one after a tag. The + keeps the spaces before a tag.
    with_tools, plain = with_tools.removesuffix("\n"), plain.removesuffix("\n")
    return f"{{% if tools is defined and tools is not none %}}\n{with_tools}{{%+ else %}}\n{plain}{{%+ endif %}}"


def _text(folder: Place, name: str, most: int = _LARGEST_FILE) -> str:
    content = read_start(folder, name, most + 1) or b""
    if len(content) > most:
        raise NoTemplateError(_TOO_LONG)
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise NoTemplateError("is not text in UTF-8; save the template as that") from error
    return text.replace("\r\n", "\n")


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return _mapping(json.loads(text))
    return {}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else list(_mapping(value).values())


def _token(value: Any) -> str | None:
    token = _mapping(value).get("content", value)
    return token if isinstance(token, str) and token.strip() else None
