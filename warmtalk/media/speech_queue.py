"""Speech that arrives in pieces of any length, cut into one chunk for each window."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.errors import InputError
from warmtalk.media.read.audio import Samples
from warmtalk.media.read.recording import MAX_PEAK

SAMPLE_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)  # those that AAC has
JITTER_FRAMES = 5  # speech that is still arriving is held back by this much, so that a late piece leaves no gap
MAX_PIECES = 2**20  # that may wait, however short: an hour in pieces of 5 ms has fewer

# A WAV header anywhere, and another format's at the start of a piece.
_FILE_HEADER = re.compile(
    rb"(?P<WAV>(?:RIFF|RF64)....WAVE)|(?P<Ogg>\AOggS\0)|(?P<FLAC>\AfLaC[\0\x80])|(?P<MP3>\AID3[\2-\4]\0)"
    rb"|(?P<WebM>\A\x1a\x45\xdf\xa3)|(?P<MP4>\A\0\0..ftyp)",
    re.S,
)
_HEADER_BYTES = 12


class TooMuchSpeechError(InputError):
    pass


def check_sample_rate(sample_rate: int) -> None:
    if sample_rate not in SAMPLE_RATES:
        rates = ", ".join(map(str, SAMPLE_RATES))
        raise InputError(f"sample_rate must be one of {rates}, not {sample_rate!r:.40}.", "sample_rate")


class PcmUtterance:
    """One utterance's 16-bit PCM, which may be cut anywhere. The next takes a new one, so no stray byte shifts it."""

    def __init__(self) -> None:
        self._half_sample = self._tail = b""

    def whole_samples(self, piece: bytes) -> bytes:
        """Raises `InputError` for an audio file, whose header would be played as a click, or all of it as noise."""
        if header := _FILE_HEADER.search(piece) or _FILE_HEADER.search(self._tail + piece[:_HEADER_BYTES]):
            raise InputError(
                f"The speech has a file header ({header.lastgroup}): send bare 16-bit mono PCM samples.", "audio"
            )
        self._tail = (self._tail + piece[-_HEADER_BYTES:])[-_HEADER_BYTES:]
        data = self._half_sample + piece
        whole = len(data) // 2 * 2
        self._half_sample = data[whole:]
        return data[:whole]


class SpeechChunk(NamedTuple):
    speech: Samples  # at 16 kHz, for the model: always a whole window's
    sound: Samples  # at the caller's rate, for the soundtrack
    frames: int  # fewer than a window's only at the end
    last: bool  # an end that comes after a chunk was taken cannot be marked on it
    speech_seconds: float  # of the caller's speech, up to and including this chunk


class SpeechQueue:
    """Any thread may feed it, while one iterates over it.

    With `idle`, iteration keeps to the clock, and gives silence while no speech waits. Without, it waits for speech.
    """

    def __init__(self, sample_rate: int, frames_per_chunk: int, idle: bool, max_minutes: float) -> None:
        check_sample_rate(sample_rate)
        self._rate, self._frames, self._idle, self._max_minutes = int(sample_rate), frames_per_chunk, idle, max_minutes
        self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1, quality="HQ")
        self._changed = threading.Condition()
        self._pieces: deque[NDArray | None] = deque()  # as they were fed; None is a flush
        self._ended = self._mid_utterance = False
        self._last_fed, self._spoken, self._waiting = -math.inf, 0, 0
        self._utterance = PcmUtterance()
        self.interrupt()

    def feed(self, samples: bytes | NDArray) -> None:
        with self._changed:
            if self._ended:
                raise InputError("The session has ended, and takes no more speech.", "audio")
            is_bytes = isinstance(samples, bytes | bytearray | memoryview)
            piece = bytes(samples) if is_bytes else _checked(np.asarray(samples))
            length = len(piece) // 2 if is_bytes else len(piece)
            if self._waiting + length > self._max_minutes * 60 * self._rate or len(self._pieces) > MAX_PIECES:
                limit = f"{self._max_minutes:g} minutes, in at most {MAX_PIECES:,} pieces"
                raise TooMuchSpeechError(f"Too much speech is waiting: the limit is {limit}.", "audio")
            if isinstance(piece, bytes):
                array = np.frombuffer(self._utterance.whole_samples(piece), "<i2")
            else:
                array, self._utterance = piece, PcmUtterance()
                if piece.dtype == np.int16:  # np.frombuffer makes one of a file's bytes too
                    self._utterance.whole_samples(piece.tobytes())
            if len(array):
                self._pieces += (array[start : start + self._rate] for start in range(0, len(array), self._rate))
                self._waiting += len(array)
                self._last_fed = time.monotonic()
                self._changed.notify()

    def flush(self) -> None:
        with self._changed:
            if not self._pieces or self._pieces[-1] is not None:
                self._pieces.append(None)
            self._utterance = PcmUtterance()
            self._changed.notify()

    def interrupt(self) -> None:
        with self._changed:
            self._pieces.clear()
            self._utterance = PcmUtterance()
            self._resampler.clear()
            # The next chunk is staged at both rates: silence, then this many samples of the caller's, then silence.
            self._sound = self._speech = np.zeros(0, np.float32)
            self._lead = self._staged = self._waiting = 0
            self._mid_utterance = False

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def __iter__(self) -> Iterator[SpeechChunk]:
        seconds, due = self._frames / FPS, time.monotonic()
        while True:
            with self._changed:
                if self._idle:
                    self._changed.wait_for(lambda: self._ended, due - time.monotonic())
                while not self._stage():
                    self._changed.wait()
                chunk = self._take()
            if chunk.frames:
                yield chunk
            if chunk.last:
                return
            due = max(due + seconds, time.monotonic())  # lost time is not made up, which would run ahead of the player

    def _stage(self) -> bool:
        """Resample what the next chunk needs. False if it has to wait for more."""
        needed = self._frames * SAMPLES_PER_FRAME
        while len(self._speech) < needed and self._pieces:
            if (piece := self._pieces.popleft()) is None:
                self._pad_to_chunks(at_least=0)
            else:
                self._append(np.divide(piece, 2**15 if piece.dtype.kind == "i" else 1, dtype=np.float32))
        if len(self._speech) >= needed:
            return True
        if self._ended:
            self._drain_resampler()
        elif self._idle and (self._mid_utterance or time.monotonic() - self._last_fed > JITTER_FRAMES / FPS):
            self._pad_to_chunks(at_least=1)
        elif self._idle:
            self._delay_utterance()
        return self._ended or self._idle

    def _append(self, sound: Samples) -> None:
        speech = sound if self._rate == SAMPLE_RATE else self._resampler.resample_chunk(sound)
        self._sound, self._speech = np.concatenate([self._sound, sound]), np.concatenate([self._speech, speech])
        self._staged += len(sound)

    def _drain_resampler(self) -> None:
        rest = self._resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        self._speech = np.concatenate([self._speech, rest])
        self._resampler.clear()

    def _pad_to_chunks(self, at_least: int) -> None:
        self._drain_resampler()
        frames = self._frames * max(at_least, math.ceil(len(self._sound) * FPS / self._rate / self._frames))
        self._sound = _padded(self._sound, frames * self._rate // FPS)
        self._speech = _padded(self._speech, frames * SAMPLES_PER_FRAME)

    def _delay_utterance(self) -> None:
        """Speech has begun to arrive, as from a microphone. Silence goes before it, so that it runs on with no gap."""
        frames = self._frames - max(0, len(self._speech) // SAMPLES_PER_FRAME - JITTER_FRAMES)
        self._lead = frames * self._rate // FPS
        self._sound = np.pad(self._sound, (self._lead, 0))
        self._speech = np.pad(self._speech, (frames * SAMPLES_PER_FRAME, 0))

    def _take(self) -> SpeechChunk:
        sound_length, speech_length = self._frames * self._rate // FPS, self._frames * SAMPLES_PER_FRAME
        frames = min(self._frames, len(self._speech) // SAMPLES_PER_FRAME)
        last = self._ended and len(self._speech) < speech_length  # a whole chunk may leave some in the resampler
        speech, self._speech = _padded(self._speech, speech_length), self._speech[speech_length:]
        sound, self._sound = self._sound[:sound_length], self._sound[sound_length:]
        taken = min(self._staged, sound_length - self._lead)
        self._mid_utterance = self._lead + taken == sound_length and taken > 0
        self._lead, self._staged, self._waiting = 0, self._staged - taken, self._waiting - taken
        self._spoken += taken
        return SpeechChunk(speech, sound, frames, last, self._spoken / self._rate)


def _checked(samples: NDArray) -> NDArray:
    if samples.ndim != 1 or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
        raise InputError(
            f"Speech must be one channel of int16 or floats, not {samples.dtype} {samples.shape}.", "audio"
        )
    if samples.dtype.kind == "f" and not (np.abs(samples) <= MAX_PEAK).all():
        raise InputError("Speech in floats must lie from -1 to 1, with no NaN.", "audio")
    return samples.copy()  # an audio callback reuses its buffer


def _padded(samples: Samples, length: int) -> Samples:
    return np.pad(samples[:length], (0, max(0, length - len(samples))))
