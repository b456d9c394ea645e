"""The work before the first step: what it reads, what it reports, and that it is done once."""

import math
import os
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.support.grids import full
from tests.support.models import make_model
from tests.support.plain_compression import all_inputs, layers_of
from tests.support.plain_loop import example_losses, load_plain
from tests.support.rows import chat_rows, merged, token_rows, write_jsonl
from tests.support.training import signal_when, tiny_spec, train
from tests.trainer.compression.calibrating import ONE_RANK
from tests.trainer.compression.twins import INT3, LORA, PUBLISHED, SHARED, assert_same_logits, plain_start
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode
from tuneyard.core.runs import Phase
from tuneyard.trainer.compression.calibration import Calibrator
from tuneyard.trainer.compression.calibration.blockwise import BlockwiseForward, GramTarget
from tuneyard.trainer.modeling.structure import blocks

slow = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2", "opt", "bloom", "lfm2"])
def test_a_block_at_a_time_sees_what_whole_forward_passes_see_and_runs_each_block_once(family):
    model, rows, shown, passes = make_model(family).eval(), token_rows(3), [], []
    names = {layer: name for name, layer in layers_of(model).items()}
    expected = all_inputs(model, layers_of(model), rows)
    for layer in names:
        layer.register_forward_hook(lambda module, *_: passes.append(module))
    walk = BlockwiseForward(
        Calibrator(model, [torch.tensor(row["input_ids"]) for row in rows], ONE_RANK, None, shown.append, 0)
    )
    for number, block in enumerate(blocks(model), 1):
        inside = {names[layer]: layer for layer in block.modules() if layer in names}
        watches = {name: GramTarget([layer], *[expected[name].shape[1]] * 2) for name, layer in inside.items()}
        for name, gram in walk.measure(number, watches).items():
            torch.testing.assert_close(gram[0].float(), expected[name].T @ expected[name], rtol=1e-4, atol=1e-4)
    assert {passes.count(layer) for block in blocks(model) for layer in block.modules() if layer in names} == {3}
    assert shown == pytest.approx([step / 6 for step in range(6)])


@torch.no_grad()
def mean_loss(model, rows):
    return torch.cat([example_losses(model.eval(), row, {}, None) for row in rows]).mean().item()


@slow
@pytest.mark.parametrize(
    ("compression", "has_eval"), [(INT3, True), full(INT3, False), full(SHARED, True), (SHARED, False)], ids=str
)
def test_the_report_scores_all_three_models(models, rows, data, held_out, held_out_rows, out, compression, has_eval):
    spec = tiny_spec(models("llama"), data, compression=compression)
    spec["data"]["eval"] = str(held_out) if has_eval else None
    run = train(spec | {"resources": {"gpus_per_node": 2}}, out)
    report = run.json(runs.COMPRESSION_REPORT)
    stages = {"original": load_plain(spec["model"]), "compressed": plain_start(spec, rows, out), "trained": run.model()}
    for stage, model in stages.items():
        loss = mean_loss(model, held_out_rows if has_eval else rows)
        assert (report[stage]["eval_loss"], report[stage]["eval_perplexity"]) == pytest.approx(
            (loss, math.exp(loss)), rel=1e-4
        )
        assert f"{report[stage]['eval_loss']:.4f}" in (out / "model/README.md").read_text()
    assert report["original"]["parameters"] == stages["original"].num_parameters()
    assert report["compressed"]["bytes"] == report["trained"]["bytes"] < report["original"]["bytes"]
    assert report["scored_on"] == ("evaluation_data" if has_eval else "training_sample")
    assert bool(run.rows("eval")) == has_eval


@slow
def test_calibration_takes_its_own_data_cut_to_its_length(models, data, tmp_path, out):
    own = token_rows(12, seed=5)
    calibration = {"data": str(write_jsonl(tmp_path / "own.jsonl", own)), "max_length": 20}
    spec = tiny_spec(
        models("llama"), data, compression=SHARED | PUBLISHED | {"calibration": calibration}, training={"max_steps": 0}
    )
    run = train(spec, out)
    assert_same_logits(run.model(), plain_start(spec, [{"input_ids": row["input_ids"][:20]} for row in own], out))
    assert run.json(runs.DATA_REPORT)["calibration"]["examples"] == 12

    write_jsonl(tmp_path / "own.jsonl", own[1:])
    assert train(spec, out, must_finish=False).failure.code == ErrorCode.RESUME_MISMATCH
    write_jsonl(tmp_path / "own.jsonl", [])
    assert "compression.calibration.data has no rows" in train(spec, out, must_finish=False).failure.message


@slow
def test_too_little_calibration_is_warned_of(models, data, out):
    compression = SHARED | {"refit": True, "calibration": {"examples": 2, "max_length": 2}}
    run = train(tiny_spec(models("llama"), data, compression=compression), out)
    assert "Calibrating on 2 examples, with 4 tokens" in run.log
    assert "too few tokens" in run.log


def _terminate_after(pieces):
    from tuneyard.trainer.runtime.result_store import ResultStore

    put, made = ResultStore.put, []

    def put_and_count(self, name, tensors):
        put(self, name, tensors)
        made.append(name)
        if len(made) == pieces:
            os.kill(os.getpid(), signal.SIGTERM)

    ResultStore.put = put_and_count


def pieces_of(out):
    """A piece that is made again is a new file."""
    paths = [path for path in [*(out / runs.PRECOMPUTED).rglob("[!.]*"), out / runs.TEACHER_DATA] if path.is_file()]
    for_the_export = out / runs.PRECOMPUTED / "export"  # That comes after the last step.
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.parent != for_the_export}


@slow
@pytest.mark.parametrize(
    ("compression", "adapter", "stops"),
    [
        (INT3, LORA, (2, 7)),
        full(INT3 | PUBLISHED, None, (3,)),
        (SHARED, None, (3, 18, 20)),
        full(SHARED, LORA, (5,)),
        full(SHARED | PUBLISHED | {"refit": True}, LORA, (1, 12, 12)),
    ],
    ids=["gptq-lora", "clip", "weighted", "weighted-lora", "basis-lora"],
)
def test_stops_in_every_phase_redo_nothing_and_change_nothing(models, tmp_path, out, compression, adapter, stops):
    chats = write_jsonl(tmp_path / "chats.jsonl", chat_rows(40))
    spec = tiny_spec(models("llama", num_hidden_layers=4), chats, compression=compression, adapter=adapter)
    changes = {
        "data": {"from_teacher": {"max_new_tokens": 8}},
        "loss": {"type": "distill"},
        "training": {"batch_size": 10},
    }
    spec = merged(spec, changes)
    kept = {}
    for stop in [*(partial(_terminate_after, count) for count in stops), partial(signal_when, Phase.TRAINING, 2)]:
        assert not isinstance(train(spec, out, before=stop, must_finish=False).outcome, runs.Finished)
        assert pieces_of(out).items() > kept.items()
        kept = pieces_of(out)
    # On other ranks the last bit of a weight may differ, and a quantizer can make a whole level of that.
    resumed = train(
        spec | {"resources": {"gpus_per_node": 2, "zero_stage": 3} if "reduction" in compression else {}}, out
    )
    assert pieces_of(out) == kept
    assert "Resuming after step 2" in resumed.log

    unbroken = train(spec, tmp_path / "unbroken")
    assert (out / runs.TEACHER_DATA).read_text() == (unbroken.output / runs.TEACHER_DATA).read_text()
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-4)
    assert_same_logits(resumed.model(), unbroken.model())


@slow
def test_a_damaged_piece_is_made_again_and_another_spec_s_are_not_used(models, data, out):
    spec = tiny_spec(models("llama"), data, compression=SHARED, training={"max_steps": 0})
    expected = train(spec, out).model()
    for piece in ("layout", "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.q_proj.factors"):
        os.truncate(path := out / runs.PRECOMPUTED / f"calibration/{piece}.safetensors", path.stat().st_size // 2)
    assert_same_logits(train(spec, out).model(), expected, 0)

    shutil.rmtree(out / runs.MODEL)
    spec = merged(spec, {"model": str(models("llama", initializer_range=0.2))})
    assert_same_logits(train(spec, out).model(), train(spec, out.with_name("fresh")).model(), 0)


def _calibrate_otherwise():
    """As other hardware does, by less."""
    from tuneyard.trainer.compression.basis_sharing import sensitivity
    from tuneyard.trainer.compression.calibration import sequential

    sequential._DAMPING = sensitivity._DAMPING = 100


@slow
@pytest.mark.parametrize(("compression", "adapter"), [(INT3, LORA), (SHARED, None), full(SHARED, LORA)], ids=str)
def test_a_run_that_lost_its_calibration_keeps_its_weights_and_ranks(models, data, tmp_path, out, compression, adapter):
    spec = tiny_spec(models("llama"), data, compression=compression, adapter=adapter)
    train(spec, out, before=partial(signal_when, Phase.TRAINING, 2), must_finish=False)
    shutil.rmtree(out / runs.PRECOMPUTED)
    resumed = train(spec, out, before=_calibrate_otherwise)
    assert "Resuming after step 2" in resumed.log
    assert_same_logits(resumed.model(), train(spec, tmp_path / "unbroken").model())


@slow
def test_a_changed_teacher_is_refused_on_resume(models, data, tmp_path, out):
    moved = shutil.copytree(models("gpt2"), tmp_path / "moved")
    spec = tiny_spec(models("llama"), data, loss={"type": "distill", "teacher": str(models("gpt2"))})
    train(spec, out, before=partial(signal_when, Phase.TRAINING, 1), must_finish=False)
    other = train(merged(spec, {"loss": {"teacher": str(models("qwen3"))}}), out, must_finish=False)
    assert "the teacher has changed" in other.failure.message
    assert train(merged(spec, {"loss": {"teacher": {"name": str(moved)}}}), out).summary.steps == 4
