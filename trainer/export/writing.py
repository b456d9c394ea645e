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
from tuneyard.core.files import hidden_twin, link_or_copy, publish_folder, remove_folder
from tuneyard.core.inputs.cache_folders import KEPT_UNUSED_SECONDS, hold, remove_unheld
from tuneyard.core.inputs.model_folders import MODEL_CARD
from tuneyard.core.runs import RunRequest
from tuneyard.core.spec import ModelOptions, Quantize
from tuneyard.models._layers import tie_bases

from ..building.four_bit import round_base
from ..building.model import BuiltModel, Recipe, build_model
from ..checkpoints.format import Checkpoint
from ..compression.report import Size, weight_bytes
from ..modeling.config import auto_class, is_dequantized, load_config
from ..modeling.source import ModelSource, content_hash, download_weights, resolve_source, weights_hash
from ..runtime.result_store import ResultStore
from . import checking, end_marker
from .adapter_base import is_as_loaded, own_base_name, save_changed_base
from .adapter_files import save_adapter
from .base_files import copy_base_files
from .merging import merge_layers, merges
from .model_card import ModelCard, Saved
from .older_readers import spell_for_older_readers
from .prediction_layers import copy_prediction_layers
from .vllm_serving import prepare_serving

log = logging.getLogger(__name__)


def load_model(
    recipe: Recipe, checkpoint: Checkpoint | None, calibration: ResultStore | None, cache: Path
) -> BuiltModel:
    """The model at a checkpoint. Without one, it is as it was before the first step, and needs the `calibration`."""
    folder = weights_folder(recipe.source, recipe.options, cache)
    built = build_model(recipe, folder, checkpoint.calibration if checkpoint else calibration)
    if checkpoint is not None:
        checkpoint.load_weights(built)
    return built


def export_model(
    recipe: Recipe,
    base: Path,
    load: Callable[[], BuiltModel],
    checkpoint: Checkpoint | None,
    tokenizer: PreTrainedTokenizerBase,
    card: ModelCard,
    output: Path,
    *,
    is_for_cache: bool = False,
) -> Size:
    """`base` is the base model's `weights_folder`, and `load` gives the model with the weights of `checkpoint`."""
    partials = {name: hidden_twin(output / name) for name in (runs.ADAPTER, runs.MODEL)}
    try:
        expected, saved = _save(recipe, base, load(), checkpoint, partials)
        release_memory()
        if recipe.end_token_ids:
            end_marker.name_in_tokenizer(tokenizer, recipe.end_token_ids[0])
        written = {name: partial for name, partial in partials.items() if partial.exists()}
        for name, partial in written.items():
            tokenizer.save_pretrained(partial)
            copy_base_files(base, partial, tokenizer, trust_remote_code=recipe.options.trust_remote_code)
            spell_for_older_readers(partial)
            (partial / MODEL_CARD).write_text(card.text(saved, base, for_adapter=name == runs.ADAPTER), "utf-8")
        provenance = card.provenance(weights_hash(partials[runs.MODEL]))
        for partial in written.values():
            (partial / runs.PROVENANCE).write_text(provenance.model_dump_json(indent=2), "utf-8")
        checking.check_model(partials[runs.MODEL], recipe, expected)
        release_memory()
        if saved.own_base is not None and not is_for_cache:
            _add_base(recipe, base, tokenizer, partials[runs.ADAPTER] / saved.own_base, grew=saved.grew)
        for name, partial in written.items():
            publish_folder(partial, output / name)
        return saved.size
    finally:
        for partial in partials.values():
            remove_folder(partial)


def _add_base(recipe: Recipe, base: Path, tokenizer: PreTrainedTokenizerBase, folder: Path, *, grew: bool) -> None:
    if is_as_loaded(recipe) and not grew:
        link_or_copy(base, folder)
        if not (folder / runs.PROVENANCE).exists():  # The first release's card has its spec, with paths and prompts.
            (folder / MODEL_CARD).unlink(missing_ok=True)
        return
    expected = save_changed_base(recipe, base, tokenizer, folder)
    release_memory()
    checking.check_model(folder, recipe, expected)
    release_memory()


def _save(
    recipe: Recipe, base: Path, built: BuiltModel, checkpoint: Checkpoint | None, folders: dict[str, Path]
) -> tuple[checking.Expectation, Saved]:
    """Nothing that it returns keeps a weight of `built` alive."""
    model, folder = built.model.eval(), folders[runs.MODEL]
    round_base(built, recipe)
    trained, planned = checking.probe(model), merges(model)
    built.compression.unwrap(model)
    tie_bases(model, False)
    was_dequantized, serving = is_dequantized(load_config(base, recipe.options)), None
    own_base = own_base_name(recipe)
    if built.peft is not None:
        if own_base is not None:  # With the dot, it cannot be taken for a hub id.
            built.peft.peft_config["default"].base_model_name_or_path = f"./{own_base}"
        save_adapter(built.peft, folders[runs.ADAPTER])
        checking.check_adapter(folders[runs.ADAPTER], built)
        serving = prepare_serving(built, recipe, folders[runs.ADAPTER], was_dequantized=was_dequantized)
        merge_layers(model, planned)
        model = built.peft.merge_and_unload()
    if recipe.end_token_ids:
        end_marker.name_in_config(model, recipe.end_token_ids[0])
    built.compression.save(model, folder)
    # They would have to be compressed or dequantized as the other layers were.
    if recipe.compression is None and not was_dequantized:
        copy_prediction_layers(model, base, folder)
    saved = Saved(
        size=Size(parameters=model.num_parameters(), bytes=weight_bytes(folder)),
        auto_class=auto_class(model.config).__name__,
        sees_images=hasattr(model.config, "vision_config"),
        grew=built.grew,
        was_dequantized=was_dequantized,
        serving=serving,
        own_base=own_base,
    )
    is_as_saved = recipe.adapter is None and recipe.compression is None
    return checking.expect(model, trained, checkpoint if is_as_saved else None), saved


def release_memory() -> None:
    """Between one model and the next. Modules hold cycles, and glibc keeps what was freed."""
    gc.collect()
    with suppress(AttributeError):  # Other C libraries lack it.
        ctypes.CDLL(None).malloc_trim(0)


def export_checkpoint(
    folder: Path,
    output: Path,
    cache: Path,
    *,
    trust_remote_code: bool,
    to_train: bool = False,
    is_for_cache: bool = False,
) -> None:
    """Export any kept checkpoint. It needs its base model, but not its data or the rest of its run."""
    checkpoint = Checkpoint.open(folder).verify()
    manifest = checkpoint.manifest
    if manifest.recipe.options.trust_remote_code and not trust_remote_code:
        message = "This checkpoint's model brings its own code. If you trust it, set trust_remote_code."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    card = ModelCard(manifest.resolved, manifest.state, manifest.state.step)

    def load() -> BuiltModel:
        built = load_model(manifest.recipe, checkpoint, None, cache)
        return replace(built, compression=built.compression.for_further_training(built.model)) if to_train else built

    base = weights_folder(manifest.recipe.source, manifest.recipe.options, cache)
    export_model(manifest.recipe, base, load, checkpoint, tokenizer, card, output, is_for_cache=is_for_cache)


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


def weights_folder(source: ModelSource, options: ModelOptions, cache: Path, *, to_train: bool = True) -> Path:
    """A folder that transformers can load. A checkpoint is exported into the cache to become one."""
    if source.folder is not None and content_hash(source, cache) != source.content_hash:
        message = f"The base model {source.name} has changed or is gone since the run began. Put it back as it was."
        raise RunError(ErrorCode.MODEL_NOT_FOUND, message)
    if source.folder is None or not source.is_checkpoint:
        return download_weights(source)
    exported = cache / "models" / f"{source.content_hash}{'' if to_train else '-as-exported'}"
    atexit.register(hold(exported).close)  # A run loads it more than once.
    remove_unheld(exported.parent, KEPT_UNUSED_SECONDS)
    with FileLock(exported / ".lock"):
        if not (exported / runs.MODEL).exists():
            export_checkpoint(
                source.folder,
                exported,
                cache,
                trust_remote_code=options.trust_remote_code,
                to_train=to_train,
                is_for_cache=True,
            )
    return exported / runs.MODEL
