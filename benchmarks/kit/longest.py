"""The longest example that one GPU trains, with tiled MLPs and offloaded activations."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Result
from benchmarks.kit.findings import Finding, Item
from benchmarks.kit.setting import Kit
from benchmarks.processes import TrainerError

# By whether it is a rehearsal. The longest goes first, since one that does not fit fails in seconds.
_LENGTHS = {False: [eighths << 17 for eighths in (12, 10, 8, 7, 6, 5, 4, 3, 2)], True: [512]}
# A window takes the same memory as full attention, which at these lengths would take a quarter of an hour a step.
_WINDOWED = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096}


def _write_model(weights: Path, folder: Path) -> None:
    folder.mkdir()
    for path in weights.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    config = json.loads((weights / "config.json").read_text()) | _WINDOWED | {"max_position_embeddings": 1 << 21}
    (folder / "config.json").write_text(json.dumps(config))


def _longest(kit: Kit) -> Iterator[Finding]:
    (bench := kit.bench("1b")).prepare()
    savers = dict.fromkeys(("gradient_checkpointing", "tiled_mlp", "offload_activations"), True)
    changes = {"data": {"max_length": None}, "training": {"batch_size": 1}, "resources": savers | {"zero_stage": 1}}
    error = None
    with tempfile.TemporaryDirectory(dir=kit.work) as scratch:
        _write_model((bench.folder / "model").resolve(), Path(scratch, "model"))
        for length in _LENGTHS[kit.is_rehearsal]:
            Path(scratch, "train.jsonl").write_text(json.dumps({"input_ids": [3 + at % 499 for at in range(length)]}))
            output = Path(scratch, str(length))
            try:
                rows = kit.forks.train(bench.workload.spec(changes), output, bench.workload.gpu_id, 1)
            except TrainerError as failure:
                error = f"{length:,} did not: {failure}"
                continue
            ours = Result("", rows, (output / "train.log").read_text())
            text = f"{length:,} tokens trained in {ours.peak_gib:.1f} GiB, estimated at {ours.estimate_gib:.1f}."
            yield Finding("ok", f"{text} {error or ''}".strip(), {"tokens": length, "peak_gib": ours.peak_gib})
            return
    yield Finding("failed", f"No length trained. {error}")


ITEMS = [Item("longest", _longest)]
