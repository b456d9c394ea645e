"""docs/extending.md, followed in a copy of the package."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from tests.support.grids import full
from tests.support.plain_loop import load_plain
from tests.support.rows import token_rows, write_jsonl
from tests.support.servers import TUNEYARD, Command, Up
from tests.support.training import Run, tiny_spec
from tuneyard.client import Client, InvalidRequestError
from tuneyard.core import runs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.fixture
def extended(tmp_path):
    """A folder with the page's code in a copy of the package. In a file that exists, a block replaces its union."""
    package, new = shutil.copytree(ROOT / "tuneyard", tmp_path / "tuneyard"), []
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        path = package / name.removeprefix("tuneyard/")
        new.append(not path.exists())
        if path.exists():
            [union] = re.findall(r"(?m)^(\w+) = Annotated", code)
            before, after = re.split(rf"(?m)^{union} = .*\n", path.read_text())
            code = before + code + after
        path.write_text(code)
    assert new == [False, True] * 3
    return tmp_path


def started_in(folder, command):
    command.environment["PYTHONPATH"] = str(folder)
    return command


def test_a_loss_and_a_compression_each_take_one_spec_entry_and_one_new_file(extended, models, tmp_path):
    (row,) = token_rows(1)
    methods = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    spec = tiny_spec(models("llama"), data, adapter={"type": "lora"}, training={"epochs": 3}, **methods)
    spec["data"]["eval"] = str(data)
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    with started_in(extended, Command(["train", "spec.yaml", "--output", "out"], tmp_path)) as command:
        assert command.wait() == 0

    run, plain = Run(tmp_path / "out", None), load_plain(models("llama"))
    with torch.no_grad():
        for block in plain.model.layers:
            weight = block.mlp.down_proj.weight
            weight[:, weight.norm(dim=0).argsort()[:24]] = 0
        labels = torch.tensor(row["labels"][1:])
        logits = plain(torch.tensor([row["input_ids"]])).logits[0, :-1]
        right = logits.softmax(-1)[labels >= 0].gather(1, labels[labels >= 0, None])
    first, *_, last = run.column("loss")
    assert last < first == pytest.approx(-((1 - right) ** 2 * right.log()).mean().item(), rel=1e-5)
    confidence = run.column("eval_confidence", "eval")[0]
    assert run.json(runs.SUMMARY)["initial_eval"]["eval_confidence"] == confidence
    assert confidence == pytest.approx(right.mean().item(), rel=1e-5)
    assert run.model().config.intermediate_size == 24
    assert run.json(runs.COMPRESSION_REPORT)["trained"]["parameters"] == plain.num_parameters() - 2 * 3 * 24 * 32


@pytest.mark.parametrize("stage", ["RUN", full("EXPORT")])
def test_a_kind_of_job_takes_one_spec_entry_and_one_new_file(extended, models, tmp_path, stage):
    kinds = extended / "tuneyard/core/spec/kinds.py"
    kinds.write_text(kinds.read_text().replace("Stage.RUN", f"Stage.{stage}"))
    folder = models("llama")
    spec = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1]) | {"model": str(folder)}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(spec["prompts"], return_tensors="pt").input_ids
    expected = load_plain(folder).generate(prompt, max_new_tokens=8, do_sample=False)[:, prompt.shape[1] :]

    with (
        started_in(extended, Up(tmp_path, command=TUNEYARD, allowed_roots=folder.parent)) as up,
        Client(up.url) as client,
    ):
        with pytest.raises(InvalidRequestError, match="prompts"):
            client.submit(spec | {"prompts": []})
        job = client.wait(client.submit(spec).id, timeout=300)
        assert (job.status, job.error) == ("succeeded", None)
        assert [event.type for event in client.events(job.id)] == ["submitted", "placed", "started", "succeeded"]
        client.download(job.id, tmp_path / "download")
        assert [each.id for each in client.jobs()] == [job.id]
    assert json.loads((tmp_path / "download/completions.json").read_text()) == tokenizer.batch_decode(expected)
