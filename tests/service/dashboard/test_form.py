"""The form for a new job: its uploads, and what it keeps."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.api import ADMIN_KEY
from tests.support.browser import MARKUP, button, field, link, use_key
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

ROWS = b"prompt,response\na,b\n"


def pick(page, content=ROWS, name="a.csv", key="data.train"):
    chooser = button(page, f"Upload a file for {key}").locator("..").locator("input")
    chooser.set_input_files({"name": name, "mimeType": "text/csv", "buffer": content})


def upload(page, content=ROWS, name="a.csv"):
    earlier = field(page, "data.train").input_value()
    pick(page, content, name)
    expect(field(page, "data.train")).not_to_have_value(earlier)
    return field(page, "data.train").input_value()


def choose(page, preset):
    page.get_by_role("radio", name=re.compile(f"^{preset} ")).check()


@pytest.fixture
def held(page):
    """After a first upload, the later ones wait here until the test lets them go."""
    page.goto("/#/new")
    upload(page, ROWS + b"c,d\n", "earlier.csv")
    routes = []
    page.route("**/files", lambda route: routes.append(route))
    yield routes
    page.unroute("**/files")


def wait_for_requests(page, held, count):
    """A file is hashed and asked for before it is sent."""
    wait_until(lambda: page.wait_for_timeout(10) or len(held) == count)


def test_bytes_that_the_project_has_are_not_sent_again(page, api, key, held):
    file_id = upload(page, ROWS + b"c,d\n", "renamed.csv")
    assert (held, api.call("GET", f"/files/{file_id}", key).json()["filename"]) == ([], "renamed.csv")


def test_uploads_go_on_in_any_view_and_the_start_waits_for_them(page, api, key, held):
    data = page.get_by_role("group", name="Data", exact=True)
    data.get_by_role("button", name="more").click()
    pick(page, name="train.csv")
    pick(page, name="eval.csv", key="data.eval")
    field(page, "data.eval_fraction").fill("")
    button(page, "Show fewer").click()
    link(page, "Workers").click()
    link(page, "New job").click()
    button(page, "JSON").click()
    expect(page.get_by_role("progressbar")).to_have_count(2)
    expect(page.get_by_text("The spec is valid")).to_have_count(0)
    button(page, "Start the job").click()
    wait_for_requests(page, held, 2)
    held[0].continue_()
    expect(page.get_by_role("progressbar")).to_have_count(1)
    assert api.call("GET", "/jobs", key).json()["data"] == []
    held[1].continue_()
    expect(page.get_by_role("navigation", name="This job")).to_be_visible()
    (job,) = api.call("GET", "/jobs", key).json()["data"]
    names = {file.id: file.filename for file in api.client(key).files()}
    assert [names[job["spec"]["data"][part]] for part in ("train", "eval")] == ["train.csv", "eval.csv"]
    link(page, "New job").click()
    expect(field(page, "data.train")).to_have_value("")


def test_an_upload_that_fails_starts_no_job_on_the_earlier_file(page, api, key, held):
    pick(page, name="later.csv")
    button(page, "JSON").click()
    button(page, "Start the job").click()
    expect(page.get_by_text("The job starts once the upload is done.")).to_be_visible()
    wait_for_requests(page, held, 1)
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("later.csv was not uploaded")
    expect(button(page, "Start the job")).to_be_visible()
    button(page, "Form").click()
    field(page, "data.train").fill("")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert api.call("GET", "/jobs", key).json()["data"] == []


def test_what_was_typed_outlasts_a_change_of_preset_and_a_reload_but_not_the_key(page, new_key):
    page.goto("/#/new")
    choose(page, "lora")
    for name, value in {"name": "mine", "model": "my/model", "training.epochs": "7", "adapter.rank": "4"}.items():
        field(page, name).fill(value)

    def spec_with(preset):
        choose(page, preset)
        page.reload()
        expect(page.get_by_role("radio", name=re.compile(f"^{preset} "))).to_be_checked()
        button(page, "JSON").click()
        spec = json.loads(field(page, "The spec as JSON").input_value())
        assert (spec["name"], spec["training"]["epochs"]) == ("mine", 7)
        return spec

    long = spec_with("longalign")
    assert (long["model"], "adapter" in long) == ({"name": "my/model", "context": {"length": 32768}}, False)
    small = spec_with("qlora")
    assert (small["model"], small["adapter"]["rank"], small["adapter"]["base_bits"]) == ("my/model", 4, 4)

    field(page, "The spec as JSON").fill('{"half": ')
    page.reload()
    expect(field(page, "The spec as JSON")).to_have_value('{"half": ')
    expect(page.get_by_role("radio").first).to_be_disabled()
    button(page, "Start over").click()
    button(page, "Form").click()
    field(page, "name").fill("secret")
    use_key(page, new_key()["secret"])
    page.goto("/#/new")
    expect(field(page, "name")).to_have_value("chat")


def test_a_method_that_was_switched_off_is_as_the_next_preset_has_it(page):
    page.goto("/#/new")
    adapter = field(page, "adapter")
    for preset, method in {"chat": "none", "qlora": "lora"}.items():
        choose(page, "lora")
        adapter.select_option(label="none")
        choose(page, preset)
        expect(adapter.locator("option:checked")).to_have_text(method)


def test_an_empty_file_is_refused_and_uploads_of_one_name_can_be_told_apart(page):
    page.goto("/#/new")
    empty = upload(page, b"")
    expect(field(page, "data.train")).to_have_accessible_description(re.compile("empty file"))
    expect(page.get_by_text("The spec is valid")).to_have_count(0)
    ids = [empty, upload(page), upload(page)]
    expect(page.get_by_text("The spec is valid")).to_be_visible()
    expect(page.get_by_text("empty file")).to_have_count(0)
    entries = field(page, "Earlier uploads for data.train").locator("option")
    expect(entries).to_contain_text(["Earlier uploads", *(each[:11] for each in reversed(ids))])


def test_an_admin_is_offered_only_files_that_its_spec_can_name(page, api, key, new_key):
    for owner, name in ((ADMIN_KEY, "ours.csv"), (key, "theirs.csv")):
        file = api.call("POST", "/files", owner, files={"file": (name, ROWS)}).json()
    use_key(page, ADMIN_KEY)
    page.goto("/#/new")
    offered = field(page, "Earlier uploads for data.train")
    expect(offered).to_contain_text("ours.csv")
    expect(offered).not_to_contain_text("theirs.csv")
    listed = [api.call("GET", f"/files?project={file['project']}", each) for each in (ADMIN_KEY, new_key()["secret"])]
    assert [each.json()["data"] for each in listed] == [[file], []]


def test_a_files_columns_are_offered_and_its_examples_shown_before_the_start(page):
    page.goto("/#/new")
    upload(page, f"Subject\t<b>Team</b>\n{MARKUP}\tbilling\n".encode(), "tickets.tsv")
    preview = page.get_by_role("region", name="Preview")
    expect(preview.locator("tr > *")).to_have_text(["Subject", "<b>Team</b>", MARKUP, "billing"])
    expect(page.locator(".problems")).to_contain_text("has the columns Subject, <b>Team</b>; choose")
    field(page, "data.columns.prompt").fill("About: {subject}")
    response = field(page, "data.columns.response")
    response.fill("label")
    expect(response).to_have_accessible_description(
        """names "label", but the file's columns are Subject, <b>Team</b>"""
    )
    expect(page.get_by_text("The spec is valid")).to_have_count(0)
    field(page, "Column for data.columns.response").select_option("<b>Team</b>")
    expect(preview.locator("dl > *")).to_have_text(["User", f"About: {MARKUP}", "Assistant", "billing"])
    expect(page.get_by_text("The spec is valid")).to_be_visible()
    upload(page, b"Subject,<b>Team</b>\n")
    expect(field(page, "data.train")).to_have_accessible_description("has no rows")
