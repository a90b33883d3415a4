"""What every visitor meets: the restore, the layout and contrast, and the login."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import LOW_CONTRAST, MARKUP, PHONE, add_file, field, fill_form, generate, problem
from tests.support.server import PICTURE, speech

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


def test_a_first_visit_from_the_restore_to_a_download(page, server):
    expect(page.locator("#steps li").first).to_have_text("host")
    expect(page.locator("#stand-in")).to_be_visible()
    page.click("#generate")
    expect(problem(page, "source")).to_have_text("Add a picture of a face.")
    add_file(page, "source", "Zoë #1", PICTURE.read_bytes())
    expect(page.locator("#crop")).to_contain_text("at 32x32")
    add_file(page, "audio", "empty.wav", speech(1)[:44])
    expect(problem(page, "audio")).to_contain_text("empty.wav")
    page.locator("#field-audio").get_by_label("Clear").click()
    add_file(page, "audio", "misnamed #1.webm", speech(14))
    page.wait_for_function("document.querySelector('#field-audio audio').duration > 6")
    expect(page.locator("#estimate")).to_contain_text("6.9 s of video at 32x32")
    field(page, "prompt").fill(MARKUP)
    page.get_by_label("Draft").check()

    server.ready()
    expect(page.locator("#estimate")).to_contain_text("made in about")
    with server.paused() as reaches:
        job_id = generate(page)
        reaches(job_id, lambda job: job["windows_done"] >= 8)
        page.wait_for_function("player.currentTime > 1.2 && player.webkitAudioDecodedByteCount > 0")  # two joins
        assert server.job(job_id)["status"] == "in_progress"
        assert page.evaluate("player.buffered.length") == 1
    expect(page.locator("#job-prompt")).to_have_text(MARKUP)
    expect(page.locator("#brief")).to_have_text("32x32 · draft · seed 42")
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().read_bytes() == server.video(job_id)
    assert download.value.suggested_filename == "Zoë #1.mp4"

    page.get_by_text("Ready", exact=True).click()
    expect(page.locator("#device")).to_contain_text("backend")
    proof = page.request.get(page.get_by_role("link", name="Watch the proof").evaluate("link => link.href"))
    assert (proof.status, proof.headers["content-type"]) == (200, "video/mp4")
    assert proof.body() == (server.jobs.parent / "proof/window.mp4").read_bytes()


def test_a_phone_shows_everything_and_all_text_has_contrast(page, server):
    server.ended(server.ready().submit(seed=2**63 - 1))
    page.set_viewport_size(PHONE)
    fill_form(page)
    page.get_by_text("Advanced settings").click()
    field(page, "seed").fill("abc")
    expect(problem(page, "seed")).to_be_visible()
    expect(page.locator(".entry .badge").first).to_have_text("Done")

    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    date, words = (page.locator(f".entry {part}").first.bounding_box() for part in ("time", ".words"))
    assert date["x"] + date["width"] <= words["x"] + words["width"]
    for button in page.get_by_label("Clear").filter(visible=True).all():
        assert min(button.bounding_box()["width"], button.bounding_box()["height"]) >= 44
    page.add_style_tag(content="* { transition: none !important }")
    assert page.evaluate(LOW_CONTRAST) == []
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_contain_class("dark")
    assert page.evaluate(LOW_CONTRAST) == []


def test_logging_out_brings_the_login_form(page, server, browser):
    cookies = browser.cookies()
    page.get_by_role("button", name="Log out").click()
    expect(page.locator("#token")).to_be_visible()
    assert page.request.get(f"{server.page_url}v1/videos").status == 401
    browser.add_cookies(cookies)


def test_a_browser_is_told_to_check_that_its_scripts_are_current(server):
    assert server.http.get("/page/static/main.js").headers["cache-control"] == "no-cache"
