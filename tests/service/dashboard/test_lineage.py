"""Labels, aliases and lineage in the browser."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, PlayedJob, button, field, link

pytestmark = pytest.mark.slow


def test_labelling_a_job_naming_it_and_deleting_what_others_came_from(api, key, page):
    file = api.call("POST", "/files", key, files={"file": ("rows.csv", b"a,b")}).json()["id"]
    (parent := PlayedJob(api, key, data={"train": file})).end()
    (child := PlayedJob(api, key, name=MARKUP, model=f"job:{parent.id}")).end()
    dialog, lineage = page.get_by_role("dialog"), page.get_by_role("region", name="Lineage")

    page.goto(parent.link)
    button(page, "Edit").click()
    for name, text in {"Name": "First", "Tags": "<b>good, v1", "Notes": MARKUP}.items():
        field(page, name).fill(text)
    button(page, "Save").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("First")
    expect(lineage.get_by_role("definition")).to_have_text([MARKUP, "rows.csv as data.train", f"{MARKUP} as model"])

    button(page, "Set an alias").click()
    page.get_by_placeholder("tickets:production").fill("Live")
    button(page, "Set the alias").click()
    expect(dialog).to_contain_text("two names with a colon")
    page.get_by_placeholder("tickets:production").fill("bot:live")
    button(page, "Set the alias").click()
    expect(link(page, "bot:live")).to_be_visible()
    button(page, "Delete").click()
    expect(dialog).to_contain_text("Named by bot:live")
    expect(button(page, "Delete the job")).to_be_disabled()
    button(page, "Back").click()

    link(page, "<b>good").click()
    expect(page.get_by_role("rowheader")).to_have_count(1)
    link(page, "Files").click()
    button(page, "Delete rows.csv").click()
    expect(dialog).to_contain_text("1 job came from it")
    button(page, "Delete the file").click()
    expect(page.get_by_text("No files yet")).to_be_visible()

    link(page, "Aliases").click()
    link(page, "bot:live").click()
    button(page, "Remove").click()
    button(page, "Remove the alias").click()
    expect(page.get_by_role("cell", name="Removed")).to_be_visible()
    link(page, parent.id).click()
    button(page, "Delete").click()
    expect(dialog.get_by_role("link")).to_have_text([MARKUP])
    button(page, "Delete the job").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
    page.goto(child.link)
    expect(lineage).to_contain_text(f"{parent.id} deleted")
