"""From a model's folder to `gguf/`, which gets that name only once its file has passed the check."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoTokenizer

from tuneyard.core import llama_cpp
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.export_report import GGUF, GgufReport
from tuneyard.core.files import hidden_twin, publish_folder, remove_folder, require_space
from tuneyard.core.hardware import host_memory_mib
from tuneyard.core.inputs.cache_folders import work_folder
from tuneyard.core.launch.metering import Activity
from tuneyard.core.runs import Phase, RunRequest, WarningCode
from tuneyard.core.spec import ToGguf

from ...modeling.config import context_length, load_config
from ...modeling.loading import build_skeleton
from ...runtime.limits import limiter
from ...runtime.reporting import Reporter
from ..base_files import copy_terms
from ..writing import release_memory
from . import checking
from .converting import UNQUANTIZED, VERSION, convert, quantize
from .modelfile import MODELFILE, write_modelfile
from .prompting import Prompting
from .server import Server, serving
from .staging import stage

log = logging.getLogger(__name__)

# In nats.
_MOST_DRIFT_OF_ROUNDING = 0.1
_MOST_DRIFT_OF_CONVERSION = 0.25
_MOST_DRIFT_OF_QUANTIZATION = 0.5
_STORED_AS = {torch.bfloat16: "BF16", torch.float16: "F16"}
_PASSED_ON = ("provenance.json",)


def export_gguf(folder: Path, to: ToGguf, request: RunRequest, scratch: Path, reporter: Reporter) -> GgufReport:
    if not llama_cpp.is_installed(request.llama_cpp):
        raise RunError(ErrorCode.WORKER_FAULT, f"{VERSION} is not installed. Run {llama_cpp.HOW_TO_INSTALL}.")
    unfinished = hidden_twin(request.output / GGUF)
    unfinished.mkdir()
    try:
        with work_folder(request.cache.folder, "gguf") as work:
            report = _Export(folder, to, request, scratch, reporter).write(work, unfinished)
        copy_terms(folder, unfinished)
        for name in _PASSED_ON:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, unfinished / name)
        publish_folder(unfinished, request.output / GGUF)
        return report
    finally:
        remove_folder(unfinished)


class _Export:
    def __init__(self, folder: Path, to: ToGguf, request: RunRequest, scratch: Path, reporter: Reporter) -> None:
        self._folder, self._to, self._request, self._scratch = folder, to, request, scratch
        self._warn = partial(reporter.warn, WarningCode.EXPORT)
        self._advance = partial(reporter.advance, Phase.EXPORTING)
        self._options = options = request.spec.model_options
        with limiter.doing(Activity.MODEL):
            config = load_config(folder, options, may_be_quantized=True)
            self._parameters = build_skeleton(config, options).num_parameters()
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        self._dtype = config.dtype or torch.float32
        self._context = context_length(config) or 1 << 20
        self._name = re.sub(r"[^A-Za-z0-9_.]+", "-", request.spec.name or "")[:60].strip("-.") or "model"
        self._file_name = f"{self._name}-{to.quantization}.gguf"
        with limiter.doing(Activity.TEMPLATE):  # It is a user's program. Only chats that pass here are rendered later.
            self._prompting = Prompting.of(tokenizer, to.system)
            self._modelfile, self._is_modelfile_exact = write_modelfile(self._prompting, self._file_name)
            self._question_tokens = len(tokenizer.encode(checking.question_text(self._prompting), verbose=False))

    def write(self, work: Path, output: Path) -> GgufReport:
        request, kind = self._request, self._to.quantization
        # A quantized file is made from one that rounds nothing.
        whole_kind = kind if kind in UNQUANTIZED else _STORED_AS.get(self._dtype, "F32")
        file = output / self._file_name
        whole = file if kind == whole_kind else work / "whole.gguf"
        require_space(whole.parent, self._parameters * (4 if whole_kind == "F32" else 2), "The conversion")

        log.info("Converting %s to %s with %s.", self._options.name, whole_kind, VERSION)
        self._advance(phase_fraction=0)
        stage(self._folder, work / "model", trust_remote_code=self._options.trust_remote_code)
        converted = convert(request.llama_cpp, work / "model", whole, whole_kind, self._prompting, self._name)
        remove_folder(work / "model")
        if whole != file:
            log.info("Quantizing to %s.", kind)
            advance = self._advance
            quantize(request, whole, file, kind, converted.ragged, lambda done: advance(phase_fraction=0.3 + done / 2))
        self._advance(phase_fraction=0.8)
        answer, drift = self._check(file, whole, knows_tokenizer=converted.knows_tokenizer)

        (output / MODELFILE).write_text(self._modelfile, "utf-8")
        if not self._is_modelfile_exact:
            self._warn(
                f"The {MODELFILE} writes some chats in another way than the model's chat template, which does more "
                "than put markers between messages. Check its TEMPLATE, or use llama.cpp, which runs the original."
            )
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        return GgufReport(
            file=f"{GGUF}/{file.name}",
            bytes=file.stat().st_size,
            sha256=sha256,
            quantization=kind,
            llama_cpp=f"b{llama_cpp.BUILD}",
            system=self._prompting.system,
            question=checking.QUESTION,
            answer=answer,
            drift=drift,
        )

    def _check(self, file: Path, whole: Path, *, knows_tokenizer: bool) -> tuple[str, float | None]:
        prompting, expected = self._prompting, self._expect()
        context = min(self._context, 2 * self._question_tokens + checking.ANSWER_TOKENS + checking.COMPARED_TOKENS)
        serve = partial(serving, context=context, request=self._request, scratch=self._scratch)
        with serve(file) as server:
            tokenizing_fault = checking.tokenizing_fault(server, prompting)
            if tokenizing_fault and not knows_tokenizer:
                raise RunError(ErrorCode.EXPORT_CHECK_FAILED, f"{tokenizing_fault} Serve it with transformers or vLLM.")
            drift = checking.drift(server, expected) if expected else None
            answer, template_fault = checking.ask(server, prompting, context - 1)
        if expected and drift is not None and drift > _MOST_DRIFT_OF_ROUNDING:
            self._explain(drift, expected, None if whole == file else partial(serve, whole))
        for fault in filter(None, (tokenizing_fault, template_fault)):
            self._warn(fault)
        if not answer.strip():
            self._warn(f"Asked {checking.QUESTION!r}, the model says nothing. Try it on a question of your own.")
        log.info("Asked %r, it says %r.", checking.QUESTION, answer)
        return answer, drift

    def _expect(self) -> checking.Expected | None:
        """None if the model would crowd out the machine's other jobs."""
        room = min(host_memory_mib() << 20, psutil.virtual_memory().available) / 2
        fitting = (dtype for dtype in (torch.float32, self._dtype) if self._parameters * dtype.itemsize <= room)
        if (dtype := next(fitting, None)) is None:
            self._warn(
                "This machine has too little free memory to compare the GGUF file's predictions with the model's."
            )
            return None
        expected = checking.expect(self._folder, self._options, dtype, self._prompting, self._context - 2)
        release_memory()
        return expected

    def _explain(
        self,
        drift: float,
        expected: checking.Expected,
        serve_whole: Callable[[], AbstractContextManager[Server]] | None,
    ) -> None:
        """Quantization may cost what it costs, but the conversion must cost nothing."""
        of_conversion = drift
        if serve_whole is not None:
            with serve_whole() as server:
                of_conversion = checking.drift(server, expected)
        if of_conversion > _MOST_DRIFT_OF_CONVERSION:
            raise RunError(
                ErrorCode.EXPORT_CHECK_FAILED,
                f"In {VERSION} this is another model: even unquantized, its log-probabilities are {of_conversion:.2f} "
                "from those of transformers. Serve it with transformers or vLLM.",
            )
        if of_conversion > _MOST_DRIFT_OF_ROUNDING:
            self._warn(
                f"Even unquantized, the model's log-probabilities in {VERSION} are {of_conversion:.2f} from those of "
                "transformers. It may pass over one of the model's settings, so check the answers."
            )
        if drift > _MOST_DRIFT_OF_QUANTIZATION:
            self._warn(
                f"{self._to.quantization} moves the model's log-probabilities by {drift:.2f}, which will change many "
                "of its answers. Choose more bits, such as Q8_0."
            )
