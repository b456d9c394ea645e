"""From a recipe and a checkpoint to `model/` and `adapter/`. They get those names only once they pass the check."""

from pathlib import Path

from filelock import FileLock
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import hidden_twin, publish_folder, remove_folder
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.export import checking
from tuneyard.trainer.export.model_card import model_card
from tuneyard.trainer.modeling.building import Recipe, build_model
from tuneyard.trainer.modeling.source import ModelSource, content_hash, download_weights


def export_model(
    recipe: Recipe,
    checkpoint: Checkpoint | None,
    tokenizer: PreTrainedTokenizerBase,
    card: str,
    output: Path,
    cache: Path,
) -> None:
    """Without a checkpoint, this exports the model as it is before the first step."""
    built = build_model(recipe, weights_folder(recipe.source, cache, recipe.options.trust_remote_code))
    if checkpoint is not None:
        checkpoint.load_weights(built)
    partials = {name: hidden_twin(output / name) for name in (runs.ADAPTER, runs.MODEL)}
    try:
        model = built.model.eval()
        logits = checking.probe_logits(model)
        if built.peft is not None:
            built.peft.save_pretrained(partials[runs.ADAPTER], save_embedding_layers=built.grew)
            model.generation_config.save_pretrained(partials[runs.ADAPTER])
            checking.check_adapter(partials[runs.ADAPTER], built)
            model = built.peft.merge_and_unload()
        model.save_pretrained(partials[runs.MODEL])
        written = {name: partial for name, partial in partials.items() if partial.exists()}
        for partial in written.values():
            tokenizer.save_pretrained(partial)
        checking.check_model(partials[runs.MODEL], recipe, model, logits, None if built.peft else checkpoint)
        for name, partial in written.items():
            (partial / "README.md").write_text(card, encoding="utf-8")
            publish_folder(partial, output / name)
    finally:
        for partial in partials.values():
            remove_folder(partial)


def export_checkpoint(folder: Path, output: Path, cache: Path, *, trust_remote_code: bool) -> None:
    """Export any kept checkpoint. It needs its base model, but not its data or the rest of its run."""
    checkpoint = Checkpoint.open(folder).verify()
    manifest = checkpoint.manifest
    if manifest.recipe.options.trust_remote_code and not trust_remote_code:
        message = "This checkpoint's model brings its own code. If you trust it, set trust_remote_code."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    card = model_card(manifest.resolved, manifest.state, manifest.state.step)
    export_model(manifest.recipe, checkpoint, tokenizer, card, output, cache)


def weights_folder(source: ModelSource, cache: Path, trust_remote_code: bool) -> Path:
    """A folder that transformers can load. A checkpoint is exported into the cache to become one."""
    if source.folder is not None and content_hash(source, cache) != source.content_hash:
        message = f"The base model {source.name} has changed or is gone since the run began. Put it back as it was."
        raise RunError(ErrorCode.MODEL_NOT_FOUND, message)
    if source.folder is None or not source.is_checkpoint:
        return download_weights(source)
    exported = cache / "models" / str(source.content_hash)
    exported.mkdir(parents=True, exist_ok=True)
    with FileLock(exported / ".lock"):
        if not (exported / runs.MODEL).exists():
            export_checkpoint(source.folder, exported, cache, trust_remote_code=trust_remote_code)
    return exported / runs.MODEL
