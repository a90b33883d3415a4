"""A newcomer's way from an empty page to a download. That of a live session is in test_live_tab.py."""

import shutil

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import LOW_CONTRAST, Visitor, add_file, drag, entry, field, fill_form, generate, problem
from tests.support.server import PICTURE, pixels, speech

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]

PASTE = """([name, type]) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File(["content"], name, { type }));
  document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


@pytest.fixture
def clip(tmp_path):
    """Two shots of 96x64, of half a second each."""
    with av.open(path := tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 24, width=96, height=64)
        for shade in [20] * 12 + [150] * 12:
            picture = (shade + np.indices((64, 96, 3))[1]).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode(None))
    return path.read_bytes()


@pytest.mark.parametrize("way", Visitor.WAYS)
def test_animating_a_picture(page, server, way):
    visitor = Visitor(page, way)
    visitor.choose_file("Choose a file", "me.png", PICTURE.read_bytes(), page.get_by_role("group", name="Picture"))
    visitor.press("Text to speak", "tab")
    visitor.type("Text to speak", "Good morning.")
    visitor.press("Listen")
    page.wait_for_function("document.querySelector('#field-voice audio').currentTime > 0")
    expect(page.locator("#generate")).to_be_in_viewport(ratio=1)
    visitor.press("Generate")
    expect(page.locator("#job-text")).to_have_text("“Good morning.”")
    expect(page.locator("#state")).to_have_text("Done")
    download = visitor.download()
    assert (download.suggested_filename, pixels(download.path().read_bytes()).shape) == ("me.mp4", (17, 32, 32, 3))


@pytest.mark.parametrize("way", Visitor.WAYS)
def test_dubbing_a_video(page, server, clip, way):
    visitor = Visitor(page, way)
    visitor.press("Dub a video", "tab")
    visitor.choose_file("Choose a file", f"{way}.mp4", clip, page.get_by_role("group", name="Video", exact=True))
    visitor.choose_file("Choose a file", "new.wav", speech(1), page.get_by_role("group", name="Recording"))
    visitor.press("Only the face", "radio")
    expect(problem(page, "region")).to_contain_text("drag a box around the face")  # this server has no detector
    visitor.press("Mark the face")
    expect(page.locator("#shots li")).to_contain_text(["0.0 to 0.5 s", "0.5 to 1.0 s"])
    expect(page.locator("#shots .note")).to_have_text(["Will be dubbed"] * 2)
    expect(page.locator("#form-notes")).to_have_text("The first video of this kind may take longer.")
    expect(page.locator("#shapes")).to_be_hidden()
    assert page.evaluate(LOW_CONTRAST) == []
    visitor.press("Dub the video")
    expect(page.locator("#settings")).to_contain_text(f"{way}.mp4")
    expect(page.locator("#state")).to_have_text("Done")
    expect(page.locator(".entry .kind").first).to_have_text("Dub")
    expect(page.locator(".entry .title").first).to_have_text(f"{way}.mp4 + new.wav")
    expect(page.locator("#notes")).not_to_contain_text("may take longer")
    download = visitor.download()
    assert download.suggested_filename == f"{way}-dubbed.mp4"
    assert pixels(download.path().read_bytes()).shape == (24, 64, 96, 3)


def test_speech_that_outlasts_a_dub_is_refused_at_once_and_silence_is_not(page, server, clip):
    page.get_by_role("tab", name="Dub a video").click()
    add_file(page, "source", "clip.mp4", clip)
    page.get_by_label("Only the face").check()
    page.get_by_role("button", name="Mark the face").click()
    add_file(page, "audio", "long.wav", long := speech(4))
    expect(problem(page, "audio")).to_contain_text("The speech in long.wav lasts 2.12 s, and clip.mp4 only 1.00 s.")
    expect(page.locator("#field-audio .notes")).to_be_empty()
    expect(page.locator("#estimate")).to_be_empty()

    add_file(page, "audio", "pause.wav", long[: len(speech(1))].ljust(len(long), b"\0"))
    expect(page.locator("#field-audio .notes")).to_contain_text("the silence at its end is cut")
    assert server.ended(generate(page))["status"] == "completed"


def test_a_text_that_outlasted_a_dub_is_no_problem_for_the_whole_frame(page, server, clip):
    page.get_by_role("tab", name="Dub a video").click()
    add_file(page, "source", "clip.mp4", clip)
    page.get_by_label("Only the face").check()
    page.get_by_role("button", name="Mark the face").click()
    page.get_by_role("tab", name="Text to speak").click()
    field(page, "text").fill("Something lengthy.")
    generate(page)
    expect(problem(page, "text")).to_contain_text("shorten the speech")
    page.get_by_label("The whole frame").check()
    expect(problem(page, "text")).to_be_hidden()


def test_each_tab_takes_a_pasted_file_of_its_own_kind_and_names_it_so(page, server):
    def paste(*file):
        page.evaluate(PASTE, file)

    name = page.locator("#field-source .name")
    page.click("#generate")
    expect(page.locator("#to-correct")).to_have_text("To correct: Picture, Recording")
    page.get_by_role("tab", name="Dub a video").click()
    expect(page.locator("#to-correct")).to_have_text("To correct: Video, Recording")
    paste("clip.mp4", "video/mp4")
    paste("screenshot.png", "image/png")
    expect(name).to_have_text("clip.mp4")
    page.get_by_role("tab", name="Animate a picture").click()
    paste("screenshot.png", "image/png")
    expect(name).to_have_text("screenshot.png")


def test_the_sample_is_one_click_and_clearing_the_form_can_be_undone(page, server):
    page.get_by_role("button", name="Try a sample").click()
    expect(page.locator("#job-text")).to_contain_text("only a drawing")
    expect(page.locator("#state")).to_have_text("Done")
    page.get_by_text("Advanced settings").click()
    for part in ("#generate", "#player"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    page.get_by_role("button", name="Clear the form").click()
    expect(page.locator("#sample")).to_be_visible()
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#field-source .name")).to_have_text("sample.png")
    expect(page.locator("#estimate")).to_contain_text("of video")


def test_a_double_click_does_not_press_the_button_that_takes_the_first_ones_place(page, server):
    page.get_by_role("button", name="Try a sample").click()
    expect(page.locator("#job-text")).to_contain_text("only a drawing")
    page.locator("#clear-form").hover()
    page.mouse.down(click_count=2)  # the second half alone, so that the test does not race the first
    page.mouse.up(click_count=2)
    page.get_by_text("Advanced settings").click()
    expect(page.locator("#reused")).to_be_hidden()
    expect(page.locator("#field-source .name")).to_have_text("sample.png")


def test_no_control_is_shown_before_it_works(page, server):
    held = []
    page.route("**/main.js", lambda route: held.append(route))
    with page.expect_request("**/main.js"):
        page.reload()
    expect(page.get_by_role("heading", name="warmtalk")).to_be_visible()
    expect(page.get_by_role("tab")).to_have_count(0)
    held[0].continue_()
    page.get_by_role("tab", name="Dub a video").click()
    expect(page.locator("#generate")).to_have_text("Dub the video")


def test_a_dialogue_has_a_voice_for_each_speaker_and_a_text_has_subtitles(page, server):
    add_file(page, "source", "face.png", PICTURE.read_bytes())
    page.get_by_role("tab", name="Text to speak").click()
    field(page, "text").fill("(s1) Hello. (s2) Hi.")
    expect(page.get_by_role("combobox", name="Speaker 2").locator(":checked")).to_have_text("Ben")
    field(page, "text").fill("Good morning.")
    expect(page.get_by_role("combobox", name="Speaker 2")).to_be_hidden()
    page.get_by_text("Takes, later prompts").click()
    field(page, "subtitles").check()
    generate(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Subtitles").click()
    assert "Good morning." in download.value.path().read_text()


def test_a_video_is_taken_for_dubbing_and_each_mode_keeps_its_source(page, server, clip):
    name = page.locator("#field-source .name")
    add_file(page, "source", "face.png", PICTURE.read_bytes())
    page.get_by_role("button", name="Portrait").click()
    add_file(page, "source", "clip.mp4", clip)
    expect(page.get_by_role("tab", name="Dub a video")).to_have_attribute("aria-selected", "true")
    expect(page.get_by_role("button", name="Portrait")).to_have_attribute("aria-pressed", "false")
    page.get_by_label("Only the face").check()
    expect(page.locator("#add-box")).to_be_visible()
    drag(page, page.locator("#crop .frame"), (0.25, 0.25), (0.75, 0.75))
    expect(field(page, "boxes")).to_have_value("24,16,72,48")

    page.get_by_role("tab", name="Animate a picture").click()
    expect(name).to_be_hidden()
    fill_form(page)
    assert server.job(generate(page))["settings"].items() >= {"region": "frame", "boxes": None}.items()
    page.reload()
    expect(name).to_have_text("face.png")
    page.get_by_role("tab", name="Dub a video").click()
    expect(page.locator("#shots li")).to_have_count(2)
    dub = server.job(generate(page))
    assert (dub["files"]["source"], dub["settings"]["boxes"]) == ("clip.mp4", "24,16,72,48")

    page.get_by_role("tab", name="Animate a picture").click()
    entry(page, dub["id"]).click()
    page.click("#reuse")
    expect(name).to_have_text("clip.mp4")
    page.get_by_role("button", name="Undo").click()
    expect(name).to_have_text("face.png")


def test_a_shape_that_was_chosen_for_something_else_does_not_stop_the_dub_of_a_face(page, server, clip):
    portrait = page.get_by_role("button", name="Portrait")
    fill_form(page)
    portrait.click()
    page.get_by_role("tab", name="Dub a video").click()
    add_file(page, "source", "clip.mp4", clip)
    expect(portrait).to_have_attribute("aria-pressed", "false")
    page.get_by_role("button", name="Landscape").click()
    page.get_by_label("Only the face").check()
    page.get_by_role("button", name="Mark the face").click()
    assert server.job(generate(page))["size"] == "96x64"
    page.get_by_role("tab", name="Animate a picture").click()
    expect(portrait).to_have_attribute("aria-pressed", "true")


def test_nothing_plays_behind_the_live_tab(page, server):
    fill_form(page)
    recording = page.locator("#field-audio audio")
    with server.ready().paused():
        generate(page)
        recording.evaluate("audio => Object.assign(audio, { loop: true }).play()")
        page.get_by_role("tab", name="Go live").click()
        expect(recording).to_have_js_property("paused", True)
    page.wait_for_function("player.src.endsWith('content') && player.readyState >= 3")
    assert page.evaluate("player.paused && !player.played.length")


@pytest.mark.soak
def test_a_voice_that_comes_late_is_not_played_behind_the_live_tab(page, server):
    held, listen = [], page.locator("#field-voice .voice-picker").first
    page.route("**/page/voice?*", lambda route: held.append(route))
    page.get_by_role("tab", name="Text to speak").click()
    with page.expect_request("**/page/voice?*"):
        listen.get_by_role("button", name="Listen").click()
    page.get_by_role("tab", name="Go live").click()
    held[0].continue_()
    expect(listen.locator("button")).to_have_attribute("aria-busy", "false")
    assert listen.locator("audio").evaluate("audio => audio.src && audio.paused && !audio.played.length")


@pytest.mark.soak
def test_a_voice_that_is_stopped_as_it_begins_shows_no_error(page, server):
    listen = page.locator("#field-voice .voice-picker").first
    listen.locator("audio").evaluate("audio => { audio.onplay = () => document.getElementById('mode-live').click() }")
    page.get_by_role("tab", name="Text to speak").click()
    listen.get_by_role("button", name="Listen").click()
    expect(page.locator("#live")).to_be_visible()
    expect(listen.locator("button")).to_have_attribute("aria-busy", "false")
    expect(listen.locator("audio")).to_have_js_property("paused", True)
    expect(listen.locator(".failure")).to_be_empty()


@pytest.mark.soak
def test_the_live_voice_survives_a_reload_until_it_is_cleared(page, server):
    voice = page.get_by_role("combobox", name="Voice for typed text")
    page.get_by_role("tab", name="Go live").click()
    voice.select_option(label="Ben")
    page.reload()
    expect(voice).to_have_value("ben")
    page.click("#live-clear")
    page.reload()
    expect(voice).to_have_value("")
