"""A sentence in each of the server's voices, to hear before choosing one."""

import io
import threading
import wave
from contextlib import closing
from functools import cache

from app.server.workers.tts_process import TtsProcess
from warmtalk.speech import Voice

SENTENCE = "Hello. This is how I sound."
SAMPLE_RATE = 24_000

_one_at_a_time = threading.Lock()  # each loads a voice in a process of its own


def voice_sample(voice: Voice) -> bytes:
    """A WAV."""
    with _one_at_a_time:
        return _speak(voice)


@cache
def _speak(voice: Voice) -> bytes:
    with closing(TtsProcess(voice, SAMPLE_RATE)) as process:
        samples = b"".join(process.speak(SENTENCE, interrupted=lambda: False))
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples)
    return data.getvalue()
