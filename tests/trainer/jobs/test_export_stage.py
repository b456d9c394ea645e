"""The export as a stage of its own: what it needs, what it leaves alone, and what it holds in memory."""

import pkgutil
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.support.plain_loop import assert_equals_plain_loop
from tests.support.training import request_for, run_stage, tiny_spec, train
from tests.trainer.compression.twins import INT3, LORA, SHARED
from tuneyard.core import runs
from tuneyard.core.files import link_or_copy
from tuneyard.core.runs import Finished
from tuneyard.core.spec import Stage
from tuneyard.trainer.export.checking import _digest
from tuneyard.trainer.export.writing import export_checkpoint

pytestmark = pytest.mark.slow


def _forbid(*names):
    def refuse(*_, **__):
        raise AssertionError("this stage has no use for it")

    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, refuse)


_GPUS_AND_RANKS = ("torch.cuda._lazy_init", "torch.distributed.init_process_group", "deepspeed.get_accelerator")
_HASHING = "tuneyard.trainer.checkpoints.format.Checkpoint.verify"


def test_the_export_needs_no_gpu_ranks_or_data_and_hashes_only_a_copied_checkpoint(models, rows, data, tmp_path, out):
    base, own_data = shutil.copytree(models("llama"), tmp_path / "base"), shutil.copy(data, tmp_path)
    spec = tiny_spec(base, own_data)
    assert run_stage(request_for(spec, out)).outcome == Finished(summary=None)
    assert not (out / runs.MODEL).exists()

    # As a new attempt on another machine has it.
    Path(own_data).unlink()
    shutil.rmtree(tmp_path / "cache")
    moved = {"locations": {str(base): base.rename(tmp_path / "moved")}}
    link_or_copy(out, linked := tmp_path / "linked")
    request = request_for(spec, linked, Stage.EXPORT).model_copy(update=moved)
    run = run_stage(request, before=partial(_forbid, *_GPUS_AND_RANKS, _HASHING))
    assert run.summary.steps == 4
    assert_equals_plain_loop(run, models("llama"), rows, spec)

    copied = shutil.copytree(out, tmp_path / "copied")
    file = next(runs.checkpoint_folder(copied, 4).glob("*.safetensors"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    failure = run_stage(request.model_copy(update={"output": copied})).failure
    assert (failure.code, "has changed" in failure.message) == ("checkpoint_unusable", True)

    shutil.rmtree(copied / runs.PRECOMPUTED)
    assert "Resume the run" in run_stage(request.model_copy(update={"output": copied})).failure.message


def test_the_report_is_scored_once_and_by_the_training_stage(models, data, out):
    spec = tiny_spec(models("llama"), data, compression=SHARED)
    run_stage(request_for(spec, out))
    run = train(spec, out, before=partial(_forbid, "tuneyard.trainer.training.evaluation.evaluate"))
    report = run.json(runs.COMPRESSION_REPORT)
    assert report["trained"]["eval_loss"] < report["compressed"]["eval_loss"]


def _watch_loads(patch=setattr):
    """Each load of a model prints how many weights of the models before it are still in memory."""
    load, save, seen = AutoModelForCausalLM.from_pretrained, PreTrainedModel.save_pretrained, []

    def note(tensors):
        seen.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if not tensor.is_meta)

    def load_watched(*arguments, **options):
        print(
            f"Loading beside {sum(not each.expired() for each in seen)} weights." if seen else "Loading first.",
            flush=True,
        )
        model, report = load(*arguments, **options)
        note(model.parameters())
        return model, report

    def save_watched(model, folder, **options):
        note([*model.parameters(), *options.get("state_dict", {}).values()])
        save(model, folder, **options)

    patch(AutoModelForCausalLM, "from_pretrained", load_watched)
    patch(PreTrainedModel, "save_pretrained", save_watched)


@pytest.mark.parametrize(
    "method",
    [
        {},
        {"adapter": LORA},
        {"adapter": LORA | {"base_bits": 4}},
        {"compression": INT3, "adapter": LORA},
        {"compression": SHARED},
        {"compression": SHARED | {"export": "dense"}},
    ],
    ids=["full", "lora", "qlora", "quantized", "shared bases", "dense bases"],
)
def test_the_trained_model_is_gone_before_the_reload(models, data, tmp_path, out, method, monkeypatch, capsys):
    spec = tiny_spec(models("llama"), data, training={"max_steps": 1}, **method)
    run_stage(request_for(spec, out))
    run = run_stage(request_for(spec, out, Stage.EXPORT), before=_watch_loads)
    assert isinstance(run.outcome, Finished), run.log
    _watch_loads(monkeypatch.setattr)
    export_checkpoint(runs.checkpoint_folder(out, 1), tmp_path, tmp_path / "cache", trust_remote_code=False)
    # A compression job also loads the original and the export to time them.
    for printed, reloads in ((run.log, 3 if "compression" in method else 1), (capsys.readouterr().out, 1)):
        loads = [line for line in printed.splitlines() if line.startswith("Loading ")]
        assert loads == ["Loading first.", *["Loading beside 0 weights."] * reloads]


def test_a_digest_tells_weights_apart_by_value_and_shape_alone():
    weight = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[0, 0] = 0
    same, changed = weight.float(), weight.float()
    same[0, 0], changed[-1, -1] = -0.0, changed[-1, -1].nextafter(torch.tensor(9.0))
    assert _digest(weight) == _digest(same) == _digest(weight.T.contiguous().T)
    assert _digest(weight) not in (_digest(changed), _digest(weight.view(1000, 1100)))
