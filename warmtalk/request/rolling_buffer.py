"""What a window hears when the audio is streamed: the last seconds of speech, and nothing that comes after it."""

import numpy as np

from warmtalk.config.settings import SAMPLES_PER_FRAME
from warmtalk.config.windows import WindowSpec

BUFFER_FRAMES = 200  # 8 s, as FlashTalk was trained


def with_speech(window_spec: WindowSpec, heard: np.ndarray) -> WindowSpec:
    """`heard` is the speech up to the window's end. Silence goes before it, and its loudness is set afresh."""
    from warmtalk.media.read.recording import normalize_loudness  # not at the top, as in `read_request`

    buffer = np.zeros(buffer_samples(window_spec.length), np.float32)
    recent = heard[-len(buffer) :]
    buffer[len(buffer) - len(recent) :] = recent
    normalize_loudness(buffer)
    return window_spec._replace(speech=buffer)


def with_recorded_speech(window_spec: WindowSpec, recording: np.ndarray) -> WindowSpec:
    end = (window_spec.start + window_spec.length) * SAMPLES_PER_FRAME
    heard = recording[max(0, end - buffer_samples(window_spec.length)) : end]
    return with_speech(window_spec, np.pad(heard, (0, max(0, end - len(recording)))))


def buffer_samples(window: int) -> int:
    return max(BUFFER_FRAMES, window + 2) * SAMPLES_PER_FRAME  # a frame also hears the two before it
