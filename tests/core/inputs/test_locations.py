"""What a spec can reach, and how it comes onto a worker."""

import io
import json
import os

import pytest

from tests.support.jobs import prepared, release, spec
from tests.support.s3 import BUCKET
from tests.support.stored import opened, start_with_outputs, write_files
from tuneyard.core.files import visible_files
from tuneyard.core.inputs import cache_folders
from tuneyard.core.inputs.fetching import Fetcher
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.runs import Finished
from tuneyard.core.settings import Settings
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.spec.s3_urls import S3Url
from tuneyard.core.storage.retry_budget import RetryBudget
from tuneyard.core.storage.s3_client import S3UnreachableError

MODEL = {"config.json": "{}", "model.safetensors": "weights"}


def checkpoint_of(name, folder, files=()):
    manifest = {"recipe": {"source": {"name": name, "folder": folder and str(folder)}}, "files": dict.fromkeys(files)}
    return {"config.json": "{}", "manifest.json": json.dumps(manifest), "rank-0000-0000.safetensors": "trained"}


class Service:
    def __init__(self, folder, storage, store=None, **settings):
        self.allowed, self.cache = folder / "allowed", folder / "allowed/cache"
        self.allowed.mkdir(exist_ok=True)
        settings = Settings(allowed_roots=[self.allowed], cache=self.cache, **settings)
        self._locator = Locator(settings, storage, store)

    def fetch(self, project="default", **changes):
        (found,) = self._locator.locate(spec(**changes), project).values()
        with Fetcher(self.cache, RetryBudget(lambda: 0)) as fetcher:
            return fetcher.fetch(found)

    def refusal(self, project="default", **changes):
        with pytest.raises(SpecError) as caught:
            self._locator.locate(spec(**changes), project)
        return str(caught.value)


@pytest.fixture
def service(tmp_path):
    return Service(tmp_path, opened(tmp_path / "allowed/storage"), require_safetensors=True)


def test_links_in_a_folder_may_lead_only_to_allowed_places(service, tmp_path):
    blobs, snapshot = write_files(service.allowed / "blobs", MODEL), write_files(service.allowed / "model", {"a/b": ""})
    for name in MODEL:
        (snapshot / name).symlink_to(blobs / name)
    (snapshot / "a/blobs").symlink_to(blobs)
    (blobs / "loop").symlink_to(snapshot)
    assert service.fetch(model=str(snapshot)) == snapshot
    (blobs / "out").symlink_to(tmp_path / "elsewhere")
    for changes in ({"model": str(snapshot)}, {"data": {"train": str(snapshot)}}):
        assert f"the link {blobs}/out is outside TUNEYARD_ALLOWED_ROOTS" in service.refusal(**changes)


@pytest.mark.parametrize("path", ["storage/files", "cache/work", "."])
def test_an_allowed_root_does_not_open_the_services_own_files(service, path):
    assert "service's own files" in service.refusal(data={"train": f"{service.allowed}/{path}"})


def test_what_is_hidden_below_a_root_stays_closed_unless_it_is_a_root_itself(service, tmp_path):
    home = write_files(service.allowed, {".env": "KEY=1", ".hub/token": "t", ".hub/open/a.txt": "a"})
    (home / "link").symlink_to(home / ".hub/open")
    for path in (".env", ".hub", ".hub/open/a.txt", "link/../token", ".absent"):
        assert "is hidden" in service.refusal(data={"train": f"{home}/{path}"})
    locator = Locator(Settings(allowed_roots=[home, home / ".hub/open"]), opened(tmp_path / "storage"), None)
    assert locator.locate(spec(data={"train": f"{home}/link/a.txt"}), "default")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors.index.json", {"weight_map": {"w": "../other/model.safetensors"}}, "outside itself"),
        ("pytorch_model.bin.index.json", {"weight_map": {"w": "/other/pytorch_model.bin"}}, "outside itself"),
        ("model.safetensors.index.json", {"weight_map": {"w": "shard.bin"}}, "TUNEYARD_REQUIRE_SAFETENSORS"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.4.0.json"]}, "outside itself"),
        ("tokenizer_config.json", {"vocab": "/other/vocab.json"}, "outside itself"),
        ("special_tokens_map.json", {"vocab_file": "/other/vocab.json"}, "outside itself"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ("config.json", {"text_config": {"_attn_implementation_internal": "org/kernel"}}, "would run as code"),
        ("adapter_config.json", {"base_model_name_or_path": "/other"}, "holds an adapter"),
    ],
)
def test_a_models_files_cannot_name_others(service, name, content, cause):
    stale = {"tokenizer_config.json": json.dumps({"tokenizer_file": "/its/authors/tokenizer.json", "vocab_file": None})}
    folder = write_files(service.allowed / "model", MODEL | stale)
    assert service.fetch(model=str(folder)) == folder
    write_files(folder, {name: json.dumps(content)})
    assert cause in service.refusal(model=str(folder))


def test_an_operator_can_require_safetensors(service, tmp_path):
    folder = write_files(service.allowed / "model", {"config.json": "{}", "pytorch_model.bin": ""})
    teacher = {"loss": {"type": "distill", "teacher": str(folder)}}
    assert "loss.teacher: " in (refusal := service.refusal(**teacher))
    assert "TUNEYARD_REQUIRE_SAFETENSORS" in refusal
    assert Service(tmp_path, opened(tmp_path / "storage")).fetch(**teacher) == folder


@pytest.mark.parametrize("key", ["subfolder", "gguf_file", "token", "transformers_weights", "experts_implementation"])
def test_a_models_arguments_cannot_say_what_to_load(key):
    with pytest.raises(SpecError, match=f"model.arguments.{key}") as caught:
        spec(model={"name": "a/b", "arguments": {key: "org/hunter2"}})
    assert "hunter2" not in str(caught.value)


def test_a_checkpoints_base_is_held_to_the_same_rules(service, tmp_path):
    inside, outside = (write_files(parent / "base", MODEL) for parent in (service.allowed, tmp_path))
    folder = service.allowed / "checkpoint"
    for sound in (checkpoint_of("base", inside), checkpoint_of("org/name", None)):
        assert service.fetch(model=str(write_files(folder, sound))) == folder
    for files, cause in [
        (checkpoint_of(str(inside), outside), "TUNEYARD_ALLOWED_ROOTS"),
        (checkpoint_of("base", f"{inside}/../../base"), "TUNEYARD_ALLOWED_ROOTS"),
        (checkpoint_of("org/name", "org/name"), "not where"),
        (checkpoint_of(str(inside), None), "not where"),
        (checkpoint_of("s3://other/base", inside), "TUNEYARD_ALLOWED_BUCKETS"),
        (checkpoint_of("itself", folder), "too many checkpoints"),
        (checkpoint_of("base", inside, ["../../base/model.safetensors"]), "outside itself"),
    ]:
        assert cause in service.refusal(model=str(write_files(folder, files)))


def test_ids_reach_only_their_own_project_and_a_checkpoint_finds_its_base_on_any_worker(store, storage, tmp_path):
    service, (parent, child) = Service(tmp_path, storage, store), (prepared(store), prepared(store))
    saved = checkpoint_of(f"job:{parent}", "/another/workers/cache")
    for job_id, folder, files in ((parent, "model", MODEL), (child, "checkpoints/step-000007", saved)):
        start_with_outputs(store, storage, job_id, {f"{folder}/{name}": files[name] for name in files}, tmp_path)
        release(store, job_id, Finished())
    data = {"train": storage.uploads.add("rows.jsonl", io.BytesIO(b"rows"), "default").id}

    assert ((path := service.fetch(data=data)).name, path.read_text()) == ("rows.jsonl", "rows")
    checkpoint = service.fetch(model=f"job:{child}@7")
    base = json.loads((checkpoint / "manifest.json").read_text())["recipe"]["source"]["folder"]
    assert base == str(service.fetch(model=f"job:{parent}"))
    assert (tmp_path / base / "model.safetensors").read_text() == "weights"
    assert (checkpoint / "rank-0000-0000.safetensors").read_text() == "trained"

    assert "is no uploaded file" in service.refusal("other", data=data)
    for model in (f"job:{parent}", f"job:{child}@7"):
        assert "there is no job" in service.refusal("other", model=model)


def test_urls_reach_only_allowed_prefixes_and_never_the_services_own(s3, line, tmp_path):
    root = s3.new_prefix()
    service = Service(tmp_path, opened(root / "open/storage"), allowed_buckets=f"other,{BUCKET}/{root.key}/open/")
    for key in ("open/a.jsonl", "open-not/a.jsonl", "open/storage/a.jsonl"):
        s3.put(root / key, b"rows")
    assert service.fetch(data={"train": f"{root}/open/a.jsonl"}).read_text() == "rows"
    for key, cause in [
        ("open-not/a.jsonl", "TUNEYARD_ALLOWED_BUCKETS"),
        ("open/../open-not/a.jsonl", '".."'),
        ("open/storage/a.jsonl", "service's own files"),
        ("open", "service's own files"),
        ("open/b.jsonl", "does not exist"),
    ]:
        assert cause in service.refusal(data={"train": f"{root}/{key}"})
    assert "no such bucket" in service.refusal(model=str(S3Url("other", "model")))
    line.go_down()
    with pytest.raises(S3UnreachableError):  # The spec is not to blame.
        service.fetch(data={"train": f"{root}/open/a.jsonl"})


def test_what_needs_a_shared_folder_is_refused_on_several_nodes_without_one(s3, tmp_path):
    data = {"train": {"dataset": "a/b"}, "from_teacher": {}}
    refusal = Service(tmp_path, opened(s3.new_prefix())).refusal(resources={"nodes": 2}, data=data)
    assert refusal.startswith("resources.nodes: should be 1 with")


def test_a_prefix_is_fetched_once_for_each_content_and_cleared_when_long_unused(s3, tmp_path):
    url = s3.new_prefix()
    service = Service(tmp_path, opened(tmp_path / "storage"), allowed_buckets=BUCKET)
    for name, content in (MODEL | {"pytorch_model.bin": "a copy", "more/a.jinja": "", ".git/HEAD": ""}).items():
        s3.put(url / name, content)
    first = service.fetch(model=f"{url}/")
    assert set(visible_files(first)) == {*MODEL, "more/a.jinja"}
    (first / "mark").touch()
    assert (service.fetch(model=str(url)) / "mark").exists()

    with cache_folders.held(first):
        os.utime(first, (0, 0))
        s3.put(url / "model.safetensors", "changed")
        second = service.fetch(model=str(url))
    assert ((second / "model.safetensors").read_text(), first.exists()) == ("changed", True)
    os.utime(second, (0, 0))
    s3.put(url / "model.safetensors", "changed again")
    assert [service.fetch(model=str(url))] == list(first.parent.iterdir())


def test_a_dead_workers_folder_is_cleared_and_a_live_ones_is_not(tmp_path):
    dead = write_files(tmp_path / "work/dead", {"weights": ""})
    with cache_folders.work_folder(tmp_path, "live") as live:
        for folder in (dead, live):
            os.utime(folder, (0, 0))
        with cache_folders.work_folder(tmp_path, "new"):
            assert (dead.exists(), live.exists()) == (False, True)
    assert list((tmp_path / "work").iterdir()) == []
