"""A sweep from the command line to its ranking, with real workers."""

import json

import pytest
from click.testing import CliRunner

from tests.support.rows import chat_rows, write_jsonl
from tests.support.servers import Up
from tests.support.training import tiny_spec
from tuneyard.cli import main
from tuneyard.client import Client

pytestmark = pytest.mark.slow


def test_members_share_their_prepared_data_and_their_split_and_the_one_that_learns_wins(models, tmp_path):
    data = write_jsonl(tmp_path / "train.jsonl", chat_rows(40))
    spec = tiny_spec(models("llama"), data, training={"max_steps": 30})
    spec["data"] |= {"eval_fraction": 0.25}
    training = [spec["training"] | {"seed": seed, "learning_rate": rate} for seed, rate in ((1, 1e-7), (2, 1e-2))]
    (tmp_path / "sweep.json").write_text(json.dumps({"spec": spec, "vary": {"training": training}}))

    with Up(tmp_path, allowed_roots=models("llama").parent) as up, Client(up.url) as client:
        done = CliRunner().invoke(
            main, ["sweep", str(tmp_path / "sweep.json"), "-f", "--json"], env={"TUNEYARD_URL": up.url}
        )
        assert done.exit_code == 0, done.output
        sweep = client.sweep(json.loads(done.stdout)["id"])
        paths = [client.download(job.id, tmp_path / job.id, paths=["predictions.jsonl"])[0] for job in sweep.jobs]

    assert (sweep.best, sweep.metric.name, sweep.within_noise) == (sweep.jobs[1].id, "exact_match", False)
    assert [(each.value, each.is_paired) for each in sweep.ranking] == [(1, False), (0, True)]
    first, second = ([json.loads(row)["line"] for row in path.read_text().splitlines()] for path in paths)
    assert (len(first), first) == (10, second)
    assert len(list(tmp_path.glob("cache/data/*/ready/manifest.json"))) == 1
