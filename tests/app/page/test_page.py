"""The page of `warmtalk up` in Chromium, behind a proxy with another port and a path prefix.

The tests share one server and one browser. Each starts with an empty form, and leaves no job unfinished.
"""

import json
import re
import shutil
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    LOW_CONTRAST,
    add_file,
    chromium,
    entry,
    field,
    fill_form,
    generate,
    local_server,
    problem,
    proxy,
)
from tests.support.server import PICTURE, Server, speech
from warmtalk.config.settings import FORM_OPTIONS
from warmtalk.config.workspace import MULTI_ADAPTER

TOKEN = "a-token-for-tests"
MARKUP = "<b id=injected>${1 + 1} {{value}}"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


class SpeechServer(BaseHTTPRequestHandler):
    def do_POST(self):
        if "unspeakable" in json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]:
            return self.send_error(400)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(speech(1))


@pytest.fixture(scope="module")
def browser():
    with chromium() as context:
        yield context


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    with (
        local_server(SpeechServer) as speech_url,
        Server(tmp_path_factory.mktemp("page"), "up", TOKEN, speech={"url": speech_url}) as server,
        proxy(server.port) as server.page_url,
    ):
        yield server


@pytest.fixture
def page(browser, server):
    page, requested, errors = browser.new_page(), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept())
    if page.goto(server.page_url).status == 401:
        log_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("not this server's token")
        log_in(page, TOKEN)
    expect(page.locator("#generate")).to_be_visible()
    yield page
    browser.set_offline(False)
    page.evaluate("localStorage.clear()")
    page.close()
    for job in jobs(server):
        server.http.post(f"/v1/videos/{job['id']}/cancel")
    assert [url for url in requested if not url.startswith((server.page_url, f"{server.url}/", "blob:", "data:"))] == []
    assert not errors
    assert "Traceback" not in server.log


def log_in(page, token):
    page.fill("#token", token)
    page.get_by_role("button", name="Log in").click()


def jobs(server):
    return server.http.get("/v1/videos").json()["data"]


def test_a_first_visit_from_the_restore_to_a_download(page, server):
    expect(page.locator("#steps li").first).to_have_text("host")
    expect(page.locator("#stand-in")).to_be_visible()
    page.click("#generate")
    expect(problem(page, "source")).to_have_text("Add a picture, or a video to dub.")
    add_file(page, "source", "Zoë #1", PICTURE.read_bytes())
    expect(page.locator("#crop")).to_contain_text("at 32x32")
    add_file(page, "audio", "empty.wav", speech(1)[:44])
    expect(problem(page, "audio")).to_contain_text("empty.wav is")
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

    proof = page.request.get(page.get_by_role("link", name="Watch the proof").evaluate("link => link.href"))
    assert (proof.status, proof.headers["content-type"]) == (200, "video/mp4")


def test_a_wrong_value_is_explained_at_its_field_and_generate_goes_there(page, server):
    before = jobs(server)
    fill_form(page)
    assert [name for name in FORM_OPTIONS if not field(page, name).count()] == []
    page.get_by_text("Advanced settings").click()
    field(page, "size").click()
    expect(page.get_by_role("option")).to_contain_text(["Automatic", "32x32"])
    expect(page.get_by_role("option")).to_have_count(2)
    for name, value in {"first_window": "121", "seed": "abc", "steps": MARKUP}.items():
        field(page, name).fill(value)
    expect(problem(page, "steps")).to_have_text(f"“Steps” must be a whole number from 1 to 100, not {MARKUP!r}.")
    expect(problem(page, "first_window")).to_have_text("“First window” (121) must not be longer than the window (17).")
    expect(problem(page, "seed")).to_contain_text("“Seed” must be")
    expect(page.locator("#crop")).to_be_visible()
    expect(page.locator("#injected")).to_have_count(0)

    page.get_by_text("Advanced settings").click()
    page.click("#generate")
    expect(field(page, "seed")).to_be_focused()
    expect(problem(page, "seed")).to_be_in_viewport()
    expect(field(page, "seed")).to_have_attribute("aria-invalid", "true")
    for name in ("first_window", "seed", "steps"):
        field(page, name).fill("")
    field(page, "window").fill("5")  # no longer than the server's motion frames
    expect(problem(page, "window")).to_contain_text("“Motion frames” (5) must be fewer")
    field(page, "window").fill("")

    page.get_by_role("tab", name="Text to speak").click()
    field(page, "text").fill("?!")
    page.click("#generate")
    expect(problem(page, "text")).to_have_text("The text has no words to speak.")
    expect(field(page, "text")).to_be_focused()
    assert jobs(server) == before

    server.ready()
    field(page, "text").fill("Something unspeakable.")
    generate(page)
    expect(problem(page, "text")).to_contain_text("answered 400")
    field(page, "text").fill("Something else.")
    expect(problem(page, "text")).to_be_hidden()


def test_a_second_speaker_is_offered_only_with_the_adapter(page, server):
    expect(page.locator("#server")).to_contain_text("backend")
    expect(page.get_by_text("A second speaker", exact=True)).to_be_hidden()
    adapter = server.jobs.parent / "weights" / MULTI_ADAPTER
    adapter.parent.mkdir(parents=True, exist_ok=True)
    adapter.touch()  # no job is run with it
    try:
        page.get_by_text("A second speaker", exact=True).click()
        fill_form(page)
        add_file(page, "second_audio", "notes.txt", b"not a recording")
        field(page, "boxes").fill("0,0,9,9;0,0,9999,9999")
        expect(problem(page, "second_audio")).to_contain_text("notes.txt")
        expect(problem(page, "boxes")).to_contain_text("reaches outside")
        add_file(page, "second_audio", "reply.wav", speech(1))
        field(page, "boxes").fill("")
        page.get_by_label("In turn").check()
        expect(page.locator("#estimate")).to_contain_text("1.4 s of video")
        expect(page.locator("#crop .speakers b")).to_have_text(["1", "2"])
    finally:
        adapter.unlink()
    page.click("#generate")
    expect(problem(page, "second_audio")).to_contain_text("needs an adapter")


def test_the_form_and_the_panel_survive_a_network_drop_a_reload_and_a_restart(page, server, browser):
    def expect_the_form():
        expect(page.locator("#field-source .name")).to_have_text("webcam.jpg")
        expect(page.locator("#field-audio .name")).to_have_text("microphone.webm")
        expect(field(page, "text")).to_have_value("Typed while offline.")
        expect(field(page, "seed")).to_have_value(str(2**63 - 1))
        expect(page.get_by_label("Draft", exact=True)).to_be_checked()

    finished = server.ready().submit()
    server.ended(finished)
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
    expect(page.locator("#estimate")).to_have_text(re.compile(r"^\d"))

    with server.paused() as reaches:
        running = server.submit(windows=12)
        reaches(running, lambda job: job["windows_done"])
        entry(page, running).click()
        expect(page.locator("#timing")).to_contain_text("left")
        server.process.kill()
        server.process.wait()
    expect(page.locator("#state")).to_have_text("Waiting for the server")
    expect(page.locator("#timing")).not_to_contain_text("left")
    page.click("#cancel")
    expect(page.locator("#action-problem")).to_have_text("Not cancelled. The server does not answer.")
    entry(page, finished).click()
    page.click("#delete")
    expect(page.locator("#action-problem")).to_have_text("Not deleted. The server does not answer.")

    server.start()
    page.wait_for_function("player.readyState >= 2 && !player.hidden")  # opened while the server was down
    expect(page.locator("#action-problem")).to_be_hidden()
    server.http.post(f"/v1/videos/{running}/cancel")
    expect_the_form()
    job = server.job(generate(page))  # the restart emptied the uploads, so both files were sent again
    assert job["files"] == {"source": "webcam.jpg", "audio": "microphone.webm"}
    expect(page.locator("#brief")).to_have_text(f"32x32 · draft · seed {2**63 - 1}")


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


def test_use_these_settings_brings_files_and_text_and_leaves_the_size_automatic(page, server):
    server.ready()
    recorded = server.submit(files={"audio": ("take 2.wav", speech(2))}, size="48x32", apg="true", text_guidance=2)
    server.http.post(f"/v1/videos/{recorded}/cancel")
    spoken = server.submit(files={"audio": None}, text="Good morning.", prompt=MARKUP, seed=7)
    add_file(page, "source", "mine.png", PICTURE.read_bytes())

    entry(page, recorded).click()
    page.click("#reuse")
    expect(page.locator("#reused")).to_be_in_viewport()
    expect(page.locator("#field-audio .name")).to_have_text("take 2.wav")
    expect(page.locator("#estimate")).to_contain_text("1.2 s of video at 48x32")
    expect(field(page, "apg")).to_be_checked()
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#field-source .name")).to_have_text("mine.png")
    expect(field(page, "apg")).not_to_be_checked()

    entry(page, spoken).click()
    page.click("#reuse")
    expect(field(page, "text")).to_have_value("Good morning.")
    expect(field(page, "size")).to_have_value("Automatic")
    original = server.ended(spoken)
    again = server.job(generate(page))
    assert again["requested_settings"] == original["requested_settings"]
    assert (again["text"], again["files"]["source"]) == ("Good morning.", "face.png")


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


def test_a_phone_shows_everything_and_all_text_has_contrast(page, server):
    server.ended(server.ready().submit(seed=2**63 - 1))
    page.set_viewport_size({"width": 360, "height": 740})
    fill_form(page)
    page.get_by_text("Advanced settings").click()
    field(page, "seed").fill("abc")
    expect(problem(page, "seed")).to_be_visible()
    expect(page.locator(".entry .badge").first).to_have_text("Completed")

    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    date, words = (page.locator(f".entry {part}").first.bounding_box() for part in ("time", ".words"))
    assert date["x"] + date["width"] <= words["x"] + words["width"]
    for button in page.get_by_label("Clear").filter(visible=True).all():
        assert min(button.bounding_box()["width"], button.bounding_box()["height"]) >= 44
    page.add_style_tag(content="* { transition: none !important }")
    assert page.evaluate(LOW_CONTRAST) == []
    page.evaluate("document.body.classList.add('dark')")
    assert page.evaluate(LOW_CONTRAST) == []


def test_an_upload_that_is_broken_off_leaves_nothing(page, server, browser):
    scratch = server.jobs.resolve() / "scratch"

    def open_uploads():
        """A file that is being written may have no name yet."""
        found = []
        for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found += [descriptor] * descriptor.readlink().is_relative_to(scratch / "page")
        return found

    before = {path for path in scratch.rglob("*") if path.is_file()}
    page.goto(server.url)  # the proxy would gather the whole upload first
    network = browser.new_cdp_session(page)
    network.send("Network.enable")
    limits = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 100_000}
    expect(page.locator("#generate")).to_be_visible()
    network.send("Network.emulateNetworkConditions", limits)
    add_file(page, "source", "long.mp4", bytes(8_000_000))
    expect(page.locator("#field-source .size")).to_contain_text("Uploading")
    server.until(open_uploads, "the upload to begin")
    add_file(page, "audio", "notes.txt", b"not a recording")
    expect(problem(page, "audio")).to_contain_text("notes.txt")  # the rest of the form is checked meanwhile
    page.locator("#field-source").get_by_label("Clear").click()
    server.until(lambda: not open_uploads(), "the upload to be dropped")
    assert {path for path in scratch.rglob("*") if path.is_file()} == before
