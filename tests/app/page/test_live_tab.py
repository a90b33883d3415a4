"""The Live tab in Chromium, with its fake microphone."""

import os
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, LOW_CONTRAST, PHONE, Visitor, entry, log_in
from tests.support.media_samples import sound_of
from tests.support.server import PICTURE, pixels

# A browser whose audio runs at another rate than the session's, and which refuses to be told one, as Firefox may.
OTHER_RATE = """const Context = AudioContext;
window.AudioContext = class extends Context {
  constructor(options) {
    super(options ?? { sampleRate: 44100 });
    this.isOwnRate = !options;
  }
  createMediaStreamSource(stream) {
    if (!this.isOwnRate) throw new DOMException("different sample-rate", "NotSupportedError");
    return super.createMediaStreamSource(stream);
  }
};"""


@pytest.fixture
def server(live_server):
    return live_server


@pytest.fixture
def page(browser, server):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.set_viewport_size(DESKTOP)
        if page.goto(server.url).status == 401:
            log_in(page, server.token)
        expect(page.locator("#generate")).to_be_visible()
        yield page
    assert not errors


def start(page):
    page.get_by_role("tab", name="Go live").click()
    page.set_input_files("#live-file", PICTURE)
    page.dblclick("#live-start")
    expect(page.locator("#live-player")).to_be_visible()


def test_a_session_plays_the_microphone_is_interrupted_and_leaves_its_recording(page, server, tmp_path):
    page.evaluate(f"() => {{ {OTHER_RATE} }}")
    page.get_by_role("tab", name="Animate a picture").press("ArrowLeft")
    page.click("#live-start")
    expect(page.locator("#live-problem")).to_have_text("Choose a picture first.")
    page.set_input_files("#live-file", {"name": "a.png", "mimeType": "image/png", "buffer": b"not a picture"})
    page.click("#live-start")
    expect(page.locator("#live-problem")).to_contain_text("the picture")

    start(page)
    page.click("#live-microphone")
    page.wait_for_function("document.getElementById('live-level').value > 0.5")
    expect(page.locator("#live-state")).to_have_text("Speaking")
    expect(page.locator("#live-delay")).to_have_text(re.compile(r"^\d+\.\d s$"))
    expect(page.locator("#live-rate")).to_have_text(re.compile(r"^\d+\.\d fps$"))
    assert page.evaluate(LOW_CONTRAST) == []

    page.fill("#live-text", "<b>It</b> goes on. " + "It goes on. " * 60)
    page.keyboard.press("Enter")
    expect(page.locator("#live-microphone")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#live-said .note").last).to_have_text("speaking")
    expect(page.locator("#live-said")).to_contain_text("<b>It</b> goes on.")
    page.click("#live-interrupt")
    expect(page.locator("#live-said .note").last).to_have_text("cut off")
    expect(page.locator("#live-state")).to_have_text("Live")
    page.press("#live-stop", "Enter")
    expect(page.locator("#live-start")).to_be_focused()
    expect(page.locator("#live-problem")).to_be_empty()
    job_id = page.get_attribute("#live-recording", "data-id")
    page.click("#live-recording")
    expect(entry(page, job_id).locator(".kind")).to_have_text("Live session")
    expect(page.locator("#state")).to_have_text("Recorded live")

    (recording := tmp_path / "recording.mp4").write_bytes(server.video(job_id))
    (sound,), _ = sound_of(recording)
    assert np.abs(sound).max() > 0.01


@pytest.mark.soak
@pytest.mark.parametrize("way", Visitor.WAYS)
def test_going_live_from_an_empty_page_to_a_download(page, way):
    visitor = Visitor(page, way)
    visitor.press("Go live", "tab")
    visitor.press("Use the sample")
    expect(page.locator("#live-name")).to_have_text("sample.png")
    visitor.press("Start")
    visitor.type("Text to speak", "Good morning.\n")
    expect(page.locator("#live-said .note")).to_have_text("said")
    visitor.press("Stop")
    visitor.press("Show the recording")
    assert len(pixels(visitor.download().path().read_bytes())) > 25


@pytest.mark.soak
def test_a_frozen_server_is_not_called_live_and_stop_gives_up_on_it(page, server):
    page.set_viewport_size(PHONE)
    start(page)
    expect(page.locator("#live-rate")).to_contain_text("fps")
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#live-state")).to_have_text("No video is arriving")
        expect(page.locator("#live-rate")).to_have_text("–")
        page.click("#live-stop")
        expect(page.locator("#live-problem")).to_contain_text("The server does not answer.")
        expect(page.locator("#live-problem")).to_be_in_viewport(ratio=1)
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    server.until(lambda: not server.status()["unfinished"], "the session to end")
    start(page)
    page.fill("#live-text", "Good morning.")
    page.click("#live-say")
    expect(page.locator("#live-said .note")).to_have_text("said")
    expect(page.locator("#live-problem")).to_be_empty()


@pytest.mark.soak
def test_a_session_that_the_servers_stop_ends_says_so(page, server):
    start(page)
    server.stop()
    server.start()
    expect(page.locator("#live-problem")).to_have_text("The server has stopped.")
    page.click("#live-recording")
    expect(page.locator("#notes")).to_contain_text("The session ended early. The server was stopped.")


@pytest.mark.soak
def test_a_machine_that_cannot_keep_real_time_is_named_and_a_reload_leads_to_the_recording(page, server):
    start(page)
    job_id = server.http.get("/v1/videos").json()["first_id"]
    with server.paused():
        expect(page.locator("#live-state")).to_have_text("No video is arriving")
    expect(page.locator("#live-slow")).to_contain_text("cannot keep real time")

    page.reload()
    expect(page.locator("#live-ended")).to_have_text("The session ended when the page was reloaded.")
    page.click("#live-recording")
    expect(page.locator("#job")).to_have_attribute("data-id", job_id)
    expect(entry(page, job_id).locator(".badge")).to_have_text("Ended early")
    expect(page.locator("#notes")).to_contain_text("when its page was closed")
