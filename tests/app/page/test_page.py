"""The page of `warmtalk up` in Chromium, behind a proxy with another port and a path prefix."""

import http.client
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import PATIENCE, PICTURE, Server, speech

TOKEN = "a-token-for-tests"
MARKUP = "<b id=injected>${1 + 1} {{value}}"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


@contextmanager
def proxy(port):
    """Serves that port under /talk/, and tells it nothing about doing so."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/talk/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream, suppress(OSError):
                upstream.request(self.command, self.path.removeprefix("/talk"), body, headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                while chunk := response.read1():
                    self.wfile.write(chunk)
            return None

        do_POST = do_DELETE = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/talk/"
        server.shutdown()


@contextmanager
def browser_page():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        with closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)) as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 1000})
            page.set_default_timeout(1000 * PATIENCE)
            expect.set_options(timeout=1000 * PATIENCE)
            yield page


def upload(page, where, name, data, kind):
    page.set_input_files(f"{where} input[type=file]", {"name": name, "mimeType": kind, "buffer": data})


def generate(page):
    """Click, and return the id of the job that the page then shows."""
    before = page.get_attribute("#job", "data-id")
    page.click("#generate")
    expect(page.locator("#job")).not_to_have_attribute("data-id", before)
    expect(page.locator("#generate")).to_have_attribute("aria-busy", "false")
    return page.get_attribute("#job", "data-id")


def test_a_visit(tmp_path):
    with Server(tmp_path, "up", TOKEN) as server, proxy(server.port) as url, browser_page() as page:
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(url)
        for token in ("wrong", TOKEN):
            page.fill("#token", token)
            page.get_by_role("button", name="Log in").click()
            if token != TOKEN:
                expect(page.get_by_role("alert")).to_contain_text("not this server's token")

        # The page works while the restore runs.
        expect(page.locator("#steps li").first).to_have_text("host")
        expect(page.locator("#stand-in")).to_be_visible()
        page.click("#generate")
        expect(page.locator("#source-said")).to_have_text("Add a picture, or a video to dub.")
        upload(page, "#source", "face", PICTURE.read_bytes(), "application/octet-stream")
        expect(page.locator("#source-said")).to_contain_text("at 32x32")
        upload(page, "#audio", "empty.wav", speech(1)[:44], "audio/wav")
        expect(page.locator("#audio-said .problem")).to_contain_text("empty.wav is")
        page.locator("#audio").get_by_label("Clear").click()
        upload(page, "#audio", "misnamed #1.webm", speech(30), "video/webm")
        page.wait_for_function("document.querySelector('#audio-said audio')?.duration > 14")
        expect(page.locator("#audio-said audio")).to_be_visible()
        expect(page.locator("#summary")).to_contain_text("14.6 s of video at 32x32")
        assert page.evaluate("advanced.getBoundingClientRect().bottom <= submit.getBoundingClientRect().top")

        expect(page.locator("#server")).to_contain_text("backend")
        page.fill("#prompt textarea", MARKUP)
        page.get_by_label("Draft").check()
        expect(page.locator("#summary")).to_contain_text("made in about")
        with server.paused() as reaches:
            first = generate(page)
            reaches(first, lambda job: job["windows_done"] >= 8)
            page.wait_for_function("player.currentTime > 1.2 && player.webkitAudioDecodedByteCount > 0")  # two joins
            assert server.job(first)["status"] == "in_progress"
            assert page.evaluate("player.buffered.length") == 1
            expect(page.locator("#job-prompt")).to_have_text(MARKUP)

            page.get_by_label("Expressive").check()
            second = generate(page)
            page.click("#cancel")
            expect(page.locator("#state")).to_have_text("Cancelled")
            assert server.job(second)["status"] == "cancelled"

        page.reload()
        expect(page.locator(".entry")).to_have_count(2)
        page.click(f".entry[data-id={first}]")
        expect(page.locator("#brief")).to_have_text("32x32 · draft · seed 42")
        page.click("#reuse")
        expect(page.locator("#prompt textarea")).to_have_value(MARKUP)
        expect(page.get_by_label("Draft", exact=True)).to_be_checked()
        with page.expect_download() as download:
            page.click("#download")
        assert download.value.path().read_bytes() == server.video(first)

        page.get_by_text("Advanced settings").click()
        page.get_by_label("Size", exact=True).click()
        expect(page.get_by_role("option")).to_contain_text(["Automatic", "32x32"])
        expect(page.get_by_role("option")).to_have_count(2)
        page.get_by_label("Steps").fill(MARKUP)
        expect(page.locator("#summary")).to_have_text(f"steps should be a valid integer, not {MARKUP!r}.")
        expect(page.locator("#injected")).to_have_count(0)
        page.set_viewport_size({"width": 360, "height": 740})
        page.wait_for_function("document.documentElement.scrollWidth <= 360")

        assert [each for each in asked if not each.startswith((url, "blob:", "data:"))] == []
        assert not errors
        assert "Traceback" not in server.log
