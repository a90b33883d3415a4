"""A real server with the tiny weights. These tests run in the frameworks' environment: `nox -s agents`."""

import json
import os
import re
import subprocess
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from support import PATIENCE, wait_for

PROFILE = {"tiny": True, "model": "flashtalk", "sizes": ["16x16"], "window": 33, "server": {"live_preset": "fast"}}
TOKEN = "a-token-for-tests"


class Server:
    def __init__(self, folder):
        self.folder, self.log, self.process = folder, folder / "log", None
        (folder / "profile.yaml").write_text(json.dumps(PROFILE))

    def start(self):
        command = [os.environ["WARMTALK_COMMAND"], "serve", "--profile", "profile.yaml", "--port", "0"]
        env = os.environ | {"WARMTALK_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        self.url = wait_for(lambda: re.search(r"Serving on (\S+)\n", self.log.read_text()))[1]
        wait_for(self.is_ready)

    def is_running(self):
        return self.process is not None and self.process.poll() is None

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


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    yield server
    if server.is_running():
        server.process.terminate()
        server.process.wait(PATIENCE)


@pytest.fixture
def server(shared_server, monkeypatch):
    """A test may stop it."""
    server = shared_server
    if not server.is_running():
        server.start()
    monkeypatch.setenv("WARMTALK_SERVER", server.url)
    monkeypatch.setenv("WARMTALK_TOKEN", TOKEN)
    yield server
    wait_for(lambda: not server.is_running() or not server.sessions())  # every adapter must free its slot
    assert "Traceback" not in server.log.read_text()
