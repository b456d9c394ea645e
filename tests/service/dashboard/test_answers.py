"""A graded job's scores and answers."""

import csv
import json

import pytest
from playwright.sync_api import expect

from tests.support.api import SPEC
from tests.support.browser import MARKUP, PlayedJob, button, field, legend, link
from tuneyard.core.runs import Finished, GraderScore, Scores, Summary
from tuneyard.grading.report import ClassReport, FieldReport, GraderReport, GradingReport, LabelReport, Prediction

pytestmark = pytest.mark.slow

HELD_OUT = {"data": SPEC["data"] | {"eval_fraction": 0.1}}
GRADERS = [{"type": "exact_match", "ignore_case": True}, {"type": "similarity", "name": "2"}]
MATCH = GraderScore(
    model=0.75, count=60, failed=0, interval=(0.63, 0.84),
    base=0.25, base_count=60, base_interval=(0.16, 0.37), gain_interval=(0.35, 0.65),
)  # fmt: skip
LIKENESS = GraderScore(
    model=0.6, count=59, failed=1, interval=(0.5, 0.7),
    base=0.62, base_count=60, base_interval=(0.5, 0.7), gain_interval=(-0.1, 0.06),
)  # fmt: skip


def summary(scores, held_out=True):
    def losses(loss):
        others = dict.fromkeys(("eval_objective", "eval_perplexity", "eval_accuracy", "eval_entropy"), 1)
        return Scores(step=0, eval_loss=loss, **others) if held_out else None

    totals = dict.fromkeys(("examples", "tokens", "supervised_tokens", "train_seconds", "run_seconds"), 1)
    steps = dict.fromkeys(("steps", "planned_steps", "exported_step"), 2)
    evaluations = {"initial_eval": losses(3.5), "final_eval": losses(1), "exported_eval": losses(1.25)}
    return Summary(**totals, **steps, **evaluations, stopped_early=False, first_loss=7, final_loss=1, scores=scores)


def prediction(number, classes):
    """The tuned model takes every fourth for the next class. The base gets every fourth right, half of them those."""
    expected, other = (f"class {(number + shift) % classes}" for shift in (0, 1))
    is_right, was_right = number % 4 != 0, number % 8 < 2
    return Prediction(
        source="a.csv",
        line=number + 2,
        prompt=f"=Ticket {number}: {MARKUP}",
        expected=expected,
        answer=expected if is_right else f" {other.upper()}",
        finish_reason="stop",
        scores={"exact_match": is_right, "2": None if number == 7 else number / 100},
        errors={"2": "It timed out."} if number == 7 else {},
        labels={"exact_match": (expected, expected if is_right else other)},
        base_answer=expected if was_right else "Sorry",
        base_scores={"exact_match": was_right, "2": 0.3},
    )


def graded(api, key, classes=3, count=60):
    rows = [prediction(number, classes) for number in range(count)]
    confusion = [[0] * (classes + 1) for _ in range(classes)]
    for number, row in enumerate(rows):
        confusion[number % classes][(number + (not row.scores["exact_match"])) % classes] += 1
    reports = [
        ClassReport(label=f"class {at}", support=sum(row), precision=None, recall=row[at] / sum(row), base_recall=0.25)
        for at, row in enumerate(confusion)
    ]
    labels, fields = LabelReport(classes=reports, confusion=confusion), {"a.b": FieldReport(count=9, model=0.5, base=0)}
    graders = {
        "exact_match": GraderReport(type="exact_match", score=MATCH, labels=labels),
        "2": GraderReport(type="similarity", score=LIKENESS, fields=fields),
    }
    report = GradingReport(held_out=90, graded=count, max_answer_tokens=24, cut_off=0, base_cut_off=45, graders=graders)
    job = PlayedJob(api, key, **HELD_OUT, evaluation={"graders": GRADERS})
    lines = "".join(f"{row.model_dump_json()}\n" for row in rows)
    job.write({"grading_report.json": report.model_dump_json(), "predictions.jsonl": lines})
    job.take_steps([{"kind": "eval", "step": step, "eval_score_exact_match": step / 4 + 0.25} for step in (0, 2)])
    job.end(Finished(summary=summary({"exact_match": MATCH, "2": LIKENESS})))
    return job


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def lines_shown(page):
    return page.get_by_role("list", name="Answers").locator("li > :first-child > small")


def at_lines(*numbers):
    return [f"a.csv:{number + 2}" for number in numbers]


def test_scores_lead_the_page_and_are_in_the_list_the_comparison_and_the_charts(page, api, key):
    job, plain = graded(api, key), PlayedJob(api, key, **HELD_OUT)
    plain.end(Finished(summary=summary({})))
    page.goto(job.link)
    expect(page.locator(".score dl > div")).to_have_text(
        [
            "Base25%16% to 37% · 60 examples",
            "Tuned75%63% to 84% · 60 examples",
            "Change+50 pointsBetter than the base+35 to +65",
            "Base62%50% to 70% · 60 examples",
            "Tuned60%50% to 70% · 59 examplesThe grader failed on 1 more.",
            "Change−2 pointsWithin the noise−10 to +6",  # noqa: RUF001
        ]
    )
    expect(region(page, "Base against tuned")).to_contain_text("60 of 90 held-out examples")
    expect(region(page, "Base against tuned")).to_contain_text("(evaluation.max_answer_tokens): 45 of the base's")
    link(page, "Curves").click()
    expect(legend(page, "Score: exact_match")).to_have_text(["2", "75%"])
    page.goto("/#/jobs")
    expect(page.locator("tbody td:nth-child(7)")).to_have_text(["–", "75%exact_match, base 25%"])  # noqa: RUF001
    page.goto(f"/#/compare?job={job.id}&job={plain.id}")
    expect(page.get_by_role("group", name="Results by job")).to_contain_text("Succeeded75%63% to 84%1.25")
    page.goto(plain.link)
    expect(region(page, "Held-out loss").locator("strong")).to_have_text(["3.5", "1.25", "−2.25"])  # noqa: RUF001
    expect(region(page, "Base against tuned")).to_contain_text("name evaluation.graders")


def test_answers_are_filtered_paged_and_downloaded(page, api, key):
    page.goto(graded(api, key).link)
    views = page.get_by_role("group", name="Answers to show").get_by_role("button")
    expect(views).to_have_text(["All 60", "Wrong 15", "Right 45", "Fixed by tuning 37", "Broken by tuning 8"])
    expect(page.locator(".graded li").first.locator("p")).to_have_text(
        [f"=Ticket 0: {MARKUP}", "class 0", "CLASS 1", "class 0"]
    )
    for first, last in ((25, 50), (50, 60)):
        button(page, "Next").click()
        expect(lines_shown(page)).to_have_text(at_lines(*range(first, last)))
    button(page, "Broken by tuning 8").click()
    expect(lines_shown(page)).to_have_text(at_lines(*range(0, 60, 8)))
    field(page, "Text").fill("ticket 4")
    expect(lines_shown(page)).to_have_text(at_lines(40, 48))
    page.reload()
    with page.expect_download() as started:
        button(page, "Download as CSV").click()
    with started.value.path().open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["prompt"], row["score_2"], row["base_answer"]) for row in csv.DictReader(file)]
    assert rows == [(f"'=Ticket 40: {MARKUP}", "0.4", "class 1"), (f"'=Ticket 48: {MARKUP}", "0.48", "class 0")]

    field(page, "Text").fill("")
    expect(lines_shown(page)).to_have_count(8)
    button(page, "2").click()
    expect(page.get_by_role("group", name="Fields").locator("tbody")).to_have_text("a.b950%0%")
    field(page, "Right from").fill("0.2")
    page.keyboard.press("Enter")
    button(page, "Broken by tuning 19").wait_for()
    button(page, "Grader failed 1").click()
    expect(page.locator(".graded li")).to_contain_text(["Grader failedIt timed out."])


def test_a_class_or_a_cell_of_a_large_matrix_gives_its_answers(page, api, key):
    page.goto(graded(api, key, classes=77, count=308).link)
    button(page, "class 5").click()
    expect(lines_shown(page)).to_have_text(at_lines(5, 82, 159, 236))
    page.get_by_text("Confusion matrix of 77 classes").click()
    page.get_by_title("Expected class 76, answered class 0: 1").click()
    expect(lines_shown(page)).to_have_text(at_lines(76))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    button(page, "Show all classes").click()
    expect(lines_shown(page)).to_have_count(25)


def test_graders_are_added_in_the_form_and_one_is_made_the_metric(page):
    page.goto("/#/new")
    button(page, "JSON").click()
    field(page, "The spec as JSON").fill(json.dumps(SPEC | HELD_OUT | {"evaluation": {"metric": "score"}}))
    button(page, "Form").click()
    for _ in range(2):
        button(page, "Add to evaluation.graders").click()
    field(page, "evaluation.graders.1").and_(page.locator("select")).select_option("regex")
    button(page, "Start the job").click()
    pattern = field(page, "evaluation.graders.1.pattern")
    expect(pattern).to_be_focused()
    pattern.press_sequentially("^a")
    page.get_by_role("group", name="evaluation.graders.0").get_by_role("button", name="Remove").click()
    field(page, "evaluation.metric").select_option("regex")
    expect(page.get_by_text("The spec is valid")).to_be_visible()
    button(page, "JSON").click()
    typed = json.loads(field(page, "The spec as JSON").input_value())["evaluation"]
    assert typed == {"metric": "regex", "graders": [{"type": "regex", "pattern": "^a"}]}


def test_a_jobs_model_is_evaluated_on_other_data_as_it_was_on_its_own(page, api, key):
    data = HELD_OUT["data"] | {"columns": {"prompt": "subject", "response": "team"}, "system": "Sort it."}
    job = PlayedJob(api, key, data=data, evaluation={"graders": GRADERS, "prompts": ["Hi"]})
    job.write({"model/config.json": "{}"})
    job.end(Finished(summary=summary({}, held_out=False)))
    page.goto(job.link)
    link(page, "Evaluate on other data").click()
    upload = {"name": "a.csv", "mimeType": "text/csv", "buffer": b"subject,team\nLost card,cards\n"}
    page.locator("input[type=file]").first.set_input_files(upload)
    expect(region(page, "Preview").locator("dd")).to_have_text(["Sort it.", "Lost card", "cards"])
    button(page, "Start the job").click()
    tabs = page.get_by_role("navigation", name="This job").get_by_role("link")
    expect(tabs).to_have_text(["Log", "Data", "Attempts", "Spec", "Downloads"])
    trained, spec = (api.call("GET", f"/jobs/{each}", key).json()["spec"] for each in (job.id, page.url.split("/")[-1]))
    assert (spec["kind"], spec["model"]) == ("evaluate", f"job:{job.id}")
    assert spec["evaluation"]["graders"] == trained["evaluation"]["graders"]

    link(page, "Run again with changes").click()
    expect(page.get_by_text("The spec is valid")).to_be_visible()
    expect(field(page, "data.eval")).to_have_value(spec["data"]["eval"])
    expect(page.get_by_role("group", name="Training")).to_have_count(0)
