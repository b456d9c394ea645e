"""Each release's home opens today, in another folder and on an empty Redis."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from tests.releases.names import public_names
from tests.releases.promises import broken_promises, lost_values
from tests.releases.stored import PROJECT_KEY, RELEASES, REVOKED_KEY, loss_on_probe
from tests.support.api import ADMIN_KEY, Api
from tests.support.servers import RedisServer
from tests.support.stored import opened
from tests.support.training import train
from tuneyard.core import runs
from tuneyard.core.inputs.fetching import Fetcher
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.settings import Settings
from tuneyard.core.storage.retry_budget import RetryBudget

pytestmark = pytest.mark.slow

# Of losses near 5, on another processor or with other libraries.
ROUNDING = 1e-4
# Each has its upgrade step in CHANGELOG.md.
ANNOUNCED = [
    "data.max_length's default was 2048, and is None",
    *("training.epochs's default was 1, and is 'auto'", "training.batch_size's default was 32, and is 'auto'"),
    *("training's default/epochs was 1.0, and is 'auto'", "training's default/batch_size was 32, and is 'auto'"),
    "compression.format's default was 'int2', and is 'int4'",
    "compression.group_size's default was 128, and is 'auto'",
    "compression.calibration.examples's default was 128, and is 64",
    "compression.calibration's default/examples was 128, and is 64",
]


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def home(request, tmp_path_factory):
    release, folder = request.param, tmp_path_factory.mktemp("home")
    shutil.copytree(release / "storage", folder / "storage")
    with RedisServer(folder) as redis, Api(folder, redis.url, admin_key=ADMIN_KEY) as api:
        facts, storage = json.loads((release / "facts.json").read_bytes()), opened(api.storage)
        jobs = {job["name"]: api.store.get(job["id"]) for job in facts["answers"]["/jobs"]["data"]}

        def locate(spec, project):
            inputs = Locator(Settings(), storage, api.store).locate(spec, project)
            with Fetcher(folder / "cache", RetryBudget(lambda: 0)) as fetcher:
                return {name: fetcher.fetch(each) for name, each in inputs.items()}

        yield SimpleNamespace(release=release, api=api, storage=storage, jobs=jobs, locate=locate, **facts)
    assert "ERROR" not in api.output


def test_its_openapi_document_is_honoured(home):
    then = json.loads((home.release / "openapi.json").read_bytes())
    broken = broken_promises(then, home.api.call("GET", "/openapi.json").json())
    assert {each.partition(" body.")[2] or each for each in broken} == set(ANNOUNCED)


def test_its_commands_settings_and_client_keep_their_names(home):
    assert set(home.names) - set(public_names()) == set()


def test_the_api_says_of_it_what_it_said_then(home):
    assert lost_values(home.answers, {path: home.api.call("GET", path).json() for path in home.answers}) == []
    events = {job: [event.model_dump(mode="json") for _, event in home.api.store.events(job)] for job in home.events}
    assert lost_values(home.events, events) == []


def test_its_keys_open_what_they_did_and_its_files_are_whole(home):
    assert home.api.call("GET", "/jobs", REVOKED_KEY).status_code == 401
    assert len(home.api.call("GET", "/jobs", PROJECT_KEY).json()["data"]) == len(home.jobs)
    for file in home.answers["/files"]["data"]:
        assert len(home.api.call("GET", f"/files/{file['id']}/content", PROJECT_KEY).content) == file["bytes"]


def test_its_exports_download_and_load(home, tmp_path):
    with home.api.client(PROJECT_KEY) as client:
        for job_id in home.exports:
            client.download(job_id, tmp_path / job_id, paths=[runs.MODEL])
    found = {job_id: loss_on_probe(tmp_path / job_id / runs.MODEL) for job_id in home.exports}
    assert found == pytest.approx(home.exports, abs=ROUNDING)


@pytest.mark.parametrize("name", ["quantized", "shared"])
def test_a_compression_job_keeps_the_published_recipe(home, name):
    assert home.jobs[name].spec.compression.recipe == "published"


@pytest.mark.parametrize("name", ["quantized", "shared"])
def test_a_checkpoint_of_a_compressed_model_exports_as_it_did(home, name, tmp_path):
    from tuneyard.trainer.export.writing import export_checkpoint

    job = home.jobs[name]
    reference = f"job:{job.id}@{job.checkpoint_step}"
    checkpoint = home.locate(job.spec.model_copy(update={"model": reference}), job.project)[reference]
    export_checkpoint(checkpoint, tmp_path, tmp_path / "cache", trust_remote_code=False)
    assert loss_on_probe(tmp_path / runs.MODEL) == pytest.approx(home.exports[job.id], abs=ROUNDING)


@pytest.mark.parametrize("name", ["paused", "paused-student"])
def test_a_paused_job_ends_as_an_unbroken_one_did_then(home, name):
    job, unbroken, outputs = home.jobs[name], home.unbroken[name], home.storage.outputs
    outputs.begin(job, "2")
    paths, spec = home.locate(job.spec, job.project), job.spec.model_dump(mode="json")
    spec["model"], spec["data"]["train"] = str(paths[job.spec.model]), str(paths[job.spec.data.train])
    run = train(spec, outputs.attempt_folder(job, "2"))
    _, has_resumed, since = run.log.partition(f"Resuming after step {job.checkpoint_step}")
    assert has_resumed
    assert not re.search("teacher is continuing|Before compression|Calibrating on", since)
    assert job.checkpoint_step + 2 < run.summary.steps
    assert run.column("loss") == pytest.approx(unbroken["losses"], abs=ROUNDING)
    assert loss_on_probe(run.output / runs.MODEL) == pytest.approx(unbroken["export"], abs=ROUNDING)
