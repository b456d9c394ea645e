"""Chats through `tuneyard up` with one slot, against transformers on the export."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import yaml
from click.testing import CliRunner
from transformers import AutoTokenizer

import tuneyard.models  # noqa: F401  For Basis Sharing's factors.
from tests.deployment.tools import ROOT
from tests.support.cluster import ranks_below
from tests.support.models import load_published
from tests.support.openai_sdk import sdk_for
from tests.support.rows import chat_rows, write_jsonl
from tests.support.servers import Up, wait_until
from tests.support.training import tiny_spec
from tests.trainer.compression.twins import SHARED
from tuneyard.cli import main
from tuneyard.client import Client
from tuneyard.core.text import printable_lines
from tuneyard.trainer.export.writing import export_checkpoint

pytestmark = pytest.mark.slow

SECRET = "a-rare-word"
CHATS = [
    [{"role": "user", "content": SECRET}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}],
    [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}, {"role": "user", "content": "C"}],
]
METHODS = {
    "lora": {"adapter": {"type": "lora", "rank": 4}},
    "int4": {"compression": {"type": "quantize", "format": "int4", "group_size": 16, "clip": False}},
    "shared": {"compression": SHARED},
}


class Scene:
    def __init__(self, service, folder, base):
        self.service, self.folder, self.base = service, folder, base
        self.client, self.sdk = Client(service.url), sdk_for(service.url).with_options(max_retries=0)
        self._data = self.client.upload(write_jsonl(folder / "chats.jsonl", chat_rows(10))).id
        self.job = self.train(checkpoint={"every_steps": 1, "keep": 2})
        self.model = f"job:{self.job}"

    def train(self, **changes):
        job = self.client.wait(self.client.submit(tiny_spec(self.base, self._data, **changes)).id)
        assert job.status == "succeeded", job.error
        return job.id

    def export(self, job_id, path="model"):
        self.client.download(job_id, self.folder / job_id, paths=[path])
        return self.folder / job_id / path

    def ask(self, model=None, messages=CHATS[0], **options):
        options = {"temperature": 0, "max_tokens": 16} | options
        return self.sdk.chat.completions.create(model=model or self.model, messages=messages, **options)

    def server(self):
        [server] = (job for job in self.client.jobs() if job.spec["kind"] == "serve")
        return server


@pytest.fixture(scope="module")
def scene(models, tmp_path_factory):
    # With larger weights, an answer depends on all of the prompt.
    folder, base = tmp_path_factory.mktemp("chat"), models("llama", tie_word_embeddings=False, initializer_range=0.5)
    with Up(folder, allowed_roots=base, cpu_slots=1, chat_wait_seconds=300) as service:
        yield Scene(service, folder, base)


def by_transformers(folder, messages):
    """The text, why it ends, and the counts."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_published(folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length, stops = inputs.input_ids.shape[1], torch.tensor(model.generation_config.eos_token_id)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, length:]
    has_stopped = ids[-1] in stops
    return tokenizer.decode(ids[:-1] if has_stopped else ids), "stop" if has_stopped else "length", length, len(ids)


def as_answered(completion):
    [choice], usage = completion.choices, completion.usage
    return choice.message.content, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens


def assert_as_transformers(scene, folders):
    """`folders` has each model's name. All chats are sent at once."""
    cases = [(model, chat) for model in folders for chat in CHATS]
    with ThreadPoolExecutor(len(cases)) as threads:
        answers = list(threads.map(lambda case: as_answered(scene.ask(*case)), cases))
    assert answers == [by_transformers(folders[model], chat) for model, chat in cases]
    # Or the wrong model could pass.
    assert len({tuple(answers[at : at + len(CHATS)]) for at in range(0, len(cases), len(CHATS))}) == len(folders)


def test_a_model_its_base_and_its_checkpoint_share_the_one_slot(scene):
    export_checkpoint(
        scene.export(scene.job, "checkpoints/step-000001"),
        scene.folder,
        scene.folder / "cache",
        trust_remote_code=False,
    )
    folders = {scene.model: scene.export(scene.job), f"{scene.model}:base": scene.base}
    assert_as_transformers(scene, folders | {f"{scene.model}@1": scene.folder / "model"})


@pytest.mark.parametrize("method", METHODS)
def test_training_takes_the_slot_and_its_export_answers_as_in_transformers(scene, method):
    server = scene.server().id
    job_id = scene.train(**METHODS[method])
    assert list(scene.client.events(server))[-1].reason == "preemption"
    assert_as_transformers(scene, {f"job:{job_id}": scene.export(job_id)})


def test_seeds_stops_and_streams(scene):
    def sampled(seed):
        return scene.ask(temperature=1.5, seed=seed).choices[0].message.content

    alone = sampled(7)
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(sampled, [None, 7, 8, None, 7, -7]))
    assert (together[1], together[4], len(set(together))) == (alone, alone, 5)

    text = scene.ask().choices[0].message.content
    stop = next(each for each in text[3:] if each.isascii() and each not in text[:3])
    chunks = [chunk.choices[0] for chunk in scene.ask(stream=True, stop=[stop])]
    assert ("".join(each.delta.content or "" for each in chunks), chunks[-1].finish_reason) == (
        text.partition(stop)[0],
        "stop",
    )


@pytest.mark.parametrize(
    ("options", "code", "param"),
    [
        ({"messages": [{"role": "user", "content": SECRET * 20}]}, "context_length_exceeded", "messages"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "invalid_request", "tools"),
        ({"extra_body": {"chat_template_kwargs": {"think": False}}}, "invalid_request", "chat_template_kwargs"),
        ({"messages": CHATS[1], "extra_body": {"raw": True}}, "plain_text_only", "messages"),
    ],
)
def test_what_the_model_cannot_take_is_refused_by_name(scene, options, code, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        scene.ask(**options)
    assert (refusal.value.code, refusal.value.param) == (code, param)


def test_the_command_needs_no_torch(scene):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from tuneyard.cli import main; main()"
    words = [sys.executable, "-c", script, "chat", scene.job[4:12], "--temperature", "0", "--max-new-tokens", "16"]
    environment = os.environ | {"TUNEYARD_URL": scene.service.url}
    done = subprocess.run(words, input=f"Hi\nAnd?\n{'b' * 80}\n".encode(), capture_output=True, env=environment)
    folder, chat, answers = scene.export(scene.job), [], []
    for text, is_anew in (("Hi", True), ("And?", False), ("b" * 80, True)):
        chat = [*([] if is_anew else chat), {"role": "user", "content": text}]
        answers.append(by_transformers(folder, chat)[0])
        chat.append({"role": "assistant", "content": answers[-1]})
    assert done.stdout.decode() == "".join(f"{printable_lines(each)}\n" for each in answers), done.stderr
    assert b"no longer fit" in done.stderr


def test_the_vllm_manifest_downloads_the_folder_that_it_serves(scene, tmp_path):
    pod = next(yaml.safe_load_all((ROOT / "k8s/vllm/vllm.yaml").read_text()))["spec"]["template"]["spec"]
    download, (served, *_) = (
        [word.replace("/job", str(tmp_path)).replace("$(JOB)", scene.job) for word in pod[key][0]["args"]]
        for key in ("initContainers", "containers")
    )
    assert CliRunner().invoke(main, download, env={"TUNEYARD_URL": scene.service.url}).exit_code == 0
    assert by_transformers(served, CHATS[0]) == as_answered(scene.ask())


def test_a_killed_server_is_reported_and_replaced_and_an_idle_one_ends(scene):
    scene.ask()
    [rank] = ranks_below(scene.service.process.pid, scene.server().id)
    rank.send_signal(signal.SIGKILL)
    wait_until(lambda: all(job.spec["kind"] == "train" for job in scene.client.jobs()))
    server = scene.client.submit({"kind": "serve", "model": scene.model, "idle_seconds": 1}).id
    assert scene.ask().usage.completion_tokens
    assert scene.client.wait(server).status == "succeeded"
    assert b"There were 1 in all" in scene.client.logs(server)


def test_no_chat_is_kept_in_redis_storage_or_a_log(scene):
    files = [path for path in Path(scene.folder).rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    assert any(".aof" in path.name and scene.job.encode() in path.read_bytes() for path in files)
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in scene.service.output
