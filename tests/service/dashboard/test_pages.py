"""The dashboard in Chromium, with a project's key. The tests play the workers."""

import json
import random
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.support.api import SPEC
from tests.support.browser import MARKUP, PlayedJob, button, field, legend, link, poll_now
from tests.support.jobs import failed, worker
from tuneyard.core.hardware import Gpu
from tuneyard.core.presets import presets
from tuneyard.core.runs import Stopped

pytestmark = pytest.mark.slow


def is_dark(element):
    """A transparent background has four numbers, and fails."""
    colour = element.evaluate("element => getComputedStyle(element).backgroundColor")
    red, green, blue = map(int, re.findall(r"\d+", colour))
    return max(red, green, blue) < 128


def test_signing_in_and_out_and_losing_a_key(page, api, new_key):
    made = new_key()
    ours, theirs = PlayedJob(api, made["secret"], name="ours"), PlayedJob(api, name="theirs")

    def sign_in(secret):
        field(page, "API key").fill(secret)
        page.keyboard.press("Enter")

    page.evaluate("localStorage.clear()")
    page.reload()
    page.goto(ours.link)
    sign_in("tyk_wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    sign_in(f" {made['secret']} ")
    expect(page.locator("h1")).to_have_text("ours")
    assert page.evaluate("localStorage.length") == 0
    page.goto(theirs.link)
    expect(page.get_by_role("alert")).to_contain_text(theirs.id)
    button(page, "Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0
    page.goto("/#/jobs")
    sign_in(made["secret"])
    expect(page.locator("tbody th a")).to_have_text(["ours"])
    api.call("DELETE", f"/keys/{made['id']}").raise_for_status()
    poll_now(page)
    expect(page.get_by_text("Your key is no longer accepted.")).to_be_visible()


def test_the_list_and_the_workers_say_where_each_job_stands(page, api, key):
    gpus = [Gpu(id=str(number), model="NVIDIA H100", memory_mib=81559) for number in range(2)]
    api.store.workers.announce(worker("g", 2, gpus=gpus, pool="big", drain=None))
    api.store.workers.drain("g", "finish")
    PlayedJob(api, key, name="broken", model="c/d").end(failed("data_invalid"))
    running = PlayedJob(api, key, "g", name=MARKUP)
    running.take_steps([{"step": 30, "loss": 1.5}], total_steps=120, seconds_left=3720)
    waiting = api.call("POST", "/jobs", key, json=SPEC | {"name": "waiting"}).json()["id"]

    page.goto("/#/jobs")
    names, rows = page.locator("tbody th a"), page.locator("tbody tr")
    expect(names).to_have_text(["waiting", MARKUP, "broken"])
    expect(rows).to_contain_text(["Queued", "30 of 120 steps", "Because of data_invalid."])
    expect(rows.nth(1)).to_contain_text("1 h 2 min left")
    expect(rows.nth(1).get_by_role("progressbar")).to_have_attribute("value", "0.25")
    expect(rows.first.locator(".reason")).to_be_visible()
    expect(rows.first).to_contain_text(api.call("GET", f"/jobs/{waiting}").json()["waiting"]["message"])

    button(page, "Failed").click()
    expect(names).to_have_text(["broken"])
    button(page, "All").click()
    field(page, "Name or id").fill("&AMP;")
    expect(names).to_have_text([MARKUP])
    field(page, "Model").select_option("c/d")
    link(page, "Show all jobs").click()
    expect(field(page, "Name or id")).to_have_value("")
    field(page, "Model").select_option("c/d")
    page.reload()
    expect(names).to_have_text(["broken"])

    link(page, "Workers").click()
    card = page.get_by_role("region", name="g", exact=True)
    expect(card).to_contain_text(re.compile(r"Set aside.*2 . NVIDIA H100, 80 GiB.*Drained.*30 of 120 steps"))
    expect(card.get_by_role("img")).to_have_accessible_name("1 of 2 slots in use")
    expect(card.get_by_role("link")).to_have_text(MARKUP)


def test_curves_follow_a_long_run_and_keep_its_spike(page, api, key):
    job = PlayedJob(api, key)
    gauges = {"mfu": 0.42, "peak_memory_bytes": 6.1e10, "tokens": 900, "computed_tokens": 700}
    gauges |= {"tokens_per_second": 4321}
    rows = [{"step": step, "loss": 90 if step == 1234 else 2} | gauges for step in range(1, 3000)]
    job.take_steps(rows, total_steps=4000, seconds_left=200, tokens_per_second=4321)
    page.goto(job.link)
    expect(page.locator(".standing")).to_contain_text(re.compile("3 min 20 s left.*Tokens a second4,321"))
    expect(legend(page, "Tokens a second").last).to_have_text("4,321")
    expect(page.get_by_text("A point is the mean of 4 steps")).to_be_visible()
    expect(legend(page, "Hardware use (MFU)").last).to_have_text("42%")
    expect(legend(page, "Peak memory").last).to_have_text("61 GB")
    expect(legend(page, "Tokens in a step")).to_have_text(["2,998", "900", "700"])

    diverged = {"kind": "eval", "step": 3000, "eval_objective": 3, "eval_perplexity": 1e304}
    job.take_steps([{"step": 3000, "loss": 0.5}, diverged])
    expect(legend(page, "Loss")).to_have_text(["3,000", "0.5", "3"])
    field(page, "Logarithmic").check()
    expect(legend(page, "Perplexity")).to_have_text(["3,000", "1e304"])

    for name, step in {"First step": "1232", "Last step": "1240"}.items():
        field(page, name).fill(step)
        page.keyboard.press("Enter")
    expect(legend(page, "Loss")).to_have_text(["1,240", "2"])
    page.get_by_role("group", name="Loss by step").focus()
    for pressed in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(pressed)
    expect(legend(page, "Loss")).to_have_text(["1,234", "90"])

    area = page.locator(".u-over").first.bounding_box()
    page.mouse.move(area["x"] + area["width"] / 4, area["y"] + 20)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + 20, steps=2)
    page.mouse.up()
    expect(field(page, "First step")).to_have_value("1234")
    expect(field(page, "Last step")).to_have_value("1236")


def test_the_log_is_followed_and_paged_without_losing_a_line(page, api, key):
    job, rng = PlayedJob(api, key), random.Random(0)
    lines = [f"{number} {'雪' * rng.randrange(200)}\n" for number in range(500)]
    job.write({"train.log": "".join(lines)})
    page.goto(f"{job.link}/log")
    log = page.get_by_role("group", name="Log")
    expect(log).to_contain_text(lines[-1])

    pages = [log.text_content()]
    while button(page, "Earlier").is_enabled():
        button(page, "Earlier").click()
        expect(log).not_to_have_text(pages[0])
        pages.insert(0, log.text_content())
    assert (len(pages), "".join(pages)) == (3, "".join(lines))
    button(page, "Later").click()
    expect(log).not_to_have_text(pages[0])
    assert "".join(lines).startswith(pages[0] + log.text_content())

    field(page, "Follow").check()
    expect(log).to_contain_text(lines[-1])
    job.append("train.log", f"\x1b[31m{MARKUP}\x1b[0m\n")
    expect(log).to_contain_text(lines[-1] + MARKUP)
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    log.press("Home")
    expect(field(page, "Follow")).not_to_be_checked()


def test_pausing_resuming_cancelling_and_deleting_by_keyboard(page, api, key):
    job = PlayedJob(api, key)
    page.goto(f"{job.link}/attempts")
    status = page.get_by_role("status")
    button(page, "Pause").press("Enter")
    expect(status).to_have_text("Pausing")
    job.publish(checkpoint_step=7)
    job.end(Stopped())
    expect(status).to_have_text("Paused")

    button(page, "Resume").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("from step 7")
    gpus = field(page, "resources.gpus_per_node")
    gpus.fill("0")
    gpus.press("Enter")
    expect(gpus).to_have_attribute("aria-invalid", "true")
    gpus.fill("2")
    gpus.press("Enter")
    expect(status).to_have_text("Queued")
    assert api.store.get(job.id).spec.resources.gpus_per_node == 2

    job.start()
    button(page, "Cancel").press("Enter")
    expect(button(page, "Back")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Cancel")).to_be_focused()
    assert not api.store.get(job.id).cancel_requested
    page.keyboard.press("Enter")
    expect(button(page, "Back")).to_be_focused()
    for pressed in ("Tab", "Enter"):
        page.keyboard.press(pressed)
    expect(status).to_have_text("Cancelling")
    job.end(Stopped())
    expect(page.get_by_role("region").locator(".badge")).to_contain_text(["Cancelled after", "Paused after"])

    button(page, "Delete").press("Enter")
    expect(button(page, "Delete the job")).to_be_enabled()
    button(page, "Delete the job").press("Enter")
    expect(page.get_by_text("No jobs yet")).to_be_visible()


def test_a_page_keeps_its_content_and_catches_up_after_a_break(page, api, key):
    job = PlayedJob(api, key)
    page.goto(f"{job.link}/attempts")
    attempt = page.get_by_role("region", name="Attempt 1")
    expect(attempt.get_by_role("listitem")).to_have_count(1)
    page.context.set_offline(True)
    poll_now(page)
    expect(page.get_by_role("alert")).to_have_text("The service does not answer.")
    expect(attempt).to_be_visible()
    job.end(failed("non_finite_loss"))
    page.context.set_offline(False)
    poll_now(page)
    expect(page.get_by_role("alert")).to_contain_text("Because of non_finite_loss.")
    expect(attempt.get_by_role("listitem")).to_have_count(2)


def test_the_browser_downloads_a_folder_by_itself(page, api, key):
    job = PlayedJob(api, key)
    files = {"model/config.json": b"{}", "model/model.safetensors": random.Random(0).randbytes(3_000_000)}
    job.write(files | {"train.log": b"done\n"})
    page.goto(f"{job.link}/downloads")
    with page.expect_download() as started:
        button(page, "Download model").click()
    assert started.value.suggested_filename == f"{job.id}-model.tar"
    assert started.value.url.startswith(f"{api.url}/downloads/")
    with tarfile.open(started.value.path()) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == files


def test_compared_jobs_share_charts_and_show_only_the_keys_that_differ(page, api, key):
    changes = {"plain": {}, MARKUP: {"training": {"learning_rate": 0.01}, "metadata": {"__proto__": MARKUP}}}
    for loss, (name, change) in enumerate(changes.items(), 1):
        PlayedJob(api, key, name=name, **change).take_steps([{"step": step, "loss": loss} for step in range(5 * loss)])
    page.goto("/#/jobs")
    for name in changes:
        field(page, f"Compare {name}").check()
    button(page, "Compare").click()
    expect(legend(page, "Loss")).to_have_text(["9", "1", "2"])
    expect(page.get_by_role("figure", name="Loss", exact=True)).to_contain_text(MARKUP)
    expect(page.get_by_role("group", name="Keys by job").locator("tbody code")).to_have_text(
        ["training.learning_rate", "auto", "0.01", "metadata.__proto__", "\N{EN DASH}", MARKUP]
    )


def test_each_preset_is_valid_with_an_upload_and_errors_stand_at_their_fields(page, api, key):
    page.goto("/#/new")
    button(page, "Start the job").click()
    expect(field(page, "data.train")).to_be_focused()
    expect(field(page, "data.train")).to_have_accessible_description("is required")
    with page.expect_file_chooser() as choosing:
        button(page, "Upload a file for data.train").click()
    choosing.value.set_files({"name": "chats é.csv", "mimeType": "text/csv", "buffer": b"prompt,response\na,b\n"})
    expect(field(page, "data.train")).to_have_value(re.compile("file-"))
    file_id = field(page, "data.train").input_value()
    assert api.call("GET", f"/files/{file_id}/content", key).content == b"prompt,response\na,b\n"

    assert page.locator(".preset strong").all_text_contents() == list(presets())
    button(page, "JSON").click()
    text = field(page, "The spec as JSON")
    for name in presets():
        page.get_by_role("radio", name=re.compile(f"^{name} ")).check()
        spec = json.loads(text.input_value())
        assert (spec["name"], spec["data"]["train"]) == (name, file_id)
        api.call("POST", "/jobs/validate", key, json=spec).raise_for_status()

    text.fill('{"model": "a/b",,}')
    expect(page.get_by_role("status")).to_contain_text("line 1")
    mistaken = {"model": "a/b", "data": {"train": file_id}, "training": {"epoch": 2, "batch_size": -1}}
    text.fill(json.dumps(mistaken, indent=1))
    button(page, "training.batch_size, line 8").click()
    assert text.evaluate("text => text.value.slice(text.selectionStart, text.selectionEnd)") == '"batch_size"'

    button(page, "Form").click()
    expect(field(page, "training.batch_size")).to_have_accessible_description(re.compile("0|1"))
    expect(field(page, "training.batch_size")).to_have_attribute("aria-invalid", "true")
    field(page, "training.batch_size").fill("4")
    button(page, "Use training.epochs").click()
    page.get_by_role("group", name="Training").get_by_role("button", name="more").click()
    field(page, "training.learning_rate").press_sequentially("3e-4")
    button(page, "Start the job").dblclick()
    expect(page.get_by_role("navigation", name="This job")).to_be_visible()
    (job,) = api.call("GET", "/jobs", key).json()["data"]
    assert [job["spec"]["training"][name] for name in ("epochs", "batch_size", "learning_rate")] == [2, 4, 3e-4]


def test_running_again_changes_only_what_the_user_changed(page, api, key):
    options = {
        "model": {"name": "a/b", "revision": "main"},
        "loss": {"type": "gem"},
        "adapter": {"type": "lora"},
        "compression": {"type": "quantize", "format": "int3"},
        "training": {"batch_size": 8},
        "evaluation": {"prompts": ["Two\nlines", MARKUP]},
        "metadata": {"ticket": 2**63 - 1, "empty": {}, "none": None},
    }
    original = api.call("POST", "/jobs", key, json=SPEC | options).raise_for_status().json()
    page.goto(f"/#/jobs/{original['id']}")
    link(page, "Run again with changes").click()
    field(page, "training.batch_size").fill("32")
    changes = page.get_by_role("group", name="Changed keys").locator("tbody code")
    expect(changes).to_have_text(["training.batch_size", "8", "32"])
    button(page, "Start the job").click()
    expect(page.get_by_role("navigation", name="This job")).to_be_visible()
    original["spec"]["training"]["batch_size"] = 32
    assert [job["spec"] for job in api.call("GET", "/jobs?limit=1", key).json()["data"]] == [original["spec"]]


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    page.emulate_media(color_scheme="dark")
    page.goto("/#/jobs")
    assert is_dark(page.locator("body"))
    field(page, "Theme").select_option("Light")
    page.reload()
    assert not is_dark(page.locator("body"))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_be_focused()


def test_the_api_viewer_takes_a_key_and_the_theme_and_nothing_from_other_hosts(page, api, key):
    job = PlayedJob(api, key)
    field(page, "Theme").select_option("Dark")
    page.goto("/docs")
    assert is_dark(page.locator(".swagger-ui").first)
    # By class, since finding a role takes seconds on a page of this size.
    page.locator(".auth-wrapper .authorize").click()
    page.locator(".auth-container input").fill(key)
    page.keyboard.press("Enter")
    for control in (".btn-done", "#operations-jobs-list_jobs .opblock-summary-control", ".try-out__btn", ".execute"):
        page.locator(control).click()
    expect(page.locator(".live-responses-table")).to_contain_text(job.id)
