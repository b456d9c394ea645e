"""What becomes of checks that raise, crash or hang, played by processes that import nothing."""

import json
import logging
import os
import sys
import tempfile
from functools import partial

import psutil
import pytest

from tests.support.servers import wait_until
from tuneyard.core.hardware import Gpu
from tuneyard.core.launch.doctor_checks import PREREQUISITES, SHORT_CHECKS, Check
from tuneyard.core.launch.doctor_runner import examine
from tuneyard.core.settings import Settings
from tuneyard.worker.host.self_test import find_gpu_fault, first_fault

pytestmark = pytest.mark.slow

_RANK = """
import json, os, pathlib, subprocess, sys, tempfile, time

faults = json.loads(os.environ["FAULTS"])
tempfile.mkdtemp()
for line in sys.stdin:
    check = json.loads(line)["check"]
    fault = faults.get(check) if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 else None
    answer = {"finding": {"verdict": "ok", "detail": str(os.getpid())}}
    if fault == "hang":
        pathlib.Path(os.environ["CHILD"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if fault == "crash":
        print("a library's complaint", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)
    if fault == "raise":
        answer = {"error": "OSError: " + os.environ["HF_TOKEN"]}
    if fault == "wrong":
        answer = {"finding": {"verdict": "failed", "detail": "it differs", "stops_training": True}}
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture
def play(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def play(checks, faults, **options):
        planted = {"FAULTS": json.dumps(faults), "HF_TOKEN": "hf_0123456789", "CHILD": str(tmp_path / "child")}
        command = [sys.executable, "-S", "-c", _RANK]
        results = list(examine(checks, ["GPU-a", "GPU-b"], os.environ | planted, command=command, **options))
        assert not list(temporary.iterdir())
        return {result.check: result for result in results}

    return play


def _is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_checks_go_on_after_one_that_raises_crashes_or_hangs_and_leave_nothing(play, tmp_path):
    faults = {name: name for name in ("wrong", "raise", "crash", "hang")}
    checks = [Check(name, "Mend it.", seconds=3 if name == "hang" else 60) for name in (*faults, "sound")]
    results = play([*PREREQUISITES, *checks], faults)
    assert {name: result.detail for name, result in results.items() if result.verdict != "ok"} == {
        "wrong": "cuda:1: it differs",
        "raise": "cuda:1: OSError: [hidden]",
        "crash": "cuda:1: the process died: Killed; its last words were: a library's complaint",
        "hang": "cuda:1: no answer in 3 s",
    }
    assert {(results[name].fix, results[name].stops_training) for name in faults} == {("Mend it.", True)}
    for pid in (results["device"].detail, results["sound"].detail, (tmp_path / "child").read_text()):
        wait_until(partial(_is_gone, int(pid)))


def test_nothing_is_tried_on_a_device_that_fails(play):
    device, *others = play(SHORT_CHECKS, {"device": "crash"}).values()
    assert device.stops_training
    assert {(each.verdict, each.detail) for each in others} == {("skipped", '"device" failed')}


@pytest.mark.parametrize(
    ("check", "fault", "is_set_aside"),
    [
        ("compiler", "raise", False),
        ("compiler", "wrong", True),
        ("attention: flash_attn", "crash", False),
        ("collectives", "raise", True),
        ("libraries", "raise", True),
    ],
)
def test_only_what_stops_training_sets_a_worker_aside(play, caplog, check, fault, is_set_aside):
    with caplog.at_level(logging.WARNING):
        aside = first_fault(play(SHORT_CHECKS, {check: fault}).values())
    assert (aside is not None) == is_set_aside
    said, fix = aside.message if aside else caplog.text, next(each.fix for each in SHORT_CHECKS if each.name == check)
    assert (f"{check}: " in said, "cuda:1" in said, fix in said) == (True, True, True)


def test_an_optional_check_that_uses_up_the_time_sets_no_worker_aside(play):
    results = play(SHORT_CHECKS, {"attention: flash_attn": "hang"}, seconds=5)
    assert "no answer" in results["compiler"].detail
    assert first_fault(results.values()) is None


def test_a_gpu_that_torch_cannot_use_sets_its_worker_aside():
    aside = find_gpu_fault([Gpu(id="GPU-none", model="NVIDIA H100", memory_mib=None)], Settings())
    assert (aside.code, "device: cuda:0: " in aside.message, "of torch" in aside.message) == (
        "self_test_failed",
        True,
        True,
    )
