"""Checking, before any weights are read, that another model can teach this one."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Spec
from tuneyard.trainer.data import load_tokenizer
from tuneyard.trainer.modeling.config import context_length, load_config


def check_teacher(folder: Path, spec: Spec, tokenizer: PreTrainedTokenizerBase) -> None:
    """`spec` has its defaults resolved, and `tokenizer` is the student's."""
    options = spec.teacher_options
    assert options is not None
    context = context_length(load_config(folder, options))
    if context is not None and context < spec.data.max_length:
        raise RunError(
            ErrorCode.INVALID_SPEC,
            f"data.max_length is {spec.data.max_length}, but the teacher's context is {context} tokens. Lower it, or "
            "extend the context with loss.teacher.context.",
        )
    # It gets the student's additions, so that only a real difference remains.
    as_model = options.model_copy(update={"special_tokens": spec.model_options.special_tokens})
    theirs = load_tokenizer(folder, spec.model_copy(update={"model": as_model})).get_vocab()
    ours = tokenizer.get_vocab()
    if differing := [token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)]:
        raise RunError(
            ErrorCode.INVALID_SPEC,
            f"The teacher {options.name} has another tokenizer than {spec.model_options.name}: {len(differing):,} "
            f"tokens differ, such as {min(differing)!r}. Their predictions cannot be compared; choose a teacher with "
            "the same tokenizer.",
        )
