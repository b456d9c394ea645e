"""The way in: a spec's data as examples, from the cache or newly prepared."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.launch.metering import Activity
from tuneyard.core.provenance import DataInput
from tuneyard.core.runs import JobWarning
from tuneyard.core.settings import CacheSettings, PreparationLimits
from tuneyard.core.spec import GrpoLoss, Spec

from ..runtime.hashing import text_hash
from ..runtime.limits import limiter
from .build import Builder, CacheManifest, open_examples
from .cache import cached_folder, code_identity, keep_for
from .chat.answers import AnswerFormat
from .chat.templates import default_template
from .encoding.parallel import max_threads
from .encoding.preferences import PreferenceEncoder
from .encoding.prompts import PromptEncoder
from .encoding.row_encoder import RowEncoder
from .examples import Examples
from .questions import Questions, QuestionWriter, choose_rows
from .report.counts import DataReport
from .report.findings import fatal_error, for_user, has_chats, job_warnings
from .report.preferences import label_warnings
from .report.previews import previews
from .size_limits import SizeLimits
from .sources.files import Sources, Split
from .text_encoder import text_encoder

_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class PreparedData:
    train: Examples
    eval: Examples | None
    report: DataReport
    template_warnings: list[str]
    """Those of the report's that are about the chat template."""
    fingerprint: str
    """A hash of the ids and labels of both sets. It does not depend on how or where the files are stored."""
    content_hash: str
    """A hash of the files and their sources' settings. It does not depend on how they are prepared."""
    revisions: dict[str, str]
    """The commit of each hub dataset, to be given back as `pinned_revisions`."""
    is_chat: bool
    end_token_ids: tuple[int, ...]
    """The end markers that are trained."""
    template_token_ids: tuple[int, ...]
    """The added tokens that the chat template inserts."""
    questions: Questions | None = None
    """Those to grade, unless the spec wants none or the data has no prompts."""
    train_questions: Questions | None = None
    """For a loss that samples its answers: one for each training example."""
    has_answers: bool = True
    file_names: list[str] = field(default_factory=list)
    inputs: list[DataInput] = field(default_factory=list)

    @property
    def warnings(self) -> list[JobWarning]:
        """What the job should say of its data."""
        return job_warnings(self.report, self.template_warnings)


def prepare_data(
    spec: Spec,
    tokenizer: PreTrainedTokenizerBase,
    *,
    context: int | None,
    vocab_size: int,
    locations: Mapping[str, Path],
    cache: CacheSettings,
    pinned_revisions: Mapping[str, str],
    pinned_encodings: Mapping[str, str] = {},
    limits: PreparationLimits | None = None,
    on_progress: Callable[[int, int | None], None],
    on_report: Callable[[DataReport], None],
    grades: Split = "eval",
    as_prompts: bool = False,
) -> PreparedData:
    """Read, check and tokenize the spec's data. Several processes may do so at once on one cache.

    `locations` gives the local path of each of `spec.data_files`, and `pinned_encodings` a file's encoding by its
    name, where the spec has none. `on_progress` gets bytes read and their total.
    `on_report` is also called before raising for broken rows or missing targets. If there are chats and the tokenizer
    has no template, it gets the default one. `grades` is the set that the questions come from, and `as_prompts` takes
    rows without their answers.
    """
    samples_answers = isinstance(spec.loss, GrpoLoss)
    as_prompts |= samples_answers
    with_answers = PreferenceEncoder if spec.loss.feedback else RowEncoder
    encoder = (PromptEncoder if as_prompts else with_answers)(spec, text_encoder(tokenizer), context, vocab_size)
    if (spec.evaluation.stride or 0) > (window := encoder.part_length):
        raise RunError(
            ErrorCode.INVALID_SPEC,
            f"evaluation.stride would skip text, since the model's context is {window} tokens. Use at most that.",
        )
    sources = Sources(spec.data, locations, cache.folder, pinned_revisions, pinned_encodings)
    encoders: dict[Split, RowEncoder] = {"train": encoder, "eval": encoder}
    if spec.data.from_teacher is not None:
        encoders["train"] = PromptEncoder(spec, encoder.encoder, context, vocab_size)
    identity = limiter.doing(Activity.FILES)(sources.identity)
    content = identity()

    def of_template(report: DataReport) -> list[str]:
        return encoder.chats.warnings() if has_chats(report) else []

    def checked_report(manifest: CacheManifest) -> DataReport:
        names, origins = [file.name for file in sources.files], [file.source_name for file in sources.files]
        warnings = sources.warnings + of_template(manifest.report) + label_warnings(manifest.report, spec)
        report = for_user(manifest.report, names, origins, warnings)
        if error := fatal_error(report, spec):
            on_report(report)
            raise error
        return report

    def download() -> None:
        if any(file.remote for file in sources.files):
            with limiter.doing(Activity.UNLIMITED):  # The hub's client sizes its own buffers.
                sources.download(math.inf if limits is None else limits.unpacked_bytes)

    def require_unchanged() -> None:
        if identity() != content:
            raise RunError(ErrorCode.DATA_INVALID, "The data changed while it was read. Try again once it is complete.")

    def fill(folder: Path) -> None:
        download()
        threads = cache.cores if limits is None else min(cache.cores, max_threads(limits.memory_mib))
        builder = Builder(spec, encoders, sources.files, threads, on_progress)
        if limits is not None:
            SizeLimits(spec, limits).check(sources.files, builder.read_options)
        manifest = builder.build(folder)
        manifest.digests = limiter.doing(Activity.FILES)(sources.digests)()
        require_unchanged()
        checked_report(manifest)
        (folder / _MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")

    def questions_of(examples: Examples, split: Split, most: int | None) -> Questions:
        """`split` has the files that the examples came from."""
        graders = spec.evaluation.graders
        prefers_calls = graders == "auto" or any(each.type == "tool_call" for each in graders)
        answers = AnswerFormat.of(encoder.chats.turns) if has_chats(report) else AnswerFormat()
        wanted, available = choose_rows(examples, most, spec.split_seed)

        def write(folder: Path) -> None:
            download()
            rows = Builder(spec, encoders, sources.files, 1, on_progress).read_again(split)
            QuestionWriter(encoders[split], answers, prefers_calls=prefers_calls).write(rows, wanted, folder)
            require_unchanged()

        with cached_folder(cache, text_hash(key, repr((sorted(wanted), prefers_calls))), write) as folder:
            questions = Questions(folder, available, answers)
            keep_for(questions, folder)
        return questions

    key = _key(spec, encoder, vocab_size, content)
    with cached_folder(cache, key, fill) as folder:
        manifest = CacheManifest.model_validate_json((folder / _MANIFEST).read_bytes())
        train, held_out = open_examples(folder, "train"), open_examples(folder, "eval")
        for examples in filter(None, (train, held_out)):
            keep_for(examples, folder)
    assert train is not None

    report = checked_report(manifest)
    if has_chats(report) and not tokenizer.chat_template:
        tokenizer.chat_template = default_template(tokenizer)
    report.previews = previews(train, report.files, tokenizer, spec.loss.feedback)
    on_report(report)
    questions, graded = None, train if grades == "train" else held_out
    origin: Split = "train" if spec.data.eval is None else "eval"
    shapes = (report.eval if origin == "eval" and report.eval else report).shapes
    if graded is not None and (spec.evaluation.graders or samples_answers) and (as_prompts or shapes.keys() - {"text"}):
        questions = questions_of(graded, origin, spec.evaluation.max_graded)
    return PreparedData(
        train=train,
        eval=held_out,
        report=report,
        template_warnings=of_template(report),
        fingerprint=manifest.fingerprint,
        content_hash=content,
        revisions=sources.revisions,
        is_chat=bool(report.shapes.get("chat")),
        end_token_ids=tuple(manifest.end_token_ids),
        template_token_ids=tuple(manifest.template_token_ids),
        questions=questions,
        train_questions=questions_of(train, "train", None) if samples_answers else None,
        has_answers=not as_prompts,
        file_names=[file.name for file in sources.files],
        inputs=sources.inputs(manifest.digests),
    )


def _key(spec: Spec, encoder: RowEncoder, vocab_size: int, content: str) -> str:
    # Options are listed by what does not count, so that a new one is part of the key unless someone decides otherwise.
    options = spec.data.model_dump_json(exclude={"train", "eval", "shuffle", "chat_template"})
    sources = spec.data.settings_of(spec.data.train) + spec.data.settings_of(spec.data.eval)
    others = (
        encoder.max_length,
        vocab_size,
        spec.evaluation.stride,
        spec.split_seed if spec.data.eval_fraction else None,
        spec.training.seed if any(each.weight % 1 for each in sources) else None,
        spec.graded_columns,
        encoder.needs_response,
        spec.loss.feedback,
        spec.model_options.special_tokens,
        encoder.encoder.leading_ids.tolist(),
        sorted((name, str(token)) for name, token in encoder.encoder.tokenizer.special_tokens_map.items()),
    )
    return text_hash(
        code_identity(), content, encoder.encoder.identity(), *encoder.chats.identity(), options, repr(others)
    )
