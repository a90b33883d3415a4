"""The Live tab in Chromium, with its fake microphone."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, LOW_CONTRAST, PHONE, REMOTE_HOST, Visitor, add_file, entry, jobs, log_in
from tests.support.media_samples import sound_of
from tests.support.server import PICTURE, pixels

LONG_TEXT = "It goes on. " * 60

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
def host():
    return "127.0.0.1"


@pytest.fixture
def page(browser, server, host):
    with browser.new_page() as page:
        page.add_init_script(path=Path(__file__).with_name("live_probe.js"))
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.set_viewport_size(DESKTOP)
        page.goto(f"http://{host}:{server.port}/health")
        page.evaluate("localStorage.clear()")  # of what an earlier test chose
        if page.goto(f"http://{host}:{server.port}").status == 401:
            log_in(page, server.token)
        expect(page.locator("#generate")).to_be_visible()
        yield page
    assert not errors


def start(page):
    page.get_by_role("tab", name="Go live").click()
    page.set_input_files("#live-file", PICTURE)
    page.dblclick("#live-start")
    expect(page.locator("#live-canvas:visible, #live-player:visible")).to_be_visible()


def say(page, text):
    page.fill("#live-text", text)
    page.keyboard.press("Enter")


def watch(page, frames):
    """For each of the next frames, in seconds: how long its sound was buffered, and how far its picture lagged."""
    page.evaluate("probe.played = []")
    page.wait_for_function("frames => probe.played.length >= frames", arg=frames, polling=100)
    return np.transpose(page.evaluate("probe.played"))


def test_a_session_plays_the_microphone_is_interrupted_and_leaves_its_recording(page, server, tmp_path):
    page.evaluate(f"() => {{ {OTHER_RATE} }}")
    page.get_by_role("tab", name="Animate a picture").press("ArrowLeft")
    page.click("#live-start")
    expect(page.locator("#live-problem")).to_have_text("Choose a picture first.")
    page.set_input_files("#live-file", {"name": "a.png", "mimeType": "image/png", "buffer": b"not a picture"})
    page.click("#live-start")
    expect(page.locator("#live-problem")).to_have_text(re.compile(r"^a\.png "))

    start(page)
    expect(page.locator("#live-canvas")).to_be_visible()
    expect(page.locator("#live-fallback")).to_be_hidden()
    expect(page.locator("#live-text")).to_be_focused()
    page.click("#live-microphone")
    page.wait_for_function("document.getElementById('live-level').value > 0.5")
    expect(page.locator("#live-state")).to_have_text("Speaking")
    expect(page.locator("#live-delay")).to_have_text(re.compile(r"^\d+\.\d s$"))
    expect(page.locator("#live-rate")).to_have_text(re.compile(r"^\d+\.\d fps$"))
    assert page.evaluate(LOW_CONTRAST) == []

    say(page, "<b>It</b> goes on. 🙂 " + LONG_TEXT)
    expect(page.locator("#live-text-notes")).to_contain_text("Emoji are not spoken")
    expect(page.locator("#live-microphone")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#live-said .note")).to_have_text(["said", "speaking"])
    expect(page.locator("#live-said")).to_contain_text("<b>It</b> goes on.")
    page.click("#live-interrupt")
    expect(page.locator("#live-said .note")).to_have_text(["said", "cut off"])
    expect(page.locator("#live-state")).to_have_text("Live")
    page.press("#live-stop", "Enter")
    expect(page.locator("#live-start")).to_be_focused()
    expect(page.locator("#live-problem")).to_be_empty()
    job_id = page.get_attribute("#live-recording", "data-id")
    page.click("#live-recording")
    expect(entry(page, job_id).locator(".kind")).to_have_text("Live session")
    expect(page.locator("#state")).to_have_text("Recorded live")
    expect(entry(page, job_id).locator(".title")).to_have_text(server.job(job_id)["filename"])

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
    assert len(pixels(visitor.download("Download the recording").path().read_bytes())) > 25


def test_the_forms_picture_goes_live_until_another_is_chosen(page):
    def open_live_with_in_the_form(name):
        page.get_by_role("tab", name="Animate a picture").click()
        if name:
            add_file(page, "source", name, PICTURE.read_bytes())
        else:
            page.get_by_role("button", name="Clear the form").click()
        page.get_by_role("tab", name="Go live").click()

    for name in ("first.png", "", "second.png"):
        open_live_with_in_the_form(name)
        expect(page.locator("#live-name")).to_have_text(name)
    page.reload()
    expect(page.locator("#live-name")).to_have_text("second.png")
    page.click("#live-start")
    expect(page.locator("#live-canvas")).to_be_visible()
    open_live_with_in_the_form("third.png")
    page.click("#live-stop")
    expect(page.locator("#live-download")).to_be_visible()
    expect(page.locator("#live-name")).to_have_text("second.png")

    page.set_input_files("#live-file", PICTURE)
    open_live_with_in_the_form("fourth.png")
    page.click("#live-start")
    expect(page.locator("#live-canvas")).to_be_visible()
    page.click("#live-stop")
    expect(page.locator("#live-name")).to_have_text(PICTURE.name)


@pytest.mark.soak
def test_the_picture_and_the_prompt_survive_a_reload_until_they_are_cleared(page, server):
    page.get_by_role("tab", name="Go live").click()
    page.set_input_files("#live-file", PICTURE)
    page.fill("#live-prompt", "She smiles.")
    page.set_input_files("#live-file", {"name": "huge.png", "mimeType": "image/png", "buffer": bytes(25_000_001)})
    expect(page.locator("#live-problem")).to_have_text("huge.png is too large: the limit is 25 MB.")
    page.reload()
    expect(page.locator("#live-picture")).to_be_visible()
    expect(page.locator("#live-name")).to_have_text(PICTURE.name)
    voice_sample = page.locator("#live-setup audio")
    voice_sample.evaluate("audio => audio.loop = true")
    page.get_by_role("button", name="Listen").click()
    expect(page.locator("#live-setup .voice-picker button")).to_have_attribute("aria-busy", "false")
    expect(voice_sample).to_have_js_property("paused", False)
    page.press("#live-prompt", "Enter")
    expect(voice_sample).to_have_js_property("paused", True)
    expect(page.locator("#live-canvas")).to_be_visible()
    assert jobs(server)[0]["prompt"] == "She smiles."

    page.click("#live-stop")
    page.click("#live-clear")
    expect(page.locator("#live-canvas")).to_be_hidden()
    page.reload()
    expect(page.locator("#live-waiting")).to_be_visible()
    expect(page.locator("#live-prompt")).to_have_value("")


@pytest.mark.soak
def test_picture_and_sound_stay_in_step_behind_a_small_buffer_after_a_stall_and_in_the_background(page):
    start(page)
    say(page, LONG_TEXT)
    expect(page.locator("#live-state")).to_have_text("Speaking")
    for trouble in ("null", "probe.stall(50)", "void (window.requestAnimationFrame = () => {})"):  # as in a hidden tab
        page.evaluate(trouble)
        watch(page, 75)  # in which pauses are skipped
        buffered, picture_lag = watch(page, 75)
        print(f"{trouble}: medians of {np.median(buffered):.3f} s buffered, and {np.median(picture_lag):.3f} s of lag")
        assert np.median(buffered) < 0.25, trouble
        assert abs(picture_lag.min()) < 1 / 25, trouble  # a busy machine only adds to it
    assert page.evaluate("probe.mostBuffered") < 0.55


@pytest.mark.soak
@pytest.mark.parametrize("player", ["#live-canvas", "#live-player"])
def test_the_microphone_makes_up_a_stall_in_its_pauses_and_loses_no_speech(page, server, player):
    if player == "#live-player":
        page.add_init_script("delete window.VideoDecoder")
        page.reload()
    page.evaluate("probe.replaceMicrophone()")
    start(page)
    expect(page.locator(player)).to_be_visible()
    say(page, "It goes on. " * 4)  # speech that comes back too, and is not the microphone's
    expect(page.locator("#live-said .note")).to_have_text("said")
    page.click("#live-microphone")
    expect(page.locator("#live-said .note")).to_have_text(["said", "speaking"])
    with server.paused():
        page.evaluate("probe.hum([[0, 0.4], [7, 8], [8.12, 9]])")
    page.wait_for_function("sent => probe.piecesSent > sent + 25", arg=page.evaluate("probe.piecesSent"))  # of silence
    page.click("#live-microphone")
    expect(page.locator("#live-said .note")).to_have_text(["said", "said"])
    page.click("#live-stop")
    with page.expect_download() as download:
        page.click("#live-download")

    (sound,), rate = sound_of(download.value.path())
    is_loud = np.abs(sound[: len(sound) // (rate // 100) * (rate // 100)]).reshape(-1, rate // 100).max(axis=1) > 0.1
    edges = np.flatnonzero(np.diff(is_loud, append=False)) / 100
    first, long_pause, second, short_pause, third = np.diff(edges)[-5:]
    assert 0.2 <= long_pause < 3
    assert [first, second, short_pause, third] == pytest.approx([0.4, 1, 0.12, 0.88], abs=0.03)


@pytest.mark.soak
def test_an_interruption_silences_what_is_buffered_and_on_its_way(page):
    start(page)
    say(page, LONG_TEXT)
    expect(page.locator("#live-state")).to_have_text("Speaking")
    before, after, on_its_way = page.evaluate("probe.interruptInMidSpeech()")
    assert before > 0 and (after, on_its_way) == (0, 0)
    expect(page.locator("#live-said .note")).to_have_text("cut off")
    say(page, "Good morning.")
    page.wait_for_function("probe.speechToCome() > 0")
    expect(page.locator("#live-said .note")).to_have_text(["cut off", "said"])


@pytest.mark.soak
@pytest.mark.parametrize("host", [REMOTE_HOST])
def test_plain_http_plays_the_mp4_and_says_that_it_has_more_delay(page):
    start(page)
    expect(page.locator("#live-fallback")).to_contain_text("On plain HTTP a session has more delay")
    say(page, LONG_TEXT)
    expect(page.locator("#live-state")).to_have_text("Speaking")
    player = page.locator("#live-player")
    assert player.evaluate("video => video.webkitAudioDecodedByteCount > 0 && !video.muted")
    assert player.evaluate("video => (document.getElementById('live-interrupt').click(), video.muted)")
    say(page, "Good morning.")
    expect(page.locator("#live-said .note")).to_have_text(["cut off", "said"])
    expect(player).to_have_js_property("muted", False)


@pytest.mark.soak
def test_a_tab_takes_the_server_back_from_its_dead_connection_and_another_tab_cannot(page, server, browser):
    start(page)
    key, dead = page.evaluate("probe.start.key"), jobs(server)[0]["id"]
    page.evaluate("probe.drop()")
    expect(page.locator("#live-problem")).to_have_text("The connection was lost. Press Start to go on.")
    with browser.new_page() as other:
        other.goto(server.url)
        other.get_by_role("tab", name="Go live").click()
        other.set_input_files("#live-file", PICTURE)
        other.click("#live-start")
        expect(other.locator("#live-problem")).to_contain_text("The server is busy with another live session.")
        other.get_by_role("tab", name="Animate a picture").click()
        entry(other, waiting := server.submit()).click()
        expect(other.locator("#state")).to_have_text("Next in the queue")
        expect(other.locator("#timing")).to_have_text("waiting for a live session to end")
        server.cancel(waiting)
    start(page)
    assert server.ended(dead)["notes"][-1].endswith("took its place.")
    page.reload()
    start(page)
    assert page.evaluate("probe.start.key") == key


@pytest.mark.soak
@pytest.mark.parametrize("host", ["127.0.0.1", REMOTE_HOST])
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
    say(page, "Good morning.")
    expect(page.locator("#live-said .note")).to_have_text("said")
    expect(page.locator("#live-problem")).to_be_empty()


@pytest.mark.soak
def test_a_session_with_long_windows_is_not_called_live_once_the_server_does_not_answer(page, server):
    def with_long_windows(socket):
        def relay(message):
            is_ready = isinstance(message, str) and json.loads(message)["type"] == "ready"
            socket.send(json.dumps(json.loads(message) | {"window_seconds": 5}) if is_ready else message)

        socket.connect_to_server().on_message(relay)

    page.route_web_socket("**/v1/live", with_long_windows)
    page.reload()
    start(page)
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#server")).to_have_text("Server not answering")
        expect(page.locator("#live-state")).to_have_text("No video is arriving", timeout=5000)  # not three windows
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    page.click("#live-stop")
    expect(page.locator("#live-start")).to_be_visible()


@pytest.mark.soak
def test_a_server_that_has_become_ready_is_no_longer_called_not_ready(page):
    refusal = json.dumps({"type": "error", "message": "No worker is ready: try again when /ready answers 200."})
    page.route_web_socket("**/v1/live", lambda socket: socket.on_message(lambda _: socket.send(refusal)))
    page.route("**/v1/status", lambda route: route.fulfill(json=route.fetch().json() | {"phase": "starting"}))
    page.reload()
    expect(page.locator("#server")).to_have_text("Starting")
    page.get_by_role("tab", name="Go live").click()
    page.set_input_files("#live-file", PICTURE)
    page.click("#live-start")
    expect(page.locator("#live-problem")).to_contain_text("not ready yet")
    page.unroute_all(behavior="wait")
    expect(page.locator("#server")).to_have_text("Ready")
    expect(page.locator("#live-problem")).to_be_empty()


@pytest.mark.soak
def test_a_stopping_server_warns_the_session_and_then_ends_it(page, server):
    start(page)
    server.process.terminate()
    try:
        expect(page.locator("#live-stopping")).to_have_text(
            "The server is stopping: this session has about 2 min left."
        )
        expect(page.locator("#server")).to_have_text("Stopping")
        say(page, "Good night.")
        expect(page.locator("#live-said .note")).to_have_text("said")
    finally:
        server.stop()
        server.start()
    expect(page.locator("#live-stopping")).to_be_hidden()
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
    expect(entry(page, job_id)).not_to_have_attribute("data-status", "completed")  # which is green
    expect(page.locator("#notes")).to_contain_text("when its page was closed")
