"""The base model's files that saving a model and a tokenizer does not write.

They are chosen by name, since a folder may also hold its owner's data and scripts.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from tuneyard.core.inputs.model_folders import LICENCE_FILES

from .older_readers import edit_json, list_added_tokens

_DOCUMENTS = (".txt", ".md", ".rst", ".pdf", ".html", ".docx")
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_PROCESSOR_TEMPLATE = "chat_template.json"
# Training only ever adds tokens after these files' own.
_VOCABULARY_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
# mistral-common's, which stand for the added tokens and the chat template as well.
_WHOLE_TOKENIZERS = ("tekken.json", "tokenizer.model.v*")


def copy_base_files(base: Path, folder: Path, tokenizer: PreTrainedTokenizerBase, *, trust_remote_code: bool) -> None:
    """`folder` already holds the `tokenizer`."""
    copy_terms(base, folder)
    _copy_processor(base, folder, has_template=bool(tokenizer.chat_template))
    if vocabulary := _matching(base, _VOCABULARY_FILES):
        _copy(vocabulary, folder)
        list_added_tokens(folder, tokenizer)
    if whole := _matching(base, _WHOLE_TOKENIZERS):
        original = AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)
        if (len(original), original.chat_template) == (len(tokenizer), tokenizer.chat_template):
            _copy(whole, folder)


def copy_terms(base: Path, folder: Path) -> None:
    _copy(terms(base), folder)


def terms(folder: Path) -> list[Path]:
    """The licences and notices."""
    return list(filter(_is_document, _matching(folder, LICENCE_FILES)))


def _matching(base: Path, patterns: Iterable[str]) -> list[Path]:
    found = {path for pattern in patterns for path in base.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith("."))


def _is_document(path: Path) -> bool:
    """Not a table of licences, say. In LICENSE.APACHE and LICENSE-2.0, what follows the dot is no file type."""
    return path.suffix in _DOCUMENTS or not path.suffix.islower()


def _copy(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)


def _copy_processor(base: Path, folder: Path, *, has_template: bool) -> None:
    """A processor prefers its own chat template. Without one, it reads the tokenizer's, which is the trained one."""
    if not has_template:
        _copy(_matching(base, [_PROCESSOR_TEMPLATE]), folder)
    for path in _matching(base, _PROCESSOR_FILES):
        _copy([path], folder)
        try:
            settings = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):  # Training did not need it, so it is passed on as it is.
            continue
        _copy(_own_code(base, settings), folder)
        if has_template and "chat_template" in settings:
            edit_json(folder / path.name, lambda copied: copied.pop("chat_template"))


def _own_code(base: Path, settings: dict[str, Any]) -> list[Path]:
    """The modules that a processor or one of its parts names, and those that they import."""
    parts = [settings, *(each for each in settings.values() if isinstance(each, dict))]
    named = {f"{str(each).partition('.')[0]}.py" for part in parts for each in part.get("auto_map", {}).values()}
    modules = [path for path in base.glob("*.py") if path.name in named]
    return [*modules, *(Path(each) for module in modules for each in get_relative_import_files(module))]
