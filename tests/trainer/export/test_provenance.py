"""What an export says of its inputs, and a rerun's check of them."""

import hashlib
import json
import shutil
from functools import partial

import pytest
import torch

from tests.support.hub import Hub, Repo, use_hub_in_rank
from tests.support.rows import chat_rows, write_jsonl
from tests.support.training import request_for, run_stage, tiny_spec, train
from tuneyard.core import runs
from tuneyard.core.jobs.reruns import pinned
from tuneyard.core.provenance import Origin, Recorded
from tuneyard.trainer.export.writing import export_checkpoint

pytestmark = pytest.mark.slow

FIRST, SECOND = "1" * 40, "2" * 40
HELD_OUT = "".join(json.dumps(row) + "\n" for row in chat_rows(2))


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("private-home")


@pytest.fixture(scope="module")
def hub(models):
    repos = {"team/tiny": Repo(models("llama"), FIRST), "datasets/team/chats": Repo({"train.jsonl": HELD_OUT}, FIRST)}
    with Hub(repos) as server:
        yield server


@pytest.fixture(scope="module")
def on_hub(hub, home):
    return partial(use_hub_in_rank, hub.server_port, home / "hub")


@pytest.fixture(scope="module")
def first_spec(home):
    (home / "chats/more").mkdir(parents=True)
    write_jsonl(home / "chats/a|b.jsonl", chat_rows(3))
    write_jsonl(home / "chats/more/c.jsonl", chat_rows(4))
    spec = tiny_spec("team/tiny", home / "chats", name=f"first: data.train={home}/chats")
    spec["data"]["eval"] = {"dataset": "team/chats"}
    return spec | {"evaluation": {"graders": [{"type": "exact_match"}], "max_answer_tokens": 2}}


@pytest.fixture(scope="module")
def first(first_spec, home, on_hub):
    return train(first_spec, home / "first", before=on_hub)


def test_the_export_names_its_inputs_and_results_and_no_path(first, home):
    provenance, card = first.json("model/provenance.json"), (first.output / "model/README.md").read_text()
    files = [(each["key"], each["name"], each["sha256"], each["commit"]) for each in provenance["data"]]
    assert files == [
        ("data.train", "chats/a|b.jsonl", sha256(home / "chats/a|b.jsonl"), None),
        ("data.train", "chats/more/c.jsonl", sha256(home / "chats/more/c.jsonl"), None),
        ("data.eval", "team/chats/train.jsonl", hashlib.sha256(HELD_OUT.encode()).hexdigest(), FIRST),
    ]
    assert (provenance["job"], provenance["name"], provenance["parents"]) == (None, "first: data.train=chats", [])
    assert (provenance["base_model"]["name"], provenance["base_model"]["commit"]) == ("team/tiny", FIRST)
    assert provenance["scores"] == first.json("summary.json")["scores"] != {}
    assert provenance["held_out"]["eval_loss"] == first.summary.exported_eval.eval_loss
    assert torch.__version__.startswith(provenance["versions"]["torch"])
    assert f"| `data.train` | chats/a\\|b.jsonl | `{files[0][2]}` |" in card
    assert f"team/tiny at commit {FIRST}" in card
    assert home.name not in card + json.dumps(provenance)


def test_a_line_of_runs_is_traced_to_its_base_unless_the_weights_were_replaced(first, models, data, home, on_hub):
    def prepared_from(model):
        request = request_for(tiny_spec(model, data), home / f"from-{model.name}", runs.Stage.PREPARE)
        return run_stage(request, before=on_hub).json("resolved_spec.json")["trace"]

    second = train(tiny_spec(first.output / "model", data, name="second"), home / "second")
    export_checkpoint(checkpoint := runs.checkpoint_folder(second.output, 4), home, home, trust_remote_code=False)
    assert json.loads((home / "model/provenance.json").read_text()) == second.json("model/provenance.json")
    assert home.name not in (home / "model/README.md").read_text() + (home / "model/provenance.json").read_text()

    trace = prepared_from(checkpoint)
    assert [(each["name"], each["step"]) for each in trace["ancestors"]] == [
        ("second", 4),
        ("first: data.train=chats", 2),
    ]
    assert trace["ancestors"][1]["data"] == first.json("model/provenance.json")["data"]
    assert (trace["base_model"]["commit"], trace["models"]["model"]["step"]) == (FIRST, 4)

    other = shutil.copytree(first.output / "model", home / "other")
    shutil.copy(models("llama") / "model.safetensors", other)
    trace = prepared_from(other)
    assert (trace["ancestors"], trace["base_model"]["name"], trace["base_model"]["commit"]) == ([], "other", None)


def test_a_rerun_keeps_the_hubs_commits_and_names_each_file_that_differs(first, first_spec, hub, on_hub, models, home):
    def prepare(name, recorded):
        request = request_for(first_spec, home / name, runs.Stage.PREPARE)
        changes = {"spec": pinned(request.spec, recorded), "origin": Origin(repeats=recorded)}
        return run_stage(request.model_copy(update=changes), before=on_hub)

    for name, files in {"team/tiny": models("gpt2"), "datasets/team/chats": {"train.jsonl": HELD_OUT * 2}}.items():
        hub.repos[name].commits[SECOND], hub.repos[name].head = files, SECOND
    recorded = Recorded.model_validate(first.json("resolved_spec.json"))
    recorded.versions["torch"] = "0.1"
    same = prepare("same", recorded)
    assert same.json("resolved_spec.json")["data_hash"] == first.json("resolved_spec.json")["data_hash"]
    assert same.json("resolved_spec.json")["model"]["commit"] == FIRST
    assert ["torch 0.1 is now" in each.message for each in same.warnings if each.code == "versions_changed"] == [True]

    shutil.copytree(home / "chats", home / "kept")
    write_jsonl(home / "chats/a|b.jsonl", chat_rows(2))
    (home / "chats/more/c.jsonl").rename(home / "chats/d.jsonl")
    failure = prepare("changed", recorded).failure
    shutil.rmtree(home / "chats")
    (home / "kept").rename(home / "chats")
    assert failure.code == "inputs_changed"
    assert all(text in failure.message for text in ("a|b.jsonl has changed", "c.jsonl is gone", "d.jsonl is new"))
