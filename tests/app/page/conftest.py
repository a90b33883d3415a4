"""`warmtalk up` behind a proxy with another port and a path prefix, and a tab of Chromium that has logged in to it.

The tests share them: each starts with an empty form, and leaves no job unfinished.
"""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, chromium, log_in, proxy
from tests.support.loopback import QuietHandler, local_server
from tests.support.server import Server, speech

TOKEN = "a-token-for-tests"


class SpeechServer(QuietHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        if "unspeakable" in text:
            return self.send_error(400)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(speech(4 if "lengthy" in text else 1))


@pytest.fixture(scope="package")
def browser():
    with chromium() as context:
        yield context


@pytest.fixture(scope="package")
def server(tmp_path_factory, browser):
    with (
        local_server(SpeechServer) as speech_url,
        Server(tmp_path_factory.mktemp("page"), "up", TOKEN, speech={"url": speech_url, "voices": ["ben"]}) as server,
        proxy(server.port) as server.page_url,
    ):
        yield server


@pytest.fixture(scope="package")
def tab(browser, server):
    """Shared, since a new one takes four times as long to load Gradio."""
    browser.clear_cookies()  # a test with a server of its own may have logged in, and cookies ignore the port
    tab = browser.new_page()
    tab.on("dialog", lambda dialog: dialog.accept())
    assert tab.goto(server.page_url).status == 401
    log_in(tab, "wrong")
    expect(tab.get_by_role("alert")).to_contain_text("not this server's token")
    log_in(tab, TOKEN)
    expect(tab.locator("#generate")).to_be_visible()
    return tab


@pytest.fixture
def page(tab, browser, server):
    """The page with an empty form. It must ask nothing of another address, and raise no error."""
    requested, errors = [], []
    tab.on("request", lambda request: requested.append(request.url))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.goto(server.page_url)
    expect(tab.locator("#generate")).to_be_visible()
    yield tab
    browser.set_offline(False)
    tab.unroute_all(behavior="ignoreErrors")
    tab.set_viewport_size(DESKTOP)
    tab.emulate_media(color_scheme="light")
    tab.goto(f"{server.page_url}page/static/icon.svg")  # where no script stores the form again
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    for job in server.http.get("/v1/videos?status=unfinished").json()["data"]:
        server.cancel(job["id"])
    assert [url for url in requested if not url.startswith((server.page_url, "blob:", "data:"))] == []
    assert not errors
    assert "Traceback" not in server.log
