"""A network drop, a reload or a restart loses nothing, and queues nothing twice."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    add_file,
    entry,
    field,
    fill_form,
    generate,
    jobs,
    problem,
)

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


def test_the_form_survives_a_network_drop_and_a_reload(page, server, browser):
    def expect_the_form():
        expect(page.locator("#field-source .name")).to_have_text("webcam.jpg")
        expect(page.locator("#field-audio .name")).to_have_text("microphone.webm")
        expect(field(page, "text")).to_have_value("Typed while offline.")
        expect(field(page, "seed")).to_have_value(str(2**63 - 1))
        expect(page.get_by_label("Draft")).to_be_checked()

    page.get_by_role("button", name="Use the webcam").click()
    page.get_by_role("button", name="Take the photo").click()
    expect(page.locator("#crop")).to_be_visible()
    page.evaluate("window.sameLoad = true")

    browser.set_offline(True)
    page.locator("#field-audio").get_by_role("button", name="Record").click()
    expect(page.locator("#field-audio .clock")).not_to_have_text(re.compile("^$|: 0 s"))
    page.locator("#field-audio").get_by_role("button", name="Stop").click()
    page.get_by_role("tab", name="Text to speak").click()
    field(page, "text").fill("Typed while offline.")
    page.get_by_label("Draft").check()
    page.get_by_text("Advanced settings").click()
    field(page, "seed").fill(str(2**63 - 1))
    page.click("#generate")
    expect(page.locator("#form-problem")).to_contain_text("Your form is kept")
    browser.set_offline(False)
    expect(page.locator("#estimate")).to_contain_text("About")
    expect_the_form()
    assert page.evaluate("window.sameLoad")

    page.reload()
    expect_the_form()
    expect(field(page, "text")).to_be_visible()
    page.get_by_role("tab", name="Recording").click()
    assert server.job(generate(page))["files"] == {"source": "webcam.jpg", "audio": "microphone.webm"}
    expect(page.locator("#brief")).to_have_text(f"32x32 · draft · seed {2**63 - 1}")


@pytest.mark.soak
def test_a_file_that_another_tab_clears_stays_in_this_one(page, server, browser):
    fill_form(page)
    with browser.new_page() as other:
        other.goto(server.page_url)
        expect(other.locator("#estimate")).to_be_visible()
        other.locator("#field-source").get_by_label("Clear").click()
        expect(other.locator("#estimate")).to_be_hidden()
    page.reload()
    expect(page.locator("#crop")).to_be_visible()


@pytest.mark.soak
def test_the_panel_tells_of_an_outage_and_the_form_survives_the_restart(page, server):
    finished = server.ready().submit()
    server.ended(finished)
    fill_form(page)
    with server.paused() as reaches:
        running = server.submit(windows=4)
        reaches(running, lambda job: job["windows_done"])
        entry(page, running).click()
        expect(page.locator("#timing")).to_contain_text("left")
        server.process.kill()
        server.process.wait()
    down_at = time.time()
    try:
        expect(page.locator("#state")).to_have_text("Waiting for the server")
        expect(page.locator("#timing")).not_to_contain_text("left")
        expect(entry(page, running).locator(".badge")).to_have_text("Unknown")
        page.click("#cancel")
        expect(page.locator("#action-problem")).to_have_text("Not cancelled. The server does not answer.")
        entry(page, finished).click()
        page.click("#delete")
        expect(page.locator("#action-problem")).to_have_text("Not deleted. The server does not answer.")
        field(page, "prompt").fill("Typed meanwhile.")
    finally:
        server.start()
    downtime = time.time() - down_at

    page.wait_for_function("player.readyState >= 2 && !player.hidden")  # opened while the server was down
    expect(page.locator("#action-problem")).to_be_hidden()
    job = server.job(generate(page))  # the restart emptied the uploads, so both files were sent again
    assert (job["prompt"], job["files"]) == ("Typed meanwhile.", {"source": "face.png", "audio": "speech.wav"})

    resumed = server.ended(running)
    entry(page, running).click()
    expect(page.locator("#timing")).to_contain_text("made in")
    made_in = int(re.search(r"made in (\d+) s", page.inner_text("#timing"))[1])
    assert made_in < resumed["completed_at"] - resumed["created_at"] - downtime


def test_a_double_click_or_a_lost_answer_queues_one_job(page, server):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    before = len(jobs(server))
    fill_form(page)
    page.dblclick("#generate", delay=100)
    expect(page.locator("#generate")).to_have_attribute("aria-busy", "false")
    assert len(jobs(server)) == before + 1

    page.route("**/page/form", lose_the_answer)
    page.click("#generate")
    expect(page.locator("#form-problem")).to_contain_text("press Generate again")
    expect(page.locator("#generate")).to_have_attribute("aria-busy", "false")
    page.unroute_all(behavior="wait")
    assert generate(page) == jobs(server)[0]["id"]
    assert len(jobs(server)) == before + 2


@pytest.mark.soak
def test_an_upload_that_is_broken_off_leaves_nothing(page, server, browser):
    scratch = server.jobs.resolve() / "scratch"

    def open_uploads():
        """A file that is being written may have no name yet."""
        found = []
        for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found += [descriptor] * descriptor.readlink().is_relative_to(scratch / "page")
        return found

    network = browser.new_cdp_session(page)
    network.send("Network.enable")
    limits = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 20_000}
    network.send("Network.emulateNetworkConditions", limits)
    before = set(scratch.rglob("*"))
    add_file(page, "source", "long.mp4", bytes(2_000_000))
    expect(page.locator("#field-source .size")).to_contain_text("Uploading")
    server.until(open_uploads, "the upload to begin")
    page.get_by_role("tab", name="Text to speak").click()
    field(page, "text").fill("?!")
    expect(problem(page, "text")).to_be_visible()  # the rest of the form is checked meanwhile
    page.locator("#field-source").get_by_label("Clear").click()
    network.detach()
    server.until(lambda: not open_uploads(), "the upload to be dropped")
    assert set(scratch.rglob("*")) <= before
