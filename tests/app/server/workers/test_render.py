"""A cancellation reaches each part of a request that takes long for long audio."""

import threading
import time

import pytest

from app.server.workers.messages import EncodedWindow, RenderTask
from app.server.workers.render import render
from app.server.workers.samples import write_sample
from warmtalk import Settings
from warmtalk.config.geometry import Size
from warmtalk.request.request import Request

SIZE = Size(32, 32)


@pytest.fixture
def windows_made(tiny_pipeline, tmp_path):
    def windows_made(stopped):
        pipeline, reports, files = tiny_pipeline(), [], write_sample(tmp_path, SIZE, 17)
        settings = Settings(size=str(SIZE), steps=1, window=17, motion_frames=5).resolved(pipeline.profile, SIZE)
        render(pipeline, RenderTask(Request(files, settings=settings), settings), reports.append, stopped)
        return sum(isinstance(report, EncodedWindow) for report in reports)

    assert windows_made(lambda: False) == 1
    return windows_made


def test_a_cancellation_interrupts_reading_the_inputs(windows_made, monkeypatch):
    monkeypatch.setattr(
        "app.server.workers.render.read_request", lambda *_, **__: time.sleep(20) or pytest.fail("slept")
    )
    assert windows_made(lambda: True) == 0


def test_a_cancellation_interrupts_the_soundtrack_on_the_encoders_thread(windows_made):
    assert windows_made(lambda: threading.current_thread() is not threading.main_thread()) == 0
