"""The base of an adapter that was trained from a job or a checkpoint, which nobody could load by its name.

It goes into the adapter's folder whole. Stacking the parent's adapter would not give it: a merge rounds, and a parent
may be quantized or fully tuned.
"""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from tuneyard.core import runs
from tuneyard.core.jobs.records import parse_job_reference
from tuneyard.models._layers import tie_bases

from ..building.four_bit import round_base
from ..building.model import Recipe, build_model
from ..runtime.hashing import text_hash
from . import checking
from .base_files import copy_base_files
from .older_readers import spell_for_older_readers


def own_base_name(recipe: Recipe) -> str | None:
    """None if it needs none. Another base has another name, so a relative path can never lead to the wrong one."""
    if recipe.adapter is None or recipe.compression is not None:
        return None
    if not (parse_job_reference(recipe.source.name) or recipe.source.is_checkpoint):
        return None
    changes = recipe.options.model_dump_json(include={"context", "arguments"})
    facts = (recipe.source.content_hash, changes, recipe.adapter.base_bits, recipe.precision, recipe.tokenizer_size)
    return runs.ADAPTER_BASE_PREFIX + text_hash(repr(facts))[:12]


def is_as_loaded(recipe: Recipe) -> bool:
    """Whether training took the base's weights and settings as they are, new tokens aside."""
    return not (recipe.has_four_bit_base or recipe.options.context or recipe.options.arguments)


def save_changed_base(
    recipe: Recipe, base: Path, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> checking.Expectation:
    """As the adapter met it: rounded to 4 bits, with its new rows and its changed settings."""
    built = build_model(recipe.model_copy(update={"adapter": None}), base, None)
    round_base(built, recipe)
    probed = checking.probe(built.model.eval())
    tie_bases(built.model, False)
    built.compression.save(built.model, folder)
    tokenizer.save_pretrained(folder)
    copy_base_files(base, folder, tokenizer, trust_remote_code=recipe.options.trust_remote_code)
    spell_for_older_readers(folder)
    return checking.expect(built.model, probed, None)
