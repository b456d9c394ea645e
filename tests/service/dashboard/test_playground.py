"""The playground in Chromium. The test plays the rank."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, PlayedJob, button, field, link
from tests.support.serving import playing_server
from tuneyard.core.chats import Abandon, Refused

pytestmark = pytest.mark.slow


def test_base_and_tuned_each_have_their_own_chat(api, page, key):
    job = PlayedJob(api, key, data={"train": {"dataset": "a/b"}, "system": "Sort it."})
    job.write({"model/config.json": "{}"})
    job.end()
    page.goto(job.link)
    link(page, "Playground").click()

    def send(text):
        field(page, "Message").fill(text)
        field(page, "Message").press("Enter")
        expect(button(page, "Stop")).to_be_enabled()

    def both():
        return sorted([rank.hear(), rank.hear()], key=lambda ask: not ask.of_base)

    def last(side):
        return page.get_by_role("group", name=side, exact=True).last

    send(MARKUP)
    with playing_server(api.store, f"job:{job.id}", api.store.get(job.id).project) as rank:
        base, tuned = both()
        rank.say(Refused(id=base.id, code="model_not_found", message="The base is gone."))
        rank.begin(tuned, MARKUP)
        expect(last("Tuned").locator("p")).to_have_text(MARKUP)
        rank.end(tuned, "length")
        expect(last("Tuned")).to_contain_text("cut off")
        expect(last("Base").get_by_role("alert")).to_have_text("The base is gone.")
        expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()

        send("And?")
        base, tuned = both()
        assert [each["content"] for each in base.messages] == ["Sort it.", "And?"]
        assert [each["content"] for each in tuned.messages] == ["Sort it.", MARKUP, MARKUP, "And?"]
        rank.begin(tuned, "Well")
        expect(last("Tuned").locator("p")).to_have_text("Well")
        button(page, "Stop").click()
        expect(last("Tuned")).to_contain_text("stopped")
        assert {rank.hear().model_dump_json() for _ in "12"} == {
            Abandon(id=each.id).model_dump_json() for each in (base, tuned)
        }
    button(page, "New chat").click()
    expect(page.locator(".answer")).to_have_count(0)
