"""A proxy in the environment gets no request that is meant for this machine."""

import base64
from contextlib import closing

import pytest

from tests.app.server.test_webhook import cancelled_job, delivering
from tests.support.loopback import QuietHandler, local_server
from tests.support.server import speech_server
from tests.support.service import open_service
from warmtalk.client import Client
from warmtalk.speech import Voice, speak


def recording_server():
    asked = []

    class Handler(QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        do_POST = do_GET

    return local_server(Handler), asked


@pytest.fixture(autouse=True)
def _proxy(monkeypatch):
    server, asked = recording_server()
    with server as url:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", url)
        yield
    assert not asked


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_client(host):
    server, asked = recording_server()
    with server as url, Client(url.replace("127.0.0.1", host), "a-token") as client:
        client.status()
    assert asked == ["/v1/status"]


def test_a_speech_server(tmp_path):
    with speech_server() as server:
        speak("Hello.", tmp_path / "hello.wav", Voice(url=server.url))
    assert server.asked


def test_the_webhook(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMTALK_WEBHOOK_SECRET", f"whsec_{base64.b64encode(bytes(32)).decode()}")
    server, asked = recording_server()
    with server as url, closing(open_service(tmp_path, webhook=f"{url}/hook")) as service, delivering(service):
        cancelled_job(service)
    assert asked == ["/hook"]
