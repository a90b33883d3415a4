"""The crop, the speakers' boxes and the shapes, which are set with the mouse."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    add_file,
    drag,
    entry,
    field,
    fill_form,
    generate,
    problem,
    window_with_real_mouse,
)
from tests.support.server import PICTURE, speech
from warmtalk.config.models import MULTI_ADAPTER

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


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


@pytest.mark.soak
@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool on the PATH")
def test_a_real_mouse_on_the_dimmed_part_moves_the_crop_and_keeps_the_file(tab, browser, server):
    with window_with_real_mouse(browser) as (page, xdotool):
        page.goto(server.page_url)
        expect(page.locator("#generate")).to_be_visible()
        fill_form(page)
        corner = page.locator("#crop .frame").bounding_box()
        left, top = page.evaluate("[screenX + (outerWidth - innerWidth) / 2, screenY + outerHeight - innerHeight]")
        xdotool(f"mousemove {left + corner['x'] + 15:.0f} {top + corner['y'] + 30:.0f} sleep 0.3 mousedown 1")
        xdotool("sleep 0.2 mousemove_relative 5 0 " * 4 + "sleep 0.2 mouseup 1")
        expect(field(page, "focus")).to_have_value(re.compile(r"^0\.[5-7]\d,0\.50$"))
        expect(page.locator("#field-source .name")).to_have_text("face.png")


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
