"""Chromium, a proxy before the server, and the steps of a visit to the page."""

import http.client
import os
import shutil
import subprocess
from contextlib import closing, contextmanager, suppress

from playwright.sync_api import expect, sync_playwright

from tests.support.loopback import QuietHandler, local_server
from tests.support.server import PICTURE, speech

TIMEOUT = 60_000  # milliseconds, for a busy machine
DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 740}
MARKUP = "<b id=injected>${1 + 1} {{value}}"
REMOTE_HOST = "rented.test"  # loopback by a name that Chromium does not trust, so it is no secure context
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {REMOTE_HOST} 127.0.0.1",
    "--use-fake-device-for-media-stream",  # a microphone that beeps, and a webcam with a test picture
    "--use-fake-ui-for-media-stream",
)

# Each visible text whose contrast with what lies behind it is under WCAG's 4.5:1. A canvas blends the backgrounds.
LOW_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (color) => {
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) =>
    node ? (behind(node.parentElement), paint(getComputedStyle(node).backgroundColor)) : paint("white");
  return [...document.querySelectorAll(".gradio-container *:not(option)")].flatMap((node) => {
    const ownText = [...node.childNodes].find((child) => child instanceof Text && child.data.trim());
    const text = node.placeholder || ownText?.data;
    if (!text || !node.checkVisibility({ visibilityProperty: true })) return [];
    const pair = [behind(node), paint(getComputedStyle(node, node.placeholder ? "::placeholder" : null).color)];
    const ratio = Math.max(...pair) / Math.min(...pair);
    return ratio < 4.5 ? [[text, ratio]] : [];
  });
}"""


@contextmanager
def chromium():
    expect.set_options(timeout=TIMEOUT)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)) as browser,
    ):
        context = browser.new_context(viewport=DESKTOP)
        context.set_default_timeout(TIMEOUT)
        yield context


@contextmanager
def window_with_real_mouse(context):
    """A page on an X display of its own, with that context's cookies, and a function that runs xdotool there."""
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-screen", "0", "1280x800x24"], stdout=subprocess.PIPE) as xvfb:
        try:
            env = os.environ | {"DISPLAY": f":{int(xvfb.stdout.readline())}"}
            options = {"executable_path": shutil.which("chromium"), "args": FLAGS, "headless": False, "env": env}
            with closing(context.browser.browser_type.launch(**options)) as browser:
                page = browser.new_page(no_viewport=True, storage_state={"cookies": context.cookies()})
                yield page, lambda command: subprocess.run(["xdotool", *command.split()], env=env, check=True)
        finally:
            xvfb.terminate()


@contextmanager
def proxy(port):
    """Serves that port under /talk/, and tells it nothing about doing so."""

    class Handler(QuietHandler):
        def do_GET(self):
            if not self.path.startswith("/talk/"):
                return self.send_error(404)
            body = self.read_body() if "content-length" in self.headers else None
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                try:
                    upstream.request(self.command, self.path.removeprefix("/talk"), body, headers)
                    response = upstream.getresponse()
                except OSError:
                    with suppress(OSError):
                        self.send_error(502)
                    return None
                with suppress(OSError, http.client.IncompleteRead):
                    self.send_response_only(response.status)
                    for name, value in response.getheaders():
                        if name.lower() != "transfer-encoding":
                            self.send_header(name, value)
                    self.end_headers()
                    while chunk := response.read1():
                        self.wfile.write(chunk)
            return None

        do_POST = do_PUT = do_DELETE = do_GET

        def read_body(self):
            left = int(self.headers["content-length"])
            while left:
                if not (chunk := self.rfile.read1(left)):
                    raise ConnectionAbortedError
                left -= len(chunk)
                yield chunk

    with local_server(Handler) as url:
        yield f"{url}/talk/"


def add_file(page, role, name, data):
    page.set_input_files(f"#field-{role} input", {"name": name, "mimeType": "application/octet-stream", "buffer": data})


def fill_form(page, windows=1):
    add_file(page, "source", "face.png", PICTURE.read_bytes())
    add_file(page, "audio", "speech.wav", speech(windows))
    expect(page.locator("#estimate")).to_contain_text("of video")


def field(page, name):
    return page.locator(f"#field-{name}").locator("input:not([type=file]), textarea, select")


def problem(page, name):
    return page.locator(f"#field-{name} .problem")


def generate(page):
    """Click, and return the id of the job that the page then shows."""
    expect(page.locator("#server")).not_to_have_text("Connecting")
    before = page.get_attribute("#job", "data-id")
    page.click("#generate")
    expect(page.locator("#job")).not_to_have_attribute("data-id", before)
    return page.get_attribute("#job", "data-id")


def jobs(server):
    return server.http.get("/v1/videos?limit=1000").json()["data"]


def log_in(page, token):
    page.fill("#token", token)
    page.get_by_role("button", name="Log in").click()


def drag(page, within, start, end):
    """Between two points, in fractions of that element."""
    within.evaluate("node => node.scrollIntoView({ block: 'center' })")
    box = within.bounding_box()
    (x1, y1), (x2, y2) = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    page.mouse.move(x1, y1)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=3)
    page.mouse.up()


class Visitor:
    """Someone who finds things by their names: with the mouse, on a desktop or a phone, or by "keyboard" alone."""

    WAYS = ("desktop", "phone", "keyboard")

    def __init__(self, page, way):
        self.page, self.by_keyboard = page, way == "keyboard"
        page.set_viewport_size(PHONE if way == "phone" else DESKTOP)

    def press(self, name, role="button", within=None):
        control = (within or self.page).get_by_role(role, name=name, exact=True)
        if not self.by_keyboard:
            return control.click()
        expect(control).to_be_enabled()
        if role in ("tab", "radio"):  # of a group, only the chosen one is a stop for Tab
            self._move_to(control.locator("xpath=ancestor::*[@role='tablist' or self::fieldset][1]"), "Tab")
        self._move_to(control, "ArrowRight" if role in ("tab", "radio") else "Tab")
        key = {"button": "Enter", "link": "Enter", "radio": "Space"}.get(role)
        return self.page.keyboard.press(key) if key else None

    def type(self, name, text):
        self.press(name, "textbox")
        self.page.keyboard.type(text)

    def choose_file(self, button, name, data, within=None):
        with self.page.expect_file_chooser() as chooser:
            self.press(button, within=within)
        chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})

    def download(self, name="Download"):
        with self.page.expect_download() as download:
            self.press(name, "link")
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return download.value

    def _move_to(self, target, key):
        for _ in range(120):
            if target.evaluate("node => node.contains(document.activeElement)"):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"{key} does not reach {target}")


def entry(page, job_id):
    return page.locator(f".entry[data-id={job_id}]")
