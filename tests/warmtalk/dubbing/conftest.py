import numpy as np
import pytest

import warmtalk
from tests.support.dubbing import detect_drawn
from tests.support.media_samples import voice, write_audio
from warmtalk.dubbing import detector
from warmtalk.media.planes import planes_of
from warmtalk.media.write.clip_encoder import ClipEncoder


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """With a detector of drawn faces."""
    monkeypatch.setattr(detector, "_load", lambda *_: detect_drawn)
    (tmp_path / "detector").touch()
    return warmtalk.Profile(tiny=True, workspace=tmp_path, face_detector=tmp_path / "detector")


@pytest.fixture
def read(profile, tmp_path):
    """`read(source, **settings)`: the inputs of a dub, by default with a short voice."""

    def read(source, audio=None, continue_from=None, **settings):
        audio = audio or write_audio(tmp_path / "voice.wav", voice(0.3))
        settings = warmtalk.Settings(**{"region": "face"} | settings)
        return warmtalk.read_inputs(source, audio, settings, profile, continue_from=continue_from)

    return read


@pytest.fixture
def encoded(monkeypatch):
    """The planes of every frame that is handed to the encoder."""
    handed, encode_frames = [], ClipEncoder.encode_frames

    def record(frame):
        handed.append([*map(np.copy, planes_of(frame))])
        return frame

    monkeypatch.setattr(ClipEncoder, "encode_frames", lambda it, frames, n: encode_frames(it, map(record, frames), n))
    return handed
