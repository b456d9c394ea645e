"""Running llama.cpp's converter and quantizer."""

import importlib.util
import io
import logging
import os
import re
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tuneyard.core import llama_cpp
from tuneyard.core.errors import ErrorCode, RunError, is_disk_fault, is_disk_full
from tuneyard.core.launch.watchdog import note_work
from tuneyard.core.runs import RunRequest

from ...runtime.failures import first_line, shortage_behind
from .older_settings import add_unused_weights, with_older_names
from .pre_tokenizers import name_pre_tokenizer
from .prompting import Prompting

log = logging.getLogger(__name__)

UNQUANTIZED = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16"}
_SMALLEST_BLOCK = 32
# llama.cpp wants a merge, and a tokenizer of single bytes has none. These characters stand for no byte.
_IDLE_MERGE = "\ufdd0 \ufdd0"
VERSION = f"{llama_cpp.NAME} b{llama_cpp.BUILD}"


@dataclass
class Converted:
    knows_tokenizer: bool = True
    # The matrices whose rows are no whole number of any format's blocks.
    ragged: list[str] = field(default_factory=list)


def import_converter(tools: Path) -> Any:
    """Into this process, which has its libraries loaded already."""
    os.environ["NO_LOCAL_GGUF"] = "1"
    spec = importlib.util.spec_from_file_location("convert_hf_to_gguf", tools / llama_cpp.CONVERTER)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(converter := importlib.util.module_from_spec(spec))
    return converter


def tool_environment() -> dict[str, str]:
    """llama.cpp would take options from variables too."""
    return {name: value for name, value in os.environ.items() if name.startswith(("OMP_", "GOMP_", "MKL_"))}


def convert(tools: Path, staged: Path, file: Path, kind: str, prompting: Prompting, name: str) -> Converted:
    """`kind` is one of `UNQUANTIZED`."""
    converter, converted = import_converter(tools), Converted()
    _adapt(converter, prompting, converted)
    settings = converter.ModelBase.load_hparams(staged, False)
    architecture = converter.get_model_architecture(settings, converter.ModelType.TEXT)
    family = converter.ModelBase.from_model_architecture(architecture)
    # They would tell of each setting that is replaced, and of an unknown tokenizer.
    for logger in ("hf-to-gguf", "gguf"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        with torch.inference_mode(), redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
            conversion = family(staged, converter.gguf.LlamaFileType[UNQUANTIZED[kind]], file, model_name=name)
            add_unused_weights(conversion.model_tensors, conversion.hparams)
            conversion.write()
    except Exception as error:  # Each family's code fails in its own way.
        if isinstance(error, RunError) or is_disk_full(error) or is_disk_fault(error) or shortage_behind(error):
            raise
        cause = first_line(error).replace(f"{staged}/", "")
        message = f"{VERSION} cannot convert this {architecture} ({cause}). Serve it with transformers or vLLM."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message) from error
    return converted


def _adapt(converter: Any, prompting: Prompting, converted: Converted) -> None:
    """Its base classes are changed, since some families hand their work to another's class."""
    base, text = converter.ModelBase, converter.TextModel
    load_settings, name_rule, describe = base.load_hparams, text.get_vocab_base_pre, text.prepare_metadata

    def get_vocab_base_pre(self: Any, tokenizer: Any) -> Any:
        with suppress(NotImplementedError):
            return name_rule(self, tokenizer)
        if (rule := name_pre_tokenizer(prompting.tokenizer)) is None:
            message = f"The model's tokenizer splits text by a rule that {VERSION} lacks. Serve it in another way."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        log.info("The converter does not know this tokenizer. It splits text by the rule called %s.", rule)
        converted.knows_tokenizer = False
        return rule

    def prepare_metadata(self: Any, vocab_only: bool) -> None:
        describe(self, vocab_only)
        _describe_prompting(self.gguf_writer, prompting)
        shapes = {name: each.shape for name, each in self.gguf_writer.tensors[0].items()}
        converted.ragged = [name for name, shape in shapes.items() if shape[1:] and shape[-1] % _SMALLEST_BLOCK]

    base.load_hparams = staticmethod(lambda *given, **named: with_older_names(load_settings(*given, **named)))
    text.get_vocab_base_pre, text.prepare_metadata = get_vocab_base_pre, prepare_metadata


def _describe_prompting(writer: Any, prompting: Prompting) -> None:
    """For some families the converter puts in what the published model has, and training may have changed."""
    tokenizer, written = prompting.tokenizer, writer.kv_data[0]
    if "tokenizer.ggml.merges" not in written and written["tokenizer.ggml.model"].value == "gpt2":
        writer.add_token_merges([_IDLE_MERGE])
    writer.add_add_bos_token(prompting.adds_start)
    writer.add_add_eos_token(False)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": key, "template": text} for key, text in template.items()]
    if template:
        writer.add_chat_template(template)


def quantize(
    request: RunRequest, whole: Path, file: Path, kind: str, ragged: list[str], on_progress: Callable[[float], None]
) -> None:
    """The quantizer would give up at a `ragged` matrix, so those stay in 16 bits."""
    kept = [word for name in ragged for word in ("--tensor-type", f"^{re.escape(name)}$=f16")]
    arguments = (request.llama_cpp / llama_cpp.QUANTIZER, *kept, whole, file, kind, request.cache.cores)
    command = list(map(str, arguments))
    last_lines: deque[str] = deque(maxlen=10)
    with subprocess.Popen(
        command, env=tool_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as quantizer:
        for line in quantizer.stdout or ():
            note_work()
            last_lines.append(line.strip())
            if tensor := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
                on_progress(int(tensor[1]) / int(tensor[2]))
            elif "fallback quantization" in line:
                log.info("The quantizer says: %s", line.partition(": ")[2].strip())
    if quantizer.returncode:
        log.error("The quantizer's last words:\n%s", "\n".join(last_lines))
        raise failure_of_tool("quantize", quantizer.returncode, list(last_lines), ErrorCode.MODEL_UNSUPPORTED)


def failure_of_tool(what: str, status: int, lines: list[str], code: ErrorCode) -> RunError:
    if status == -9:
        return RunError(ErrorCode.OUT_OF_MEMORY, f"{VERSION} was killed, most likely for want of memory. Add some.")
    said = next((line for line in lines if "error" in line or "failed" in line), f"status {status}")
    if "iostream error" in said:  # All that C++ says of a write that failed.
        return RunError(ErrorCode.DISK_FULL, "The GGUF file could not be written. Free some space on the disk.")
    return RunError(
        code, f"{VERSION} cannot {what} the model ({said.strip()[:300]}). Serve it with transformers or vLLM."
    )
