"""A real server with the tiny weights. These tests run in the frameworks' environment: `nox -s agents`."""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from support import PATIENCE

PROFILE = {"tiny": True, "model": "flashtalk", "sizes": ["16x16"], "window": 33, "server": {"live_preset": "fast"}}
TOKEN = "a-token-for-tests"


class Server:
    def __init__(self, url):
        self.url = url

    def request(self, method, path):
        with urlopen(Request(self.url + path, headers={"Authorization": f"Bearer {TOKEN}"}, method=method)) as answer:
            return json.load(answer)

    def sessions(self):
        return self.request("GET", "/v1/videos?status=unfinished")["data"]

    def cancel_session(self):
        (session,) = self.sessions()
        self.request("POST", f"/v1/videos/{session['id']}/cancel")

    def is_ready(self):
        try:
            return self.request("GET", "/ready")
        except HTTPError:
            return False


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture(scope="session")
def running_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "profile.yaml").write_text(json.dumps(PROFILE))
    command = [os.environ["WARMTALK_COMMAND"], "serve", "--profile", "profile.yaml", "--port", "0"]
    env = os.environ | {"WARMTALK_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": ""}
    with (
        (log := Path(folder, "log")).open("w") as output,
        subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            server = Server(wait_for(lambda: re.search(r"Serving on (\S+)\n", log.read_text()))[1])
            wait_for(server.is_ready)
            yield server
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setenv("WARMTALK_SERVER", running_server.url)
    monkeypatch.setenv("WARMTALK_TOKEN", TOKEN)
    yield running_server
    wait_for(lambda: not running_server.sessions())  # every adapter must free its slot
