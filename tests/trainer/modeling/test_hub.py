"""Hub models, against a small stand-in for the hub on loopback."""

import os
from functools import partial

import pytest

from tests.support.hub import Hub, Repo, use_hub_in_rank
from tests.support.models import TEMPLATE, make_model, make_tokenizer
from tests.support.plain_loop import assert_equals_plain_loop
from tests.support.servers import free_port
from tests.support.training import signal_when, tiny_spec, train
from tuneyard.core.runs import Phase

pytestmark = pytest.mark.slow

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def hub(models, tmp_path):
    sharded = tmp_path / "sharded"
    make_model("llama").save_pretrained(sharded, max_shard_size="40KB")
    make_tokenizer(template={"default": TEMPLATE, "tool_use": TEMPLATE + " "}).save_pretrained(sharded)
    (sharded / "consolidated.safetensors").write_text("a second copy of the weights")
    with Hub({name: Repo(sharded, FIRST) for name in ("team/tiny", "team/gated")}, page_size=3) as server:
        server.repos["team/tiny"].commits[SECOND] = models("gpt2")
        server.repos["team/gated"].token = "test-token"
        yield server


def _require_safetensors():
    os.environ["TUNEYARD_REQUIRE_SAFETENSORS"] = "true"


@pytest.fixture
def on_hub(hub, tmp_path):
    return lambda **options: partial(use_hub_in_rank, options.pop("port", hub.server_port), tmp_path / "hub", **options)


def test_the_commit_is_pinned_and_the_cache_serves_offline(hub, on_hub, models, rows, data, tmp_path, out):
    spec = tiny_spec("team/tiny", data)
    train(spec, out, before=on_hub(then=partial(signal_when, Phase.TRAINING, 2)), must_finish=False)
    assert "model.safetensors.index.json" in hub.served
    assert "consolidated.safetensors" not in hub.served
    hub.repos["team/tiny"].head = SECOND
    run = train(spec, out, before=on_hub())
    assert run.json("resolved_spec.json")["model"]["commit"] == FIRST
    assert_equals_plain_loop(run, models("llama"), rows, spec)
    assert (out / "model/additional_chat_templates/tool_use.jinja").exists()
    assert "base_model: team/tiny" in (out / "model/README.md").read_text()

    hub.served.clear()
    offline = train(spec, tmp_path / "offline", before=on_hub(offline=True))
    assert (offline.column("loss"), hub.served) == (run.column("loss"), set())


@pytest.mark.parametrize(
    ("model", "options", "code", "advice"),
    [
        ("team/gated", {}, "model_access_denied", "HF_TOKEN"),
        ("team/missing", {}, "model_not_found", "spelling"),
        ({"name": "team/tiny", "revision": "v9"}, {}, "model_not_found", "model.revision"),
        ("team/tiny", {"offline": True}, "model_not_found", "HF_HUB_OFFLINE"),
        ("team/tiny", {"port": free_port()}, "hub_unreachable", "HF_ENDPOINT"),
    ],
    ids=["gated", "missing", "revision", "offline", "unreachable"],
)
def test_a_model_that_cannot_be_had_names_the_fix(on_hub, data, out, model, options, code, advice):
    run = train(tiny_spec("", data) | {"model": model}, out, before=on_hub(**options), must_finish=False)
    assert (run.failure.code, advice in run.failure.message) == (code, True), run.log


def test_a_hub_model_without_safetensors_is_not_even_fetched_where_they_are_required(hub, on_hub, data, out):
    folder = hub.repos["team/tiny"].commits[FIRST]
    (folder / "model.safetensors.index.json").unlink()
    (folder / "pytorch_model.bin").write_text("never read")
    run = train(tiny_spec("team/tiny", data), out, before=on_hub(then=_require_safetensors), must_finish=False)
    assert (run.failure.code, "TUNEYARD_REQUIRE_SAFETENSORS" in run.failure.message) == ("model_unsupported", True)
    assert "pytorch_model.bin" not in hub.served


def test_a_token_opens_a_gated_model_and_stays_out_of_the_outputs(on_hub, data, out):
    train(tiny_spec("team/gated", data), out, before=on_hub(token="test-token"))
    assert not [path for path in out.rglob("*") if path.is_file() and b"test-token" in path.read_bytes()]


def _hand_the_token_to_a_library():
    from tuneyard.trainer.preparation import resolving

    def fail(*_):
        raise ValueError(f"Illegal header value b'Bearer {os.environ['HF_TOKEN']}'")

    resolving.resolve_source = fail


def test_a_token_that_a_library_repeats_stays_out_of_the_log(on_hub, data, out):
    before = on_hub(token="test-token", then=_hand_the_token_to_a_library)
    log = train(tiny_spec("team/tiny", data), out, before=before, must_finish=False).log
    assert ("Bearer [hidden]" in log, "test-token" in log) == (True, False)
