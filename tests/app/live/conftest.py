"""One real server with FlashTalk's tiny weights, for all the tests of live sessions."""

import pytest

from tests.support.live import FLASHTALK, streaming_speech_server
from tests.support.server import Server


@pytest.fixture(scope="package")
def speech_server():
    with streaming_speech_server() as server:
        yield server


@pytest.fixture(scope="package")
def running(tmp_path_factory, tiny_folder, speech_server):
    profile = FLASHTALK | {"weights": str(tiny_folder), "speech": {"url": speech_server.url}}
    profile |= {"limits": {"audio_minutes": 3}, "server": {"live_preset": "fast", "origins": ["https://studio.test"]}}
    with Server(tmp_path_factory.mktemp("live"), token="a-token-for-tests", **profile) as server:
        yield server


@pytest.fixture
def server(running):
    yield running.ready()
    running.until(lambda: not running.status()["unfinished"], "the worker to be free")
    assert "Traceback" not in running.log
