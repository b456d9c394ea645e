import json
from pathlib import Path

import pytest

from tuneyard.core.spec.graders import ExactMatch, Json, ToolCall
from tuneyard.grading.choosing import choose_graders
from tuneyard.grading.samples import Question

DEMO = (Path(__file__).parents[2] / "examples/demo/pirate.jsonl").read_text().splitlines()
CALL = {"name": "f", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    ("answers", "chosen"),
    [
        ([f"parcel_not_at_depot_{number}" for number in range(30)], [ExactMatch()]),
        (["Hay fever", "Sprained ankle", "Flu", "St. Vitus dance", "Pain in the lower back"], [ExactMatch()]),
        (["Yes.", "No.", "Yes."], [ExactMatch()]),
        (["12", "-3.5", "1,000", None], [ExactMatch()]),
        (["This message is unwanted mail.", "This message is fine to read."] * 5, [ExactMatch()]),
        (["体育", "财经新闻"], [ExactMatch()]),
        (["billing"] * 19 + ["It could be either.\nAsk them."], [ExactMatch()]),
        (['{"a": 1}', "[1]", json.dumps(CALL)], [Json()]),
        (['```json\n{"a": 1}\n```'], [Json(allow_fence=True)]),
        ([f"<tool_call>{json.dumps(CALL)}</tool_call>", "Hello."], [ToolCall()]),
        ([json.loads(line)["messages"][-1]["content"] for line in DEMO], []),
        (["Sure thing!", "See you soon.", "Not today, sorry."], []),
        (["Council votes to close the old bridge", "Rain delays the second test match"], []),
        (["今天天气很好。", "我们明天再说吧。"], []),
        (["2 + 2 = 4\n#### 4"] * 9, []),
        (["yes", None, ""], []),
        ([], []),
    ],
)
def test_the_expected_answers_decide(answers, chosen):
    assert choose_graders([Question([], each) for each in answers]) == chosen


def test_calls_are_graded_if_there_are_enough_and_they_can_be_read():
    call, chat = (
        Question([], json.dumps(CALL), [CALL]),
        Question([], "That is all that I can tell you about it today, my friend."),
    )
    assert choose_graders([call] + [chat] * 4) == choose_graders([call]) == [ToolCall()]
    assert choose_graders([call] + [chat] * 40) == choose_graders([Question([], "RUN f", [CALL])]) == []
