"""The list of sweeps, and a sweep's page."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, button, link, poll_now
from tests.support.jobs import failed, run
from tests.support.stored import opened
from tests.support.sweeps import body, finish

pytestmark = pytest.mark.slow


def test_a_sweeps_page_ranks_its_members_doubts_a_small_lead_and_cancels_the_rest(page, api, key, tmp_path):
    page.goto("/#/jobs")
    link(page, "Sweeps").click()
    expect(page.get_by_text("No sweeps yet")).to_be_visible()
    vary = {"training.learning_rate": [1e-5, 1e-4, 1e-3], "data.system": ["Sort it.", MARKUP]}
    sweep = api.call("POST", "/sweeps", key, json=body(vary=vary, name=MARKUP)).json()
    ids = [job["id"] for job in sweep["jobs"]]
    for job_id, right in zip(ids, (20, 28, 41, 42), strict=False):
        finish(api.store, opened(api.storage), tmp_path, job_id, 1, grades=[1] * right + [0] * (50 - right))
    run(api.store, ids[4], failed("non_finite_loss"))
    poll_now(page)
    link(page, MARKUP).click()

    rows = page.get_by_role("group", name="Ranked members").locator("tbody tr")
    expect(rows.locator("a")).to_have_text(ids[3::-1])
    expect(rows.first.locator("td")).to_have_text(
        [ids[3], "0.0001", MARKUP, "0.840050 examples", "0.7149 to 0.9166", "Best"]
    )
    expect(rows.locator("td:last-child")).to_contain_text(["Best", "Within the noise", "Behind", "Behind"])
    dots = [dot.bounding_box()["x"] for dot in rows.locator(".whisker b").all()]
    assert dots == sorted(set(dots), reverse=True)
    expect(page.locator(".notice")).to_contain_text("No clear winner")
    expect(page.get_by_text("Because of non_finite_loss.")).to_be_visible()
    expect(link(page, "Compare")).to_have_attribute("href", "#/compare?job=" + "&job=".join(ids[3::-1] + ids[4:]))

    button(page, "Cancel").click()
    button(page, "Cancel the sweep").click()
    expect(page.get_by_text("Its sweep was cancelled.")).to_be_visible()
    button(page, "Delete").click()
    button(page, "Delete the sweep").click()
    expect(page.get_by_text("No sweeps yet")).to_be_visible()
