"""From a recipe and a checkpoint to `model/` and `adapter/`. They get those names only once they pass the check."""

import atexit
import ctypes
import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import hidden_twin, publish_folder, remove_folder
from tuneyard.core.runs import RunRequest
from tuneyard.core.spec import ModelOptions, Quantize
from tuneyard.core.storage.scratch import KEPT_UNUSED_SECONDS, hold, remove_unheld
from tuneyard.models._layers import tie_bases
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.compression.report import Size, weight_bytes
from tuneyard.trainer.export import checking
from tuneyard.trainer.export.model_card import model_card
from tuneyard.trainer.export.older_readers import spell_for_older_readers
from tuneyard.trainer.modeling.building import BuiltModel, Recipe, build_model
from tuneyard.trainer.modeling.four_bit import round_base
from tuneyard.trainer.modeling.source import ModelSource, content_hash, download_weights, resolve_source
from tuneyard.trainer.shelf import Shelf

log = logging.getLogger(__name__)


def load_model(recipe: Recipe, checkpoint: Checkpoint | None, calibration: Shelf | None, cache: Path) -> BuiltModel:
    """The model at a checkpoint. Without one, it is as it was before the first step, and needs the `calibration`."""
    folder = weights_folder(recipe.source, recipe.options, cache)
    built = build_model(recipe, folder, checkpoint.calibration if checkpoint else calibration)
    if checkpoint is not None:
        checkpoint.load_weights(built)
    return built


def export_model(
    recipe: Recipe,
    load: Callable[[], BuiltModel],
    checkpoint: Checkpoint | None,
    tokenizer: PreTrainedTokenizerBase,
    card: Callable[[Size], str],
    output: Path,
) -> Size:
    """`load` gives the model with the weights of `checkpoint`, and `card` the model card for the export's size."""
    partials = {name: hidden_twin(output / name) for name in (runs.ADAPTER, runs.MODEL)}
    try:
        expected, size = _save(recipe, load(), checkpoint, partials)
        release_memory()
        written = {name: partial for name, partial in partials.items() if partial.exists()}
        for partial in written.values():
            tokenizer.save_pretrained(partial)
            spell_for_older_readers(partial)
        checking.check_model(partials[runs.MODEL], recipe, expected)
        release_memory()
        text = card(size)
        for name, partial in written.items():
            (partial / "README.md").write_text(text, encoding="utf-8")
            publish_folder(partial, output / name)
        return size
    finally:
        for partial in partials.values():
            remove_folder(partial)


def _save(
    recipe: Recipe, built: BuiltModel, checkpoint: Checkpoint | None, folders: dict[str, Path]
) -> tuple[checking.Expectation, Size]:
    """Nothing that it returns keeps a weight of `built` alive."""
    model = built.model.eval()
    round_base(built, recipe)
    trained = checking.probe(model)
    built.compression.unwrap(model)
    tie_bases(model, False)
    if built.peft is not None:
        built.peft.save_pretrained(folders[runs.ADAPTER], save_embedding_layers=built.grew)
        model.generation_config.save_pretrained(folders[runs.ADAPTER])
        checking.check_adapter(folders[runs.ADAPTER], built)
        model = built.peft.merge_and_unload()
    built.compression.save(model, folders[runs.MODEL])
    is_as_saved = recipe.adapter is None and recipe.compression is None
    size = Size(parameters=model.num_parameters(), bytes=weight_bytes(folders[runs.MODEL]))
    return checking.expect(model, trained, checkpoint if is_as_saved else None), size


def release_memory() -> None:
    """Between one model and the next. Modules hold cycles, and glibc keeps what was freed."""
    gc.collect()
    with suppress(AttributeError):  # Other C libraries lack it.
        ctypes.CDLL(None).malloc_trim(0)


def export_checkpoint(
    folder: Path, output: Path, cache: Path, *, trust_remote_code: bool, to_train: bool = False
) -> None:
    """Export any kept checkpoint. It needs its base model, but not its data or the rest of its run."""
    checkpoint = Checkpoint.open(folder).verify()
    manifest = checkpoint.manifest
    if manifest.recipe.options.trust_remote_code and not trust_remote_code:
        message = "This checkpoint's model brings its own code. If you trust it, set trust_remote_code."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    card = model_card(manifest.resolved, manifest.state, manifest.state.step)

    def load() -> BuiltModel:
        built = load_model(manifest.recipe, checkpoint, None, cache)
        return replace(built, compression=built.compression.for_further_training(built.model)) if to_train else built

    export_model(manifest.recipe, load, checkpoint, tokenizer, lambda _: card, output)


def export_starting_checkpoints(request: RunRequest) -> None:
    """Call it before the ranks join: in a process group, transformers saves a model on the first rank only."""
    for options in request.spec.models.values():
        if (folder := request.locations.get(options.name)) and ModelSource(name="", folder=folder).is_checkpoint:
            if isinstance(Checkpoint.open(folder).manifest.recipe.compression, Quantize):
                log.warning(
                    "%s holds a quantized run's weights as they were before rounding. To go on with that run's model, "
                    "use its compression with clip: false.",
                    options.name,
                )
            weights_folder(resolve_source(options, folder, request.cache.folder, None), options, request.cache.folder)


def weights_folder(source: ModelSource, options: ModelOptions, cache: Path) -> Path:
    """A folder that transformers can load. A checkpoint is exported into the cache to become one."""
    if source.folder is not None and content_hash(source, cache) != source.content_hash:
        message = f"The base model {source.name} has changed or is gone since the run began. Put it back as it was."
        raise RunError(ErrorCode.MODEL_NOT_FOUND, message)
    if source.folder is None or not source.is_checkpoint:
        return download_weights(source)
    exported = cache / "models" / str(source.content_hash)
    atexit.register(hold(exported).close)  # A run loads it more than once.
    remove_unheld(exported.parent, KEPT_UNUSED_SECONDS)
    with FileLock(exported / ".lock"):
        if not (exported / runs.MODEL).exists():
            export_checkpoint(
                source.folder, exported, cache, trust_remote_code=options.trust_remote_code, to_train=True
            )
    return exported / runs.MODEL
