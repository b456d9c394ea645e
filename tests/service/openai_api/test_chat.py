"""`/v1/chat/completions` and `/v1/models` through OpenAI's SDK. The test plays the rank."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.support.api import ADMIN_KEY, SPEC, Api
from tests.support.browser import PlayedJob
from tests.support.jobs import failed, release
from tests.support.openai_sdk import sdk_for
from tests.support.servers import RedisServer, wait_until
from tests.support.serving import playing_server
from tuneyard.core.chats import Abandon, Refused, ToolCall
from tuneyard.core.jobs import transitions
from tuneyard.core.redis import keys
from tuneyard.core.runs import Finished, Stopped
from tuneyard.service.upkeep.servers import tend_servers
from tuneyard.worker.attempts import relay

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """The second has little patience."""
    folder = tmp_path_factory.mktemp("chat")
    with RedisServer(folder) as redis, ExitStack() as stack:
        settings = {"admin_key": ADMIN_KEY, "lease_seconds": 7200, "rate_limit": 0}
        yield [stack.enter_context(Api(folder, redis.url, chat_wait_seconds=wait, **settings)) for wait in (300, 2)]


class Team:
    """A new project, with one finished job."""

    def __init__(self, replicas):
        self.api, self.store, self.project = replicas[0], replicas[0].store, f"team-{secrets.token_hex(3)}"
        self.key = self.api.call("POST", "/keys", json={"project": self.project}).json()["secret"]
        self.sdk, self.hasty = (sdk_for(each.url, self.key).with_options(max_retries=0) for each in replicas)
        self.job = PlayedJob(self.api, self.key, name="bot")
        self.job.write({"checkpoints/step-000004/manifest.json": "{}", "model/config.json": "{}"})
        self.job.publish(checkpoint_step=4)
        self.job.end()
        self.model, self.threads = f"job:{self.job.id}", ThreadPoolExecutor(8)

    def ask(self, sdk=None, **options):
        create = (sdk or self.sdk).chat.completions.create
        return self.threads.submit(create, **{"model": self.model, "messages": HI} | options)

    def serving(self, model=None):
        return playing_server(self.store, model or self.model, self.project)

    def call(self, method, path, **options):
        return self.api.call(method, path, self.key, **options)

    def listed(self):
        return [job["id"] for job in self.call("GET", "/jobs").json()["data"]]


@pytest.fixture
def team(replicas):
    return Team(replicas)


def refusal(asked, status):
    error = asked.exception(60)
    assert isinstance(error, openai.APIStatusError), error
    assert (error.status_code, "retry-after" in error.response.headers) == (status, status == 503), error
    return error


def test_an_answer_comes_whole_or_streamed_with_its_calls_and_usage(team):
    calls = [ToolCall(name="f", arguments='{"a": 1}'), ToolCall(name="f", arguments="{}")]
    asked = team.ask(tools=[TOOL], stop="x", seed=-3, max_tokens=9, n=1, logprobs=False, audio=None, user="u")
    with team.serving() as rank:
        ask = rank.answer("Let ", "me\u2028see", finish_reason="tool_calls", calls=calls)
        assert (ask.messages, ask.tools, ask.stops, ask.seed, ask.max_tokens) == (HI, [TOOL], ["x"], -3, 9)
        whole = asked.result()
        assert (whole.model, whole.usage.total_tokens, whole.choices[0].finish_reason) == (team.model, 7, "tool_calls")

        def stream():
            said = whole.choices[0].message
            results = [{"role": "tool", "tool_call_id": each.id, "content": "3"} for each in said.tool_calls]
            options = {"messages": [*HI, said.model_dump(), *results], "stream_options": {"include_usage": True}}
            with team.sdk.chat.completions.stream(model=f"{team.model}:base", **options) as chunks:
                return chunks.get_final_completion()

        asked = team.threads.submit(stream)
        ask = rank.answer("Let ", "me\u2028see", finish_reason="tool_calls", calls=calls)
        assert (ask.of_base, ask.messages[1]["tool_calls"][0]["function"]["arguments"]) == (True, {"a": 1})
        for completion in (whole, asked.result()):
            message = completion.choices[0].message
            assert (message.content, completion.usage.completion_tokens) == ("Let me\u2028see", 2)
            assert [each.function.arguments for each in message.tool_calls] == ['{"a": 1}', "{}"]


@pytest.fixture(scope="module")
def idle_team(replicas):
    return Team(replicas)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        *(({key: value}, key) for key, value in [("n", 2), ("logprobs", True), ("presence_penalty", 0.5)]),
        *(({key: value}, key) for key, value in [("store", True), ("reasoning_effort", "low"), ("stop", [""])]),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "tools.0.function.strict"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages.0.content"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_starts_nothing(idle_team, options, param):
    error = refusal(idle_team.ask(**options), 400)
    assert (error.param, param in error.message, idle_team.listed()) == (param, True, [idle_team.job.id])


def test_a_project_has_its_own_models_and_learns_nothing_of_others(team, idle_team):
    running = PlayedJob(team.api, team.key)
    running.write({"checkpoints/step-000002/manifest.json": "{}"})
    running.publish(checkpoint_step=2)
    team.call("PUT", "/aliases/bot:base", json={"job": team.job.id}).raise_for_status()
    assert [each.id for each in team.sdk.models.list()] == [
        "bot:base",
        f"job:{running.id}@2",
        team.model,
        f"{team.model}@4",
    ]
    assert team.sdk.models.retrieve("bot:base@4:base").owned_by == team.project
    assert f"job:{running.id}@2" in refusal(team.ask(model=f"job:{running.id}"), 404).message
    assert "no checkpoint at step 3" in refusal(team.ask(model=f"{team.model}@3"), 404).message
    names = [team.model, "job:job-0123456789abcdef", "bot:base", "a/b"]
    assert len({str(refusal(idle_team.ask(model=name), 404).body).replace(name, "") for name in names}) == 1

    asked = team.ask(model="bot:base")
    with team.serving() as rank:
        assert (rank.answer("Aye").of_base, asked.result().model) == (False, "bot:base")
    asked = team.ask(model=f"job:{running.id}@002")
    with team.serving(f"job:{running.id}@2") as rank:
        rank.answer("Aye")
        assert asked.result().choices[0].message.content == "Aye"


def test_replicas_share_one_server_and_say_why_it_has_no_slot(team):
    asked = [team.ask(sdk) for sdk in (team.sdk, team.hasty) * 4]
    assert {refusal(each, 503).code for each in asked[1::2]} == {"no_worker"}
    assert len(team.listed()) == 2
    with team.serving() as rank:
        for _ in range(4):
            rank.answer("Aye")
        assert [each.result().choices[0].message.content for each in asked[::2]] == ["Aye"] * 4


def test_a_chat_whose_caller_leaves_or_cannot_wait_is_abandoned(team):
    asked = team.ask(stream=True)
    with team.serving() as rank:
        rank.begin(ask := rank.hear(), "A")
        asked.result().close()
        assert rank.hear() == Abandon(id=ask.id)

        asked = team.ask(timeout=httpx.Timeout(30, read=1.5))
        rank.begin(ask := rank.hear())
        assert (rank.hear(), type(asked.exception())) == (Abandon(id=ask.id), openai.APITimeoutError)

        asked, ask = team.ask(team.hasty), rank.hear()
        assert (refusal(asked, 503).code, rank.hear()) == ("model_loading", Abandon(id=ask.id))


def test_a_full_server_refuses_at_once(team, monkeypatch):
    monkeypatch.setattr(relay, "MOST_CHATS", 1)
    first = team.ask()
    with team.serving() as rank:
        ask = rank.hear()
        assert refusal(team.ask(), 503).code == "overloaded"
        rank.say(Refused(id=ask.id, code="context_length_exceeded", message="Too long.", param="messages"))
        assert refusal(first, 400).code == "context_length_exceeded"


def test_a_refusal_keeps_the_workers_secrets(team):
    asked = team.ask()
    with team.serving() as rank:
        rank.say(Refused(id=rank.hear().id, code="model_not_found", message="No http://me:hunter2hunter2@proxy/a."))
        with pytest.raises(openai.APIStatusError, match="proxy") as error:
            asked.result()
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("code", "status"), [("model_unsupported", 409), ("trainer_crashed", 503)])
def test_a_server_that_fails_tells_its_callers_why_and_is_not_tried_again(team, code, status):
    asked = team.ask(stream=True)
    with team.serving() as rank:
        rank.hear()
    assert release(team.store, rank.id, failed(code)).status == "failed"
    error = refusal(asked, status)
    assert (error.code, f"Because of {code}" in error.message, rank.id in error.message) == (code, True, True)


def test_after_preemption_a_begun_answer_says_so_and_a_waiting_one_gets_another_server(team):
    begun = team.ask(stream=True)
    with team.serving() as rank:
        rank.begin(rank.hear(), "A")
        waiting, _ = team.ask(), rank.hear()
    team.store.apply(rank.id, transitions.preempt, token=1, in_favour_of=None)
    release(team.store, rank.id, Stopped())
    with pytest.raises(openai.APIError, match="another job needs its slot"):
        list(begun.result())
    with team.serving() as second:
        second.answer("B")
        assert waiting.result().choices[0].message.content == "B"


def test_a_server_blocks_no_deletion_sends_no_webhook_and_leaves_only_its_charge(team):
    asked, notified = team.ask(), team.store.channels.xrange(keys.NOTIFICATIONS)
    with team.serving() as rank:
        rank.answer("Aye")
        asked.result()
    assert team.listed() == [rank.id, team.job.id]
    assert team.call("POST", f"/jobs/{rank.id}/pause").status_code == 409
    assert team.call("DELETE", f"/jobs/{team.job.id}").status_code == 204
    refusal(team.ask(), 404)
    wait_until(lambda: team.store.get(rank.id).cancel_requested)
    charge = release(team.store, rank.id, Stopped()).gpu_seconds
    assert (team.listed(), team.call("GET", f"/jobs/{rank.id}").json()["status"]) == ([], "cancelled")
    assert team.store.channels.xrange(keys.NOTIFICATIONS) == notified
    tend_servers(team.store, kept_seconds=0)
    assert team.call("GET", f"/jobs/{rank.id}").status_code == 404
    assert team.call("GET", "/projects").json()["data"][0]["gpu_seconds"] >= charge - 0.001 > 0


def test_a_server_can_be_submitted_and_gives_up_on_a_slot_that_nobody_waits_for(team):
    spec = {"kind": "serve", "model": team.model, "resources": {"pool": "cpus"}}
    for changes in ({"model": SPEC["model"]}, {"model": f"{team.model}@04"}, {"resources": {"gpus_per_node": 2}}):
        assert team.call("POST", "/jobs", json=spec | changes).status_code == 422
    server = team.call("POST", "/jobs", json=spec).json()["id"]
    assert server in team.call("POST", "/jobs", json=spec | {"idle_seconds": 1}).json()["error"]["message"]
    with team.serving():
        assert release(team.store, server, Finished()).status == "succeeded"
    assert "nothing to rerun" in team.call("POST", f"/jobs/{server}/rerun").json()["error"]["message"]
    server = team.call("POST", "/jobs", json=spec | {"idle_seconds": 1}).json()["id"]
    wait_until(lambda: team.store.get(server).status == "cancelled")
