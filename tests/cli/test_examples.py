"""`tuneyard check --examples`."""

from pathlib import Path

import pytest
import yaml

from tests.support.models import make_tokenizer
from tests.support.rows import chat_rows, read_jsonl, write_jsonl


@pytest.fixture(autouse=True)
def spec(tuneyard, models):
    Path("folder").mkdir()
    write_jsonl(Path("folder/a.jsonl"), chat_rows(2))
    write_jsonl(Path("b.jsonl"), [{"input_ids": [5, 6, 7]}, {"text": ""}])
    train = ["folder", {"source": "b.jsonl", "weight": 2}]
    Path("s.yaml").write_text(yaml.safe_dump({"model": str(models("llama")), "data": {"train": train}}))


def test_it_writes_an_epochs_examples_with_their_places(tuneyard):
    output = tuneyard("check", "s.yaml", "--examples", "out.jsonl").output
    first, second, *rest = read_jsonl(Path("out.jsonl"))
    assert rest == [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "source": "b.jsonl", "line": 1}] * 2
    assert [(row["source"], row["line"]) for row in (first, second)] == [("folder/a.jsonl", 1), ("folder/a.jsonl", 2)]
    assert make_tokenizer().decode([label for label in first["labels"] if label != -100]) == "Aye.<|done|>"
    for expected in ("b.jsonl (weight 2): 2 examples (50%)", "[rows_dropped]", "training.batch_size is 1"):
        assert expected in output


@pytest.mark.parametrize("target", ["b.jsonl", "s.yaml", "folder/a.jsonl", "folder/new.jsonl", "nowhere/a.jsonl"])
def test_it_never_writes_over_or_among_the_inputs(tuneyard, target):
    before = {path: path.read_bytes() for path in Path().glob("**/*.*") if path.is_file()}
    assert "--examples" in tuneyard("check", "s.yaml", "--examples", target, status=2).output
    assert {path: path.read_bytes() for path in Path().glob("**/*.*") if path.is_file()} == before
