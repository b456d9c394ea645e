"""Decoding with CUDA graphs and the GPU's kernels, against a whole forward pass in fp32 on the CPU."""

import random
from contextlib import nullcontext

import pytest
import torch

from tests.support.imagined_graphs import imagined_graphs
from tests.support.models import VOCABULARY, make_model
from tuneyard.core.runs import FastPath
from tuneyard.trainer.forward.kernels import relative_error
from tuneyard.trainer.generation import stepping
from tuneyard.trainer.generation.replaying import Replay, ReplayError
from tuneyard.trainer.runtime.failures import describe_failure
from tuneyard.trainer.runtime.fallbacks import FastPaths


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with imagined_graphs() if request.param == "cpu" else nullcontext():
        yield torch.device(request.param)


@pytest.fixture
def replays(monkeypatch, device):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph)))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", torch.float32, 1e-4), *[(each, torch.bfloat16, 0.04) for each in ("llama", "qwen2", "gemma2", "gpt2")]],
)
def test_rows_that_join_leave_and_outgrow_the_cache_get_their_own_logits(device, replays, family, dtype, tolerance):
    model, twin = (make_model(family, max_position_embeddings=256).to(dtype).eval() for _ in range(2))
    model, twin, rng = model.to(device), twin.float(), random.Random(0)
    rows, batch = [], None
    for step in range(30):
        if step in (0, 1, 7):
            rows.append([rng.randrange(VOCABULARY) for _ in range({0: 3, 1: 115, 7: 40}[step])])
            (joining := stepping.Batch(model)).read(rows[-1])
            batch.extend(joining) if step else (batch := joining)
        if kept := {18: [1, 2, 0], 22: [1, 2]}.get(step):
            batch.keep(kept)
            rows = [rows[row] for row in kept]
        rows = [[*row, rng.randrange(VOCABULARY)] for row in rows]
        for row, logits in zip(rows, batch.step([row[-1] for row in rows]), strict=True):
            with torch.no_grad():
                assert relative_error(logits.cpu(), twin(torch.tensor([row])).logits[0, -1]) <= tolerance
    assert len(replays) == 24


def test_a_function_that_waits_for_a_value_is_never_recorded(device, replays):
    replay, signs = Replay(), torch.tensor([1.0, 1.0, -1.0, 1.0], device=device)
    results = [float(replay(lambda each: each + 1 if each > 0 else each * 5, sign)) for sign in signs]
    assert (results, replays) == ([2, 2, -5, 2], [])


def test_a_graph_that_takes_a_changing_number_for_a_constant_restarts_the_run_without_graphs(device):
    replay, paths, one = Replay(), FastPaths(), torch.ones(2, device=device)
    paths.take(FastPath.CUDA_GRAPHS)
    assert [float(replay(lambda each, factor=factor: each * factor, one)[0]) for factor in (1, 2)] == [1, 2]
    with pytest.raises(ReplayError) as raised:
        replay(lambda each: each * 3, one)
    assert paths.with_fallback(describe_failure(raised.value), raised.value).avoid is FastPath.CUDA_GRAPHS
