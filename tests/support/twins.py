"""A service's job against the plain loop."""

import pytest

from tests.support.plain_loop import assert_same_weights, load_plain, plain_train
from tests.support.rows import merged, token_rows, write_jsonl
from tests.support.training import tiny_spec

ROWS = token_rows(16)


def long_spec(client, base, folder, name, **changes):
    """80 steps, with a checkpoint at every other. Under the planted brake it outlasts any test."""
    data = client.upload(write_jsonl(folder / "train.jsonl", ROWS)).id
    spec = tiny_spec(base, data, name=name, training={"epochs": 20, "learning_rate": 1e-4})
    return merged(spec | {"checkpoint": {"every_steps": 2}}, changes)


def assert_trained_as_the_plain_loop(client, job_id, base, spec, folder):
    job = client.wait(job_id)
    assert job.status == "succeeded", (job.error, client.logs(job_id).decode())
    client.download(job_id, folder / "download")
    plain = load_plain(base)
    history = plain_train(plain, ROWS, spec)
    assert [row["loss"] for row in client.metrics(job_id)] == pytest.approx(history["loss"], rel=1e-4)
    assert_same_weights(load_plain(folder / "download/model"), plain, tolerance=1e-4)
    return job
