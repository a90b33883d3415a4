"""Speech that arrives in pieces of any length, cut into one chunk for each window."""

import math
import re
from collections import deque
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

# A WAV header counts anywhere in a piece, and another format's at its start. The search holds the GIL while frames are
# due, so its pattern starts with a literal: that is fifty times faster.
_WAV_HEADER = re.compile(rb"WAVE(?P<WAV>(?<=(?:RIFF|RF64)....WAVE))", re.S)
_OTHER_HEADER = re.compile(
    rb"(?P<Ogg>OggS\0)|(?P<FLAC>fLaC[\0\x80])|(?P<MP3>ID3[\2-\4]\0)|(?P<WebM>\x1a\x45\xdf\xa3)|(?P<MP4>\0\0..ftyp)",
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
        if header := _file_header(piece) or _file_header(self._tail + piece[:_HEADER_BYTES]):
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
    spoken: range  # the samples of `sound` that the caller fed; the rest are silence


class SpeechQueue:
    """It neither waits nor reads a clock: its owner says what time it is, and when to take a chunk."""

    def __init__(self, sample_rate: int, frames_per_chunk: int, max_minutes: float) -> None:
        check_sample_rate(sample_rate)
        self._rate, self._frames, self._max_minutes = int(sample_rate), frames_per_chunk, max_minutes
        self._sound_length = frames_per_chunk * self._rate // FPS
        self._speech_length = frames_per_chunk * SAMPLES_PER_FRAME
        self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1, quality="HQ")
        self._pieces: deque[NDArray | None] = deque()  # as they were fed; None is a flush
        self._first_fed = self._last_fed = -math.inf  # of the speech that waits
        self._utterance = PcmUtterance()
        self.ended, self.waiting = False, 0  # samples that have been fed, and not taken
        self.clear()

    def feed(self, samples: bytes | NDArray, now: float) -> int:
        """Returns how many samples that was."""
        if self.ended:
            raise InputError("The session has ended, and takes no more speech.", "audio")
        is_bytes = isinstance(samples, bytes | bytearray | memoryview)
        piece = bytes(samples) if is_bytes else _checked(np.asarray(samples))
        length = len(piece) // 2 if is_bytes else len(piece)
        if self.waiting + length > self._max_minutes * 60 * self._rate or len(self._pieces) > MAX_PIECES:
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
            self._first_fed, self._last_fed = self._first_fed if self.waiting else now, now
            self.waiting += len(array)
        return len(array)

    def flush(self) -> None:
        if not self._pieces or self._pieces[-1] is not None:
            self._pieces.append(None)
        self._utterance = PcmUtterance()

    def clear(self) -> None:
        self._pieces.clear()
        self._utterance = PcmUtterance()
        self._resampler.clear()
        # The next chunk is staged at both rates: this many samples of the caller's, and then any silence.
        self._sound = self._speech = np.zeros(0, np.float32)
        self._staged = self.waiting = 0
        self._flushed = True  # the staged speech
        self._last_chunk_ran_on = False

    def has_chunk(self) -> bool:
        """Whether the next chunk has all the speech that it can get. Resamples what that takes."""
        while len(self._speech) < self._speech_length and self._pieces:
            if (piece := self._pieces.popleft()) is None:
                self._pad_to_chunks(at_least=0)
                self._flushed, self._last_chunk_ran_on = True, False
            else:
                self._append(np.divide(piece, 2**15 if piece.dtype.kind == "i" else 1, dtype=np.float32))
        return len(self._speech) >= self._speech_length or (self.ended and self.waiting > 0)

    def is_mid_utterance(self) -> bool:
        """Whether silence in place of the next chunk would break an utterance in two."""
        self.has_chunk()
        return self._last_chunk_ran_on

    def can_start(self, now: float) -> bool:
        """Whether the speech that waits can start now, and then be expected to run on with no gap."""
        if not self.waiting:
            return False
        has_chunk = self.has_chunk()
        is_all_there = self.ended or (self._pieces[-1] is None if self._pieces else self._flushed)
        outruns_clock = self._last_fed - self._first_fed <= (self._frames - JITTER_FRAMES) / FPS
        has_reserve = self.waiting >= (self._frames + JITTER_FRAMES) * self._rate // FPS
        return (has_chunk and (is_all_there or outruns_clock or has_reserve)) or self._has_paused(now)

    def take(self, now: float) -> SpeechChunk:
        """The next chunk, filled up with silence if its speech is not all there."""
        is_whole, lead = self.has_chunk() and len(self._speech) >= self._speech_length, 0
        if not is_whole:
            if self.ended:
                self._drain_resampler()
            elif self._last_chunk_ran_on or self._has_paused(now):
                self._pad_to_chunks(at_least=1)
            else:
                lead = self._delay_utterance()
        frames = min(self._frames, len(self._speech) // SAMPLES_PER_FRAME)
        speech, self._speech = _padded(self._speech, self._speech_length), self._speech[self._speech_length :]
        sound, self._sound = self._sound[: self._sound_length], self._sound[self._sound_length :]
        taken = min(self._staged, self._sound_length - lead)
        self._staged, self.waiting = self._staged - taken, self.waiting - taken
        self._last_chunk_ran_on = taken > 0 and lead + taken == self._sound_length and not self._flushed
        return SpeechChunk(speech, sound, frames, range(lead, lead + taken))

    def silence(self) -> SpeechChunk:
        speech, sound = (np.zeros(length, np.float32) for length in (self._speech_length, self._sound_length))
        return SpeechChunk(speech, sound, self._frames, range(0))

    def _has_paused(self, now: float) -> bool:
        return now - self._last_fed > JITTER_FRAMES / FPS

    def _append(self, sound: Samples) -> None:
        speech = sound if self._rate == SAMPLE_RATE else self._resampler.resample_chunk(sound)
        self._sound, self._speech = np.concatenate([self._sound, sound]), np.concatenate([self._speech, speech])
        self._staged, self._flushed = self._staged + len(sound), False

    def _drain_resampler(self) -> None:
        rest = self._resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        self._speech = np.concatenate([self._speech, rest])
        self._resampler.clear()

    def _pad_to_chunks(self, at_least: int) -> None:
        self._drain_resampler()
        chunks = max(at_least, math.ceil(len(self._sound) / self._sound_length))
        self._sound = _padded(self._sound, chunks * self._sound_length)
        self._speech = _padded(self._speech, chunks * self._speech_length)

    def _delay_utterance(self) -> int:
        """Speech has begun to arrive, as from a microphone. Silence goes before it, so that it runs on with no gap.

        Returns how many samples of silence that is.
        """
        frames = self._frames - max(0, len(self._speech) // SAMPLES_PER_FRAME - JITTER_FRAMES)
        lead = frames * self._rate // FPS
        self._sound = np.pad(self._sound, (lead, 0))
        self._speech = np.pad(self._speech, (frames * SAMPLES_PER_FRAME, 0))
        return lead


def _file_header(data: bytes) -> re.Match[bytes] | None:
    return _WAV_HEADER.search(data) or _OTHER_HEADER.match(data)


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
