"""The list of jobs, and the panel of the one that is chosen."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, entry

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


def test_a_cancelled_job_plays_and_is_retaken_from_the_players_position(page, server):
    with server.ready().paused() as reaches:
        job_id = server.submit(windows=8, steps=4)
        reaches(job_id, lambda job: job["windows_done"] >= 2)
        entry(page, job_id).click()
        page.click("#cancel")
        expect(page.locator("#timing")).to_contain_text("of 4.0 s are kept")
        expect(entry(page, job_id).locator(".badge")).to_have_text("Ended early")
    page.click("#retake")
    page.wait_for_function("player.src.endsWith('content') && player.readyState >= 2")
    page.evaluate("player.currentTime = player.duration")
    expect(page.locator("#retake-plan")).to_contain_text("Keeps what was made")
    page.evaluate("player.currentTime = 0.04")
    page.click("#start-retake")
    expect(page.locator("#action-problem")).to_contain_text("Not queued. At least 0.2 s")
    page.evaluate("player.currentTime = 0.81")
    expect(page.locator("#retake-plan")).to_contain_text("Keeps the first 0.8 s")
    page.fill("#retake-prompt", MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#job-prompt")).to_have_text(MARKUP)
    expect(page.locator("#retake-panel")).to_be_hidden()
    retake = server.job(page.get_attribute("#job", "data-id"))
    expect(entry(page, retake["id"]).locator(".kind")).to_have_text("Retake")
    assert retake["requested_settings"].items() >= {"at": 0.8, "seed": "random"}.items() and retake["idempotency_key"]


@pytest.mark.soak
def test_a_job_with_no_video_yet_does_not_count_its_seconds(page, server):
    def before_the_first_window(route):
        listing = route.fetch().json()
        for job in listing["data"]:
            job.update(status="in_progress", completed_at=None, has_video=False, windows_done=0, progress=40)
        route.fulfill(json=listing)

    server.ended(server.ready().submit())
    page.route("**/v1/videos?limit=*", before_the_first_window)  # with the tiny model, that lasts only an instant
    page.locator(".entry").first.click()
    expect(page.locator("#state")).to_have_text("Making the first seconds")


@pytest.mark.soak
def test_a_jobs_notes_speak_of_no_windows_or_coordinates(page, server):
    notes = {
        "Resumed at window 2, after the server was killed.": "Resumed after the server was killed.",
        "Started again from window 3, because of damage.": "Part of it was made again, because of damage.",
        "The job starts again from window 1.": "The job starts again.",
        "Of several faces, the one nearest the focus is dubbed: that at 0.74,0.43 from 0.0 s.": (
            "Of several faces, the one that was chosen is dubbed."
        ),
    }

    def with_notes(route):
        listing = route.fetch().json()
        for job in listing["data"]:
            job["notes"] = list(notes)
        route.fulfill(json=listing)

    server.ended(job_id := server.ready().submit())
    page.route("**/v1/videos?limit=*", with_notes)
    entry(page, job_id).click()
    expect(page.locator("#notes p")).to_have_text(list(notes.values()))


@pytest.mark.soak
def test_the_history_shows_places_and_keeps_the_running_job_the_choice_and_the_focus(page, server):
    with server.ready().paused() as reaches:
        running = server.submit(windows=40)
        reaches(running, lambda job: job["status"] == "in_progress")
        queued = [server.submit() for _ in range(12)]
        expect(entry(page, queued[-1]).locator(".badge")).to_have_text("No. 12 in queue")
        expect(page.locator(".entry").first).to_have_attribute("data-id", running)

        page.click("#more")
        expect(entry(page, queued[1])).to_be_focused()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("Next in the queue")
        newer = server.submit()
        expect(entry(page, newer)).to_be_visible()
        expect(entry(page, queued[0])).to_be_focused()
        expect(page.locator(".entry[tabindex='0']")).to_have_count(1)

        page.reload()
        expect(page.locator("#job")).to_have_attribute("data-id", queued[0])
        page.click("#cancel")
        expect(page.locator("#state")).to_have_text("Cancelled")
        expect(page.locator("#state")).to_be_focused()
        entry(page, queued[0]).focus()
        server.http.delete(f"/v1/videos/{queued[0]}")
        expect(entry(page, queued[0])).to_have_count(0)
        expect(page.locator(".entry:focus")).to_have_count(1)
        for job_id in [*queued[1:], newer, running]:
            server.http.post(f"/v1/videos/{job_id}/cancel")
