"""A server's rank, in this process: what it does when a model or memory is missing."""

import json
from types import SimpleNamespace

import pytest

from tests.support.training import request_for
from tuneyard.core.chats import Answered, Ask, Piece, Refused
from tuneyard.core.runs import StartingModel
from tuneyard.core.spec import ModelOptions
from tuneyard.trainer.generation import stepping
from tuneyard.trainer.generation.streams import Stream
from tuneyard.trainer.jobs.serve import serving

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def ask(name, **options):
    return Ask(**{"id": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4} | options)


@pytest.fixture
def serve(models, tmp_path):
    """Gives each chat's text and its last reply. The base has no chat template."""
    tuned, base = models("llama"), models("gpt2", tokenizer={"template": None}, max_position_embeddings=256)

    def run(*asks, **of_base):
        request = request_for({"kind": "serve", "model": str(tuned)}, tmp_path / "output")
        request.spec = request.spec.model_copy(update={"idle_seconds": 0.01})
        request.base = StartingModel(options=ModelOptions(name=str(base)), **of_base)
        request.locations[str(base)] = base
        orders, sent = [list(asks)], []
        line = SimpleNamespace(receive=lambda _: orders.pop() if orders else [], send=sent.append)
        serving.Server(request, line, SimpleNamespace(advance=lambda _: None)).run()
        own = [[reply for reply in sent if reply.id == each.id] for each in asks]
        return [("".join(each.text for each in replies if isinstance(each, Piece)), replies[-1]) for replies in own]

    return run


@pytest.mark.parametrize(
    ("of_base", "cause"), [({"problem": "It is gone."}, "gone"), ({"content_hash": "0"}, "changed")]
)
def test_a_base_that_is_gone_or_has_changed_is_refused_and_the_model_still_answers(serve, of_base, cause):
    (_, refusal), (_, end) = serve(ask("a", of_base=True), ask("b"), **of_base)
    assert (refusal.code, cause in refusal.message, type(end)) == ("model_not_found", True, Answered)


def test_models_that_do_not_fit_together_take_turns_and_say_the_same(serve, monkeypatch):
    asks, loaded = [ask("a"), ask("b", of_base=True), ask("c")], []
    together, load = serve(*asks), serving.ServedModel
    monkeypatch.setattr(serving, "free_bytes", lambda *_: 0)
    monkeypatch.setattr(serving, "ServedModel", lambda *given, **more: loaded.append(given) or load(*given, **more))
    assert (serve(*asks), len(loaded)) == (together, 3)
    assert together[0][0] != together[1][0]


def test_running_out_of_memory_costs_only_the_chats_under_way(serve, monkeypatch):
    step, failures = stepping.Batch.step, [MemoryError()]

    def step_or_fail(self, tokens):
        if failures:
            raise failures.pop()
        return step(self, tokens)

    monkeypatch.setattr(stepping.Batch, "step", step_or_fail)
    monkeypatch.setattr(serving, "_MOST_AT_ONCE", 2)
    ends = [end for _, end in serve(ask("a"), ask("b"), ask("c"))]
    assert (list(map(type, ends)), ends[0].is_temporary) == ([Refused, Refused, Answered], True)


def test_tools_reach_the_prompt_and_a_call_comes_back(serve, models, monkeypatch):
    from transformers import AutoTokenizer

    call = {"name": "weather", "arguments": {"at": "Köln"}}
    written = AutoTokenizer.from_pretrained(models("llama")).encode(f"<call>{json.dumps(call)}</call><|endoftext|>")
    monkeypatch.setattr(Stream, "draw", lambda self, _, stop_ids: self.add(written[len(self.tokens)], stop_ids))
    (said, plain), (text, end) = serve(
        *(ask(str(each), of_base=True, max_tokens=99, tools=each) for each in (None, TOOLS))
    )
    assert (said.startswith("<call>"), text, end.finish_reason) == (True, "", "tool_calls")
    assert (end.calls[0].arguments, end.prompt_tokens > plain.prompt_tokens) == ('{"at": "Köln"}', True)
