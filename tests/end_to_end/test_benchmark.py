"""The benchmarks still run, and the GPU kit still tells a sound result from a wrong one."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.bench import Result
from benchmarks.kit.__main__ import run_stage
from benchmarks.kit.experiments import EXPERIMENTS
from benchmarks.kit.findings import Finding, Item, Report
from benchmarks.processes import read_rows, started

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_benchmark_finds_what_it_imports():
    files = [path for path in (ROOT / "benchmarks").rglob("[a-z]*.py") if path.name != "sitecustomize.py"]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    assert "benchmarks.speed" in modules
    for module in modules:
        importlib.import_module(module)


@pytest.mark.slow
def test_the_kit_compares_with_the_peer_and_tries_ideas(tmp_path):
    items = ["headline", "small-chunks", "last-block", "flex"]
    command = [sys.executable, "-m", "benchmarks.kit", "--no-compile", "--only", *items]
    command += ["--work", tmp_path, "--output", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A rehearsal on the CPU" in done.stdout
    found = {row["item"]: row for row in read_rows(tmp_path / "results.jsonl")}
    assert [found[item]["status"] for item in items] == ["ok", "ok", "ok", "skipped"]
    headline = found["headline"]["figures"]
    assert headline["ratio"] == headline["ours"]["tokens_per_second"] / headline["peer"]["tokens_per_second"]


def measured(loss=5.0, gradient=(1.0, 2.0), effects=("use_chunks_of",)):
    row = {"tokens": 9, "loss": loss, "grad_norm": 1.0, "peak_memory_bytes": 1, "graphs": 0}
    row |= {"gradients": {"weight": gradient}, "effects": dict.fromkeys(effects, 1)}
    return Result("", [row | {"time": step} for step in range(10)], "Path: packed")


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"loss": 5.001}, None),
        ({"loss": 5.1}, "computes something else"),
        ({"loss": float("nan")}, "computes something else"),
        ({"gradient": (2.0, 1.0)}, "computes something else"),
        ({"gradient": (1.0, float("nan"))}, "computes something else"),
        ({"effects": ()}, "took no effect"),
    ],
)
def test_an_idea_that_is_wrong_or_idle_fails(changes, fault):
    bench = SimpleNamespace(ours=lambda spec: measured(**changes) if "metadata" in spec else measured())
    [finding] = EXPERIMENTS["small-chunks"].find(
        SimpleNamespace(gpus=[], may_compile=False, bench=lambda *_, **__: bench)
    )
    assert finding.status == ("failed" if fault else "ok")
    assert (fault or "1.000 times") in finding.text


def test_an_item_that_hangs_or_fails_loses_no_other_result(tmp_path):
    children = []

    def hangs(_kit):
        yield Finding("ok", "early")
        with started(["timeit", "while True: pass"], subprocess.DEVNULL) as process:
            children.append(process.pid)
            process.wait()

    def fails(_kit):
        yield Finding("ok", (tmp_path / "missing").read_text())

    def last(_kit):
        yield Finding("ok", "late")

    items = [Item("hangs", hangs, share=0.01), Item("fails", fails), Item("last", last)]
    kit = SimpleNamespace(report=Report(tmp_path), is_rehearsal=True)
    run_stage(kit, 4, items, seconds=60)
    assert [row["status"] for row in read_rows(tmp_path / "results.jsonl")] == ["ok", "out of time", "failed", "ok"]
    assert "`4 --only hangs`" in (tmp_path / "report.md").read_text()
    assert kit.report.has_failed
    assert not psutil.pid_exists(children[0])
