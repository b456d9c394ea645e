"""What cannot be exported, as far as a model's descriptions show it. The API asks, and so does the trainer."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from .. import llama_cpp, runs
from ..jobs.records import parse_job_reference
from ..spec import BaseSpec, ExportSpec, ToGguf, ToHub
from ..spec.parsing import Problem
from ..storage.places import Input, Place, holds
from ..text import printable
from .model_folders import TooLargeError, document, is_checkpoint, section

BASIS_SHARING = "BasisSharing"
ON_THE_HUB_ALREADY = "is on the hub already; name a job or a folder"


@cache
def gguf_architectures() -> frozenset[str]:
    """The converter's own list, less its encoders and the like. A test compares the two."""
    return frozenset(files(__package__).joinpath("gguf_architectures.txt").read_text().split())


def export_problems(
    spec: BaseSpec, inputs: Mapping[str, Input], project: str, hub_tokens: Mapping[str, str]
) -> Iterator[Problem]:
    if not isinstance(spec, ExportSpec):
        return
    name = spec.model_options.name
    if isinstance(spec.to, ToHub):
        if project not in hub_tokens:
            message = f"the project {project} has no token for the hub; have one added to TUNEYARD_HUB_TOKENS"
            yield Problem(field="to", message=message)
        if name not in inputs and not parse_job_reference(name):
            yield Problem(field="model", message=f"{name} {ON_THE_HUB_ALREADY}")
    elif name in inputs and (obstacle := gguf_obstacle(inputs[name].place, spec.to)):
        yield Problem(field="model", message=printable(f"{name} {obstacle}"))


def gguf_obstacle(folder: Place, to: ToGguf) -> str | None:
    """In words that follow the model's name."""
    try:
        return next(_obstacles(folder, to), None)
    except TooLargeError as error:
        return f"has a {error} that is too large to convert"


def _obstacles(folder: Place, to: ToGguf) -> Iterator[str]:
    if not (config := document(folder, "config.json")):
        yield f"has no config.json that can be read; name a model's folder, such as a run's {runs.MODEL}/"
    architecture = architecture_of(config)
    # A checkpoint's configuration need not name its class, which its export will.
    if architecture not in gguf_architectures() and (architecture or not is_checkpoint(folder)):
        what = (
            f"has the architecture {architecture[:80]}" if architecture else "names no architecture in its config.json"
        )
        yield f"{what}, which {llama_cpp.NAME} b{llama_cpp.BUILD} cannot convert; serve it with transformers or vLLM"
    for quantized in filter(
        None, (each.get("quantization_config") for each in (config, section(config, "text_config")))
    ):
        if packed_bits(quantized) is None:
            yield "is quantized in another format than Tuneyard's; export its unquantized weights"
    if kind := _unreadable_tokenizer(folder):
        yield f"has {kind}, and {llama_cpp.NAME} reads only SentencePiece and byte-level BPE; serve it in another way"
    has_template = holds(folder, "chat_template.jinja") or document(folder, "tokenizer_config.json").get(
        "chat_template"
    )
    if to.system is not None and not has_template:
        yield "has no chat template to put a system message in; remove to.system"


def architecture_of(config: dict[str, Any]) -> str | None:
    """As the converter finds it, once Basis Sharing's factors are multiplied out."""
    named = section(config, "text_config").get("architectures") or config.get("architectures")
    return str(named[0]).removeprefix(BASIS_SHARING) if isinstance(named, list) and named else None


def packed_bits(quantization: Any) -> int | None:
    """None unless every quantized layer holds packed integers of one width, in their natural order."""
    groups = list(section(quantization, "config_groups").values())
    if section(quantization).get("format") != "pack-quantized" or len(groups) != 1:
        return None
    weights = section(groups[0], "weights")
    is_plain = weights.get("type") == "int" and weights.get("actorder") not in ("group", "dynamic")
    return bits if is_plain and isinstance(bits := weights.get("num_bits"), int) else None


def _unreadable_tokenizer(folder: Place) -> str | None:
    if holds(folder, "tokenizer.model") or not (tokenizer := document(folder, "tokenizer.json")):
        return None
    model = section(tokenizer, "model")
    if (kind := model.get("type", "BPE")) != "BPE":
        return f"a {str(kind)[:40]} tokenizer"
    has_bytes = model.get("byte_fallback") or "ByteLevel" in str(tokenizer.get("pre_tokenizer"))
    return None if has_bytes else "a BPE tokenizer without bytes"
