"""Exports through the service, from the dashboard, the command and the client, and on one's own machine."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from tests.support.api import ADMIN_KEY
from tests.support.browser import chromium, use_key, watching
from tests.support.cluster import Cluster
from tests.support.rows import chat_rows, write_jsonl
from tests.support.servers import FORKED, Command
from tests.support.training import tiny_spec
from tests.support.writable_hub import WritableHub
from tuneyard.cli import main
from tuneyard.client import Client, InvalidRequestError
from tuneyard.core import llama_cpp
from tuneyard.worker.host.environment import rank_environment

pytestmark = pytest.mark.slow

TOKENS = {"default": "hf_of_the_default_project", "lapsed": "hf_that_has_been_revoked"}
GGUF, HUB = {"type": "gguf"}, {"type": "hub", "repo": "team/bot"}


@pytest.fixture(scope="module")
def scene(models, tmp_path_factory):
    """A trained job, in a project that may no longer take any slot. Its worker has no llama.cpp yet."""
    folder = tmp_path_factory.mktemp("exporting")
    base = models("llama")
    tokens = ",".join(map("=".join, TOKENS.items()))
    settings = {"admin_key": ADMIN_KEY, "hub_tokens": tokens, "allowed_roots": base.parent, "lease_seconds": 20}
    cluster = Cluster(folder, llama_cpp=folder / "tools", cache=folder / "cache", **settings)
    cluster.client = client = Client(cluster.url, api_key=ADMIN_KEY)
    with ExitStack() as cleanup:
        hub = cleanup.enter_context(WritableHub({TOKENS["default"]: "team", "hf_of_the_operator": "team"}))
        cleanup.enter_context(cluster).add_worker(environment=hub.environment | {"HF_TOKEN": "hf_of_the_operator"})
        spec = tiny_spec(base, client.upload(write_jsonl(folder / "chats.jsonl", chat_rows(5))).id, name="bot")
        spec["data"]["system"] = "<b>Be brief.</b>"
        job = client.wait(client.submit(spec | {"evaluation": {"graders": []}}).id)
        assert job.status == "succeeded", job.error
        client.set_limits("default", gpu_quota=0)
        yield SimpleNamespace(cluster=cluster, client=client, hub=hub, job=job, base=base, tools=folder / "tools")


def cli(scene, *words):
    variables = {"TUNEYARD_URL": scene.cluster.url, "TUNEYARD_API_KEY": ADMIN_KEY}
    return CliRunner().invoke(main, list(map(str, words)), env=variables)


def test_the_button_exports_once_a_worker_has_llama_cpp(scene, tmp_path):
    with chromium() as browser, watching(page := browser.new_page(base_url=scene.cluster.url), scene.cluster.url):
        page.set_default_timeout(60_000)
        use_key(page, ADMIN_KEY)
        page.goto(f"/#/jobs/{scene.job.id}")
        page.get_by_role("button", name="Export").click()
        page.get_by_label("to.quantization").select_option(label="Q4_0")
        page.get_by_role("dialog").get_by_role("button", name="Export", exact=True).click()
        expect(page.locator(".notice.warning")).to_contain_text("tuneyard install-llama-cpp", timeout=60_000)

        scene.tools.symlink_to(llama_cpp.default_folder())
        job = scene.client.wait(page.url.rpartition("/")[2])
        assert (job.status, job.gpu_seconds, job.attempt) == ("succeeded", 0, 1), job.error
        with page.expect_download() as fetched:
            page.get_by_role("button", name="Download the Modelfile").click()
        assert 'SYSTEM """<b>Be brief.</b>"""' in fetched.value.path().read_text()
        page.get_by_role("link", name="Run again with changes").click()
        expect(page.get_by_text("The spec is valid")).to_be_visible(timeout=60_000)
    report = scene.client.export_report(job.id)
    scene.client.download(job.id, tmp_path, paths=["gguf"])
    assert (report.file, (tmp_path / report.file).stat().st_size) == ("gguf/bot-Q4_0.gguf", report.bytes)


def test_an_upload_uses_its_projects_token_which_shows_nowhere(scene):
    done = cli(scene, "export", scene.job.id[4:12], "--repo", "team/bot", "--json")
    assert done.exit_code == 0, done.output
    repo = scene.hub.repos["team/bot"]
    assert (json.loads(done.stdout)["export"]["commit"], repo.private) == (repo.head, True)
    assert (
        repo.files["model.safetensors"] == (scene.cluster.output(scene.job.id) / "model/model.safetensors").read_bytes()
    )

    with Client(scene.cluster.url, api_key=scene.client.create_key("lapsed").secret) as other:
        job = other.wait(other.submit({"kind": "export", "model": str(scene.base), "to": HUB}).id)
        assert (job.error.code, b"[hidden]" in other.logs(job.id)) == ("upload_refused", True)
    assert scene.hub.tokens_seen == set(TOKENS.values())
    written = [path.read_bytes() for path in scene.cluster.folder.rglob("*") if path.is_file()]
    assert not any(token.encode() in content for token in TOKENS.values() for content in written)
    assert rank_environment({"TUNEYARD_HUB_TOKENS": "a=b", "OTHER": "c"}, ["*"]) == {"OTHER": "c"}


def test_a_project_without_a_token_cannot_upload(scene):
    with Client(scene.cluster.url, api_key=scene.client.create_key("guests").secret) as other:
        with pytest.raises(InvalidRequestError, match="guests has no token"):
            other.submit({"kind": "export", "model": str(scene.base), "to": HUB})
        with pytest.raises(InvalidRequestError, match="there is no job"):
            other.submit({"kind": "export", "model": f"job:{scene.job.id}", "to": GGUF})


@pytest.mark.parametrize(
    ("files", "changes", "reason"),
    [
        ({"config.json": {"architectures": ["BasisSharingOPTForCausalLM"]}}, {}, "architecture OPTForCausalLM, which"),
        ({"config.json": {"architectures": None}}, {}, "names no architecture"),
        ({"config.json": {"quantization_config": {"quant_method": "awq"}}}, {}, "another format"),
        ({"tokenizer.json": {"model": {"type": "WordPiece"}}}, {}, "WordPiece tokenizer"),
        ({"tokenizer.json": {"pre_tokenizer": None}}, {}, "without bytes"),
        ({"adapter_config.json": {}}, {}, "holds an adapter"),
        ({"chat_template.jinja": None}, {"to": GGUF | {"system": "Hi"}}, "no chat template"),
        ({}, {"to": GGUF | {"quantization": "Q9"}}, "Q4_K_M"),
        ({}, {"to": HUB | {"repo": "../../api"}}, "such as team/name"),
        ({}, {"to": HUB | {"token": "hf_given_by_mistake"}}, "to.token"),
        ({}, {"to": HUB, "model": "team/other"}, "on the hub already"),
        ({}, {"resources": {"gpus_per_node": 2}}, "no GPU"),
    ],
)
def test_what_cannot_be_exported_is_refused_at_submission(scene, tmp_path, files, changes, reason):
    folder = shutil.copytree(scene.base, scene.base.with_name(tmp_path.name))
    for path, change in ((folder / name, change) for name, change in files.items()):
        if change is None:
            path.unlink()
        else:
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    spec, headers = {"kind": "export", "model": str(folder), "to": GGUF}, {"Authorization": f"Bearer {ADMIN_KEY}"}
    answer = httpx.post(f"{scene.cluster.url}/jobs", json=spec | changes, headers=headers, trust_env=False)
    assert (answer.status_code, reason in answer.text, "hf_given" in answer.text) == (422, True, False), answer.text


def test_a_checkpoint_exports_on_ones_own_machine_with_its_runs_system_message(scene, tmp_path):
    (checkpoint,) = (scene.cluster.output(scene.job.id) / "checkpoints").glob("step-*")
    (tmp_path / "spec.json").write_text(json.dumps({"kind": "export", "model": str(checkpoint), "to": GGUF}))
    words = ["train", tmp_path / "spec.json", "--output", tmp_path / "out"]
    with Command(words, tmp_path, FORKED, cache=tmp_path / "cache") as command:
        assert command.wait() == 0, command.output
    assert json.loads((tmp_path / "out/export.json").read_text())["system"] == "<b>Be brief.</b>"
    assert "would be overwritten" in cli(scene, *words).output

    words = ["export", str(checkpoint), "--to", "gguf", "--output", str(tmp_path / "other")]
    without_tools = CliRunner().invoke(main, words, env={"TUNEYARD_LLAMA_CPP": str(tmp_path / "none")})
    assert (without_tools.exit_code, "tuneyard install-llama-cpp" in without_tools.output) == (1, True)
