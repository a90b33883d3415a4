"""Windows are encoded beside the pipeline, in order, and a failure on either side stops both."""

import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from warmtalk.pipeline.generation import MAX_PENDING_WINDOWS, encode_windows

ENCODER = SimpleNamespace(encode=lambda frames, last: (frames, last))


def windows(count):
    for index in range(count):
        yield SimpleNamespace(frames=index, window_state=None if index == count - 1 else object())


def test_the_pipeline_waits_only_when_the_encoder_is_far_behind():
    far_ahead, delivered, ahead = threading.Event(), [], []

    def pipeline():
        for window in windows(10):
            ahead.append(window.frames - len(delivered))
            if window.frames == MAX_PENDING_WINDOWS:
                far_ahead.set()
            yield window

    def on_fragment(window, fragment, seconds):
        assert far_ahead.wait(60)
        delivered.append(fragment)

    encode_windows(pipeline(), ENCODER, on_fragment)
    assert delivered == [(index, index == 9) for index in range(10)]
    assert max(ahead) == MAX_PENDING_WINDOWS


def test_finished_windows_are_delivered_when_the_pipeline_fails():
    failed, delivered = threading.Event(), []

    def pipeline():
        yield from windows(2)
        failed.set()
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        encode_windows(pipeline(), ENCODER, lambda window, *_: failed.wait(60) and delivered.append(window.frames))
    assert delivered == [0, 1]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("warmtalk-encoder")]


@pytest.mark.parametrize("count", [2, 100])
def test_nothing_follows_a_fragment_that_failed(count):
    remaining, delivered = windows(count), []

    def on_fragment(window, *_):
        if window.frames == 1:
            raise OSError("disk full")
        delivered.append(window.frames)

    with pytest.raises(OSError, match="disk full"):
        encode_windows(remaining, ENCODER, on_fragment)
    assert delivered == [0]
    assert len(list(remaining)) >= count - 2 - MAX_PENDING_WINDOWS
