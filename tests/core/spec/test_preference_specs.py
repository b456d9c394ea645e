import pytest

from tests.support.rows import merged
from tuneyard.core.spec.parsing import SpecError, parse_spec

DPO = {"model": "a/b", "data": {"train": "a.csv", "eval_fraction": 0.1}, "loss": {"type": "dpo"}}


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"loss": {"variant": "ipo", "label_smoothing": 0.1}}, "loss.label_smoothing", "ipo"),
        ({"loss": {"variant": "robust"}}, "loss.label_smoothing", "above 0"),
        ({"loss": {"label_smoothing": 0.5}}, "loss.label_smoothing", "0.5"),
        ({"adapter": {"dropout": 0.1}}, "adapter.dropout", "noise"),
        ({"training": {"precision": "fp8"}}, "training.precision", "computed once"),
        ({"data": {"train_on": "all"}}, "data.train_on", "only the answers"),
        ({"data": {"text_mode": "blocks"}}, "data.text_mode", "by itself"),
        ({"data": {"from_teacher": {}}}, "data.from_teacher", "judged"),
        ({"data": {"columns": {"response": "a"}}}, "data.columns.response", "not read"),
        ({"data": {"columns": {"label": "a"}}}, "data.columns.label", '"kto"'),
        ({"data": {"train": {"source": "a.csv", "columns": {"label": "a"}}}}, "data.train", '"kto"'),
        ({"loss": {"type": "gem"}, "data": {"columns": {"chosen": "a"}}}, "data.columns.chosen", '"dpo"'),
        ({"loss": {"type": "gem"}, "evaluation": {"metric": "eval_preference_accuracy"}}, "evaluation.metric", "dpo"),
        ({"loss": {"type": "kto"}, "training": {"batch_size": 1}}, "training.batch_size", "at least 2"),
    ],
)
def test_what_does_not_go_together_is_refused_with_the_reason(changes, field, words):
    with pytest.raises(SpecError) as raised:
        parse_spec(merged(DPO, changes))
    [problem] = raised.value.problems
    assert (problem.field, words in problem.message) == (field, True), problem
