"""What transformers 5 saves, spelled also as version 4 did. llama.cpp's converter and Ollama still read that."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase


def spell_for_older_readers(folder: Path) -> None:
    edit_json(folder / "config.json", _repeat_rotary_settings)
    edit_json(folder / "tokenizer_config.json", _use_older_tokenizer_names)


def list_added_tokens(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """A reader that finds tokenizer.model or vocab.json looks for the added tokens here, and not in tokenizer.json."""
    added = tokenizer.added_tokens_decoder
    described = {str(index): token.__getstate__() for index, token in added.items()}
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder=described))
    _write(folder / "added_tokens.json", {str(added[index]): index for index in added if index >= tokenizer.vocab_size})
    _write(folder / "special_tokens_map.json", tokenizer.special_tokens_map)


def edit_json(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    if path.exists():
        settings = json.loads(path.read_bytes())
        change(settings)
        _write(path, settings)


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _repeat_rotary_settings(config: dict[str, Any]) -> None:
    """A reader that misses them takes a default without a word, and so runs another model."""
    config = config.get("text_config") or config
    rope = config.get("rope_parameters") or {}
    # Settings for each kind of layer had no common spelling.
    if "rope_theta" not in rope:
        return
    config.update({key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope})
    if rope.get("rope_type", "default") != "default":
        # All of them, since version 5 takes this key in place of its own.
        config["rope_scaling"] = rope


def _use_older_tokenizer_names(config: dict[str, Any]) -> None:
    """Version 5 reads both spellings, and version 4 fails on the new ones."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
