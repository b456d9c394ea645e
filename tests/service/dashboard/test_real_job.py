"""From an upload to a download in Chromium, on a service without keys that has a real worker."""

import json
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import watching
from tests.support.rows import chat_rows, read_jsonl, write_jsonl
from tests.support.servers import Up
from tuneyard.client import Client

MARKUP = "<b>Aye</b> &amp;"
GRADING = {"graders": [{"type": "similarity"}], "max_answer_tokens": 4}


@pytest.mark.slow
def test_each_tab_shows_what_the_trainer_wrote(browser, models, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [*chat_rows(10, MARKUP), *chat_rows(1, MARKUP * 9)])
    spec = {
        "model": str(models("llama")),
        "data": {"max_length": 64, "eval_fraction": 0.2},
        "compression": {"type": "quantize", "format": "int4", "group_size": 16, "clip": False},
        "training": {"batch_size": 3, "max_steps": 3, "learning_rate": 3e-3},
        "evaluation": {"prompts": [MARKUP], "sampling": {"max_new_tokens": 4}, **GRADING},
    }
    service = Up(tmp_path, allowed_roots=models("llama"))
    with service, watching(browser.new_page(base_url=service.url), service.url) as page:
        page.goto("/#/new")
        page.get_by_role("button", name="JSON").click()
        page.get_by_label("The spec as JSON").fill(json.dumps(spec))
        page.get_by_role("button", name="Form").click()
        page.locator("input[type=file]").first.set_input_files(data)
        expect(page.get_by_text("The spec is valid")).to_be_visible()
        page.get_by_role("button", name="Start the job").click()
        expect(page.locator(".title .badge")).to_have_text(re.compile("Succeeded|Failed"), timeout=300_000)
        with Client(service.url) as client:
            job = client.job(page.url.rpartition("/")[2])
            assert job.status == "succeeded", job.error
        (output,) = (tmp_path / "home").glob(f"**/{job.id}/attempts/*/summary.json")
        output = output.parent

        def tab(name):
            page.get_by_role("link", name=name, exact=True).click()

        def as_shown(value):
            return f"{value:.4g}"

        loss = page.get_by_role("figure", name="Loss", exact=True).locator(".u-series:visible .u-value")
        expect(loss).to_have_text(
            ["3", *map(as_shown, [job.summary.final_loss, job.summary.final_eval.eval_objective])]
        )
        expect(page.locator("figcaption")).to_contain_text(["Hardware use (MFU)", "Peak memory", "Tokens in a step"])
        tab("Answers")
        graded = [[row[key] for key in ("prompt", "expected")] for row in read_jsonl(output / "predictions.jsonl")]
        expect(page.locator(".graded li > :nth-child(-n + 2) p")).to_have_text([text for row in graded for text in row])
        score = job.summary.scores["similarity"]
        sides = [f"{100 * share:.3g}%" for share in (score.base, score.model)]
        expect(page.locator(".score dd:has(.bar) strong")).to_have_text(sides)
        tab("Log")
        expect(page.get_by_role("group", name="Log")).to_have_text((output / "train.log").read_text())
        tab("Samples")
        expect(page.locator(".sample h2")).to_have_text(MARKUP)
        answers = [sample["response"] for sample in read_jsonl(output / "samples.jsonl")]
        assert (len(answers), page.locator(".answer p").all_text_contents()) == (2, answers)
        tab("Data")
        expect(page.locator("mark").first).to_have_text(f"{MARKUP}<|done|>")
        expect(page.get_by_role("row", name="Truncated")).to_contain_text("(chats.jsonl), line 11")
        tab("Compression")
        report = json.loads((output / "compression_report.json").read_text())
        stages = [as_shown(report[stage]["eval_perplexity"]) for stage in ("original", "compressed", "trained")]
        expect(page.get_by_role("group", name="Stages").locator("tbody tr")).to_contain_text(stages)
        expect(page.get_by_role("group", name="Stages").locator("td:last-child").last).to_have_text(sides[1])
        reading = [f"{round(report['speed'][side]['prompt_tokens_per_second']):,}" for side in ("original", "export")]
        expect(page.get_by_role("region", name="Speed of the original")).to_contain_text(" → ".join(reading))
        tab("Attempts")
        expect(page.get_by_role("region", name="Attempt 1")).to_contain_text("Succeeded after")
        tab("Spec")
        expect(page.get_by_role("group", name="Choices")).to_contain_text("resources.zero_stage")
        assert json.loads(page.locator("pre").text_content()) == job.spec
        tab("Downloads")
        with page.expect_download() as started:
            page.get_by_role("button", name="Download model", exact=True).click()
        with tarfile.open(started.value.path()) as tar:
            assert (
                tar.extractfile("model/model.safetensors").read() == (output / "model/model.safetensors").read_bytes()
            )
