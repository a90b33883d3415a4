"""A live session, with no worker and no socket."""

from contextlib import closing
from queue import SimpleQueue
from unittest.mock import Mock

from app.server import session as session_module
from app.server.config import ServerConfig
from app.server.service import Service
from app.server.session import Session, SessionEnded, SessionError, SessionOptions
from tests.support.server import PICTURE
from warmtalk import Profile, Settings
from warmtalk.speech import Voice


def test_the_client_hears_of_the_end_though_the_recording_cannot_be_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(session_module, "finish_session", Mock(side_effect=IndexError("no video stream")))
    events = SimpleQueue()
    with closing(Service(Profile(tiny=True, workspace=tmp_path), ServerConfig(), Voice())) as service:
        service.status.set_ready("CPU")
        session = Session(service, events.put)
        session.open(PICTURE.read_bytes(), Settings(), SessionOptions(16_000, True, "frames", True, None))
        session.stop()
        assert events.get(timeout=60) == SessionError("generation_failed", "The recording failed: no video stream")
        assert events.get(timeout=60) == SessionEnded(None)
        assert service.queue.store.get(session.job.id).status == "failed" and service.live_slots() == 1
