"""What follows running out of memory: a smaller start, if the trainer has named one that can help, or else advice."""

import json
from contextlib import suppress

from ..errors import ErrorCode, Failure, Shortage, Work
from ..runs import Failed, Outcome, Phase, Planned, RunRequest
from ..spec import Resources, Stage

_WORK_IN = {
    Phase.PREPARING: Work.PREPARATION,
    Phase.LOADING: Work.LOADING,
    Phase.GENERATING: Work.GENERATION,
    Phase.CALIBRATING: Work.CALIBRATION,
    Phase.EVALUATING: Work.EVALUATION,
    Phase.EXPORTING: Work.EXPORT,
}
_LESS_STATE = "Resume it with more or larger {devices}, or use LoRA or a smaller model."
_ADVICE = {
    Work.PREPARATION: "Free some memory, lower TUNEYARD_DATA_CORES, or use a larger machine.",
    Work.GENERATION: "Each rank needs the whole teacher and one prompt's cache. Resume it with larger {devices}, or "
    "use a smaller teacher, a lower data.from_teacher.max_new_tokens or a lower data.max_length.",
    Work.CALIBRATION: "Each rank needs the whole original model and one example, so more ranks would not help. Resume "
    "it with larger {devices}, or use a lower compression.calibration.max_length, the published "
    "compression.recipe or a smaller model.",
    Work.FORWARD_BACKWARD: "Resume it with more or larger {devices}, or use a lower data.max_length, LoRA or a smaller "
    "model.",
    Work.EVALUATION: "Resume it with larger {devices}, or use a lower data.max_length or a smaller model.",
    Work.ANSWERING: "Resume it with larger {devices}, or allow shorter answers.",
    Work.SAMPLING: "Resume it with larger {devices}, or use shorter evaluation.prompts or a lower "
    "evaluation.sampling.max_new_tokens.",
    Work.EXPORT: "The export needs one copy of the model. Free some memory or use a larger machine, and resume it.",
}
# Smaller micro-batches take nothing off the host, and offloading would only add to it.
_OF_A_GPUS_HOST = (
    "Raise the machine's or the container's memory, and resume it. If that is shared with other programs, set "
    "TUNEYARD_HOST_MEMORY_GIB to Tuneyard's part, and plans will keep to it. With more GPUs or LoRA, less is offloaded."
)


def with_remedy(outcome: Outcome, request: RunRequest, phase: Phase, planned: Planned | None) -> Outcome:
    """`planned` is what the ranks last said would help. Any outcome but a rank's shortage is left as it is."""
    if not isinstance(outcome, Failed) or (shortage := Shortage.reported_in(outcome.failure)) is None:
        return outcome
    work, on_gpu = shortage.work or _work_in(request, phase), request.device == "cuda"
    resources, cause = None, shortage._replace(work=work).failure.message
    if work in (Work.PREPARATION, Work.EXPORT):
        message = f"{cause} {_ADVICE[work]}"
    elif on_gpu and not shortage.of_gpu:
        message = f"{cause} {_OF_A_GPUS_HOST}"
    elif planned is not None and (resources := planned.smaller.get(work)):
        message = f"{cause} It starts again with {_changes(planned.used, resources)}. The result is the same."
    else:
        advice = _ADVICE.get(work, _LESS_STATE).format(devices="GPUs" if on_gpu else "machines")
        message = f"{cause} For that, nothing is left to shrink. {advice}"
    with suppress(OSError), (request.output / request.log).open("a", encoding="utf-8") as log:
        print(message, file=log)
    return Failed(failure=Failure(code=ErrorCode.OUT_OF_MEMORY, message=message), smaller=resources)


def _work_in(request: RunRequest, phase: Phase) -> Work:
    if request.stage is not Stage.RUN:
        return Work.PREPARATION if request.stage is Stage.PREPARE else Work.EXPORT
    # Only the first node hears of phases.
    return Work.FORWARD_BACKWARD if request.node else _WORK_IN.get(phase, Work.FORWARD_BACKWARD)


def _changes(before: Resources, after: Resources) -> str:
    return " and ".join(f"{key} {json.dumps(value)}" for key, value in after if value != getattr(before, key))
