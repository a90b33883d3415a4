"""The form's fields: what is wrong is said where it is, and a job's settings come back into them."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, add_file, entry, field, fill_form, generate, jobs, problem
from tests.support.server import PICTURE, speech
from warmtalk.config.settings import FORM_OPTIONS

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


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


def test_a_dropdowns_problem_is_not_covered_by_the_next_field(page):
    page.get_by_text("Advanced settings").click()
    field(page, "size").fill("wide")
    field(page, "size").press("Enter")
    field(page, "seed").focus()
    expect(problem(page, "size")).to_contain_text("wide")
    message, below = problem(page, "size").bounding_box(), page.locator("#field-seed").bounding_box()
    assert message["y"] + message["height"] <= below["y"]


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
    expect(problem(page, "text")).to_contain_text("The speech server answered 400.")
    field(page, "text").fill("Something else.")
    expect(problem(page, "text")).to_be_hidden()

    page.get_by_text("Takes, later prompts").click()
    field(page, "prompt_at").fill("1 Waves.")  # near the estimate, and past the end once it is spoken
    generate(page)
    expect(problem(page, "prompt_at")).to_contain_text("The later prompt at 1 s is past the end")
    field(page, "prompt_at").fill("")
    expect(problem(page, "prompt_at")).to_be_hidden()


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
