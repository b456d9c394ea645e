import random
from statistics import fmean

import pytest

from tuneyard.grading.intervals import gain_interval, mean_interval
from tuneyard.grading.samples import Grade
from tuneyard.grading.summarising import GradedAnswer, GradedSet, predictions, report


def graded(*grades):
    rows = [
        GradedAnswer(
            source="a", line=line, prompt="?", expected="", answer=str(line), finish_reason="stop", grades={"g": each}
        )
        for line, each in enumerate(grades, 1)
    ]
    return GradedSet(types={"g": "exact_match"}, held_out=9, max_answer_tokens=8, answers=rows)


def labelled(*pairs):
    return graded(*(Grade(float(expected == answer), labels=(expected, answer)) for expected, answer in pairs))


def test_intervals_have_the_textbook_values():
    assert mean_interval([1] * 22 + [0] * 8) == pytest.approx((0.5555, 0.8582), abs=1e-4)
    assert mean_interval([1] * 10) == pytest.approx((0.7225, 1), abs=1e-4)
    # Student's t at 5 degrees of freedom is 2.571, and these have a standard error of 0.7638.
    assert mean_interval([2, 3, 4, 5, 6, 7]) == pytest.approx((4.5 - 1.9633, 4.5 + 1.9633), abs=3e-3)
    assert mean_interval([]) is mean_interval([0.5]) is gain_interval([]) is None


@pytest.mark.parametrize("is_binary", [True, False])
def test_intervals_hold_the_truth_about_19_times_in_20(is_binary):
    rng, held = random.Random(0), []
    for _ in range(600):
        draws = [(rng.random(), rng.random()) for _ in range(40)]
        if is_binary:
            pairs = [
                (float(first < 0.5), float((first if second < 0.6 else (second - 0.6) / 0.4) < 0.7))
                for first, second in draws
            ]
        else:
            pairs = [(first, first + 0.4 * second) for first, second in draws]
        (low, high), (least, most) = mean_interval([after for _, after in pairs]), gain_interval(pairs)
        held.append((low <= 0.7 <= high, least <= 0.2 <= most))
    assert [fmean(each) for each in zip(*held, strict=True)] == pytest.approx([0.95, 0.95], abs=0.025)


def test_a_failed_grade_is_counted_and_is_in_no_mean():
    failure = Grade(None, "too slow")
    model, base = graded(Grade(1), failure, Grade(1), Grade(0)), graded(failure, Grade(0), Grade(0), Grade(1))
    score = report(model, base).graders["g"].score
    assert (score.model, score.count, score.failed) == (pytest.approx(2 / 3), 3, 1)
    assert (score.base, score.base_count, score.base_failed) == (pytest.approx(1 / 3), 3, 1)
    assert score.gain_interval == gain_interval([(0, 1), (1, 0)])
    first, second, *_ = predictions(model, base)
    assert (second.scores, second.errors, second.base_scores) == ({"g": None}, {"g": "too slow"}, {"g": 0})
    assert (first.base_answer, first.base_errors) == ("1", {"g": "too slow"})
    assert report(graded(failure), None).graders["g"].score.model is None
    assert graded(failure).means == {}


def test_labels_get_precision_recall_and_a_confusion_matrix():
    model = labelled(("a", "a"), ("a", "b"), ("a", "nonsense"), ("b", "b"), ("c", "b"))
    base = labelled(("a", "a"), ("a", "a"), ("a", "a"), ("b", "a"), ("c", "?"))
    labels = report(model, base).graders["g"].labels
    assert [row.labels for row in predictions(model, base)][1:3] == [{"g": ("a", "b")}, {"g": ("a", "nonsense")}]
    assert labels.confusion == [[1, 1, 0, 1], [0, 1, 0, 0], [0, 1, 0, 0]]
    assert [tuple(each.model_dump().values()) for each in labels.classes] == [
        ("a", 3, 1, pytest.approx(1 / 3), 0.75, 1),
        ("b", 1, pytest.approx(1 / 3), 1, None, 0),
        ("c", 1, None, 0, None, 0),
    ]


def test_each_field_has_the_share_of_the_rows_that_expect_it():
    model = graded(Grade(0.5, fields={"a": True, "b": False}), Grade(0, fields={"a": False}))
    fields = (
        report(model, graded(Grade(0, fields={"a": False, "b": False}), Grade(0, fields={"a": False})))
        .graders["g"]
        .fields
    )
    assert {name: tuple(each.model_dump().values()) for name, each in fields.items()} == {
        "a": (2, 0.5, 0),
        "b": (1, 0, 0),
    }
