"""The page in a browser. The tests share one server: each starts with an empty form, and leaves no job unfinished."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import LOW_CONTRAST, PHONE, add_file, drag, entry, field, fill_form, generate, jobs, problem
from tests.support.server import PICTURE, speech
from warmtalk.config.models import MULTI_ADAPTER
from warmtalk.config.settings import FORM_OPTIONS

MARKUP = "<b id=injected>${1 + 1} {{value}}"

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


def test_a_wrong_value_is_explained_at_its_field_and_generate_goes_there(page, server):
    before = jobs(server)
    fill_form(page)
    assert {name for name in FORM_OPTIONS if not field(page, name).count()} == {"at"}
    page.get_by_text("Advanced settings").click()
    field(page, "size").click()
    expect(page.locator("[role=option]")).to_contain_text(["Automatic", "32x32"])
    expect(page.locator("[role=option]")).to_have_count(2)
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
    assert jobs(server) == before


def test_a_text_that_cannot_be_spoken_is_explained_at_its_field(page, server):
    before = jobs(server)
    add_file(page, "source", "face.png", PICTURE.read_bytes())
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

    page.get_by_text("Takes, later prompts").click()
    field(page, "prompt_at").fill("1 Waves.")  # near the estimate, and past the end once it is spoken
    generate(page)
    expect(problem(page, "prompt_at")).to_contain_text("The later prompt at 1 s is past the end")
    field(page, "prompt_at").fill("")
    expect(problem(page, "prompt_at")).to_be_hidden()


def test_a_second_speaker_is_offered_only_with_the_adapter(page, server):
    expect(page.locator("#server")).to_have_text("Ready")
    expect(page.get_by_text("A second speaker", exact=True)).to_be_hidden()
    adapter = server.jobs.parent / "weights" / MULTI_ADAPTER
    adapter.parent.mkdir(parents=True, exist_ok=True)
    adapter.touch()  # no job is run with it
    try:
        page.get_by_text("A second speaker", exact=True).click()
        fill_form(page)
        add_file(page, "second_audio", "notes.txt", b"not a recording")
        expect(problem(page, "second_audio")).to_contain_text("notes.txt")
        add_file(page, "second_audio", "reply.wav", speech(1))
        page.get_by_label("In turn").check()
        expect(page.locator("#estimate")).to_contain_text("1.4 s of video")

        frame = page.locator("#crop .frame")
        frame.click(position={"x": 3, "y": 3})  # which crops the second speaker away
        expect(problem(page, "source")).to_contain_text("drag the boxes onto the speakers")
        page.click("#recentre")
        expect(problem(page, "source")).to_be_hidden()
        drag(page, frame, (0.475, 0.95), (0.4, 0.5))  # the first box's corner
        expect(field(page, "boxes")).to_have_value(re.compile(r"^3,3,5\d,3\d;68,3,126,71$"))
        page.click("#swap")
        page.get_by_label("Speaker 1", exact=True).press("ArrowLeft")
        expect(field(page, "boxes")).to_have_value(re.compile(r"^63,3,121,71;3,3,"))
        page.click("#recentre")
    finally:
        adapter.unlink()
    page.click("#generate")
    expect(problem(page, "second_audio")).to_contain_text("needs an adapter")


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
    expect(field(page, "size")).to_have_value("48x32")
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


def test_what_is_pointed_at_reaches_the_takes_and_one_cancel_ends_them_all(page, server):
    fill_form(page)
    frame = page.locator("#crop .frame")
    drag(page, frame, (0.5, 0.5), (0.6, 0.5))
    expect(field(page, "focus")).to_have_value("0.60,0.50")
    add_file(page, "source", "other.png", PICTURE.read_bytes())
    expect(field(page, "focus")).to_have_value("")
    expect(frame).to_be_visible()
    drag(page, frame, (0.25, 0.5), (0.25, 0.5))  # a click
    page.wait_for_function("parseFloat(document.querySelector('#crop .kept').style.left) === 0")
    page.get_by_role("button", name="Portrait").click()
    page.get_by_role("button", name="1080p").click()
    expect(page.locator("#field-source .notes")).to_contain_text("cropped to fit 1080x1920")
    page.get_by_text("Takes, later prompts").click()
    for name, value in {"takes": "3", "prompt_at": "0 Waves.\n0.3 Nods."}.items():
        field(page, name).fill(value)
    add_file(page, "soundtrack", "mix.wav", speech(1))
    page.get_by_role("tab", name="Recording").press("ArrowRight")
    page.set_input_files("#script-file", {"name": "a.txt", "mimeType": "text/plain", "buffer": "Zoë".encode("utf-16")})
    expect(field(page, "text")).to_have_value("Zoë")
    field(page, "text").fill("Good morning.")
    page.locator("#field-voice select").first.select_option(label="Ben")
    expect(page.locator("#estimate")).to_contain_text("at 1080x1920, in 3 takes")
    page.reload()
    expect(page.locator("#field-voice select").first).to_have_value("ben")

    with server.ready().paused():
        job = server.job(generate(page))
        assert (job["size"], job["files"]["soundtrack"]) == ("1080x1920", "mix.wav")
        chosen = {"focus": "0.25,0.50", "voice": "ben", "prompt_at": ["0 Waves.", "0.3 Nods."]}
        assert job["settings"].items() >= chosen.items()
        page.get_by_role("button", name="Take 2").click()
        expect(page.locator("#state")).to_contain_text("Take 2 of 3")
        expect(page.locator(".entry .kind", has_text="3 takes")).to_have_count(1)
        page.get_by_role("button", name="Cancel all takes").click()
        expect(page.locator("#cancel")).to_be_hidden()
    takes = [(take["status"], take["filename"]) for take in map(server.job, job["takes"])]
    assert takes == [("cancelled", f"other-{number}.mp4") for number in (1, 2, 3)]


def test_no_picture_of_the_page_can_be_dropped_on_a_file_input(page, server):
    """Playwright's drags carry no files, where a real mouse's do. So the test is that nothing is dropped at all."""
    job_id = server.ready().submit()
    fill_form(page)
    page.evaluate("window.drops = 0, addEventListener('drop', () => drops++, true)")
    for picture in (
        page.locator("#crop .frame img"),
        entry(page, job_id).locator("img"),
        page.locator("img[src$=svg]"),
    ):
        expect(picture).not_to_have_js_property("naturalWidth", 0)
        picture.hover(position={"x": 3, "y": 3}, force=True)
        page.mouse.down()
        for x in (20, 30):  # a drag needs two moves
            page.locator("#crop .frame").hover(position={"x": x, "y": 20}, force=True)
        page.mouse.up()
    assert page.evaluate("drops") == 0
    expect(page.locator("#field-source .name")).to_have_text("face.png")

    from_outside = page.evaluate_handle("new DataTransfer()")
    from_outside.evaluate("transfer => void transfer.items.add(new File(['picture'], 'other.png'))")
    page.dispatch_event("#crop", "drop", {"dataTransfer": from_outside})
    expect(page.locator("#field-source .name")).to_have_text("other.png")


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


def test_logging_out_brings_the_login_form(page, server, browser):
    cookies = browser.cookies()
    page.get_by_role("button", name="Log out").click()
    expect(page.locator("#token")).to_be_visible()
    assert page.request.get(f"{server.page_url}v1/videos").status == 401
    browser.add_cookies(cookies)


def test_a_browser_is_told_to_check_that_its_scripts_are_current(server):
    assert server.http.get("/page/static/main.js").headers["cache-control"] == "no-cache"
