"""The sound that a video carries: the original recordings, mixed, and read from their files as it is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import accumulate, chain

import numpy as np

from warmtalk.config.settings import FPS, SAMPLE_RATE
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.read.audio import AudioReader, Samples, resample, silence
from warmtalk.media.read.recording import MAX_PEAK, Recording
from warmtalk.media.write.music import music_blocks, music_gains

BLOCK = 1024  # samples: one AAC frame

_AAC_RATES = (7350, 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_AAC_LAYOUTS = {  # those with a standard configuration, which every player knows
    "FC": "mono",
    "FL FR": "stereo",
    "FL FR FC": "3.0",
    "FL FR FC BC": "4.0",
    "FL FR FC BL BR": "5.0",
    "FL FR FC SL SR": "5.0",
    "FL FR FC LFE BL BR": "5.1",
    "FL FR FC LFE SL SR": "5.1",
    "FL FR FC LFE BL BR SL SR": "7.1",
}
_CEILING = 0.89  # of a sum: -1 dB, as room for the encoder's overshoot


class Soundtrack:
    """The sound for `frames` frames of video. Iterating gives [time, channels] blocks of BLOCK samples at most."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        frames: int,
        in_turn: bool = False,
        after_block: Callable[[], None] = lambda: None,
        seconds: float | None = None,  # the exact length, if the video's rate is not the model's
        music: Recording | None = None,
    ) -> None:
        """`after_block` may raise to stop the work: a resumed job reads up to an hour before its first fragment."""
        self._recordings, self._in_turn, self._after_block = recordings, in_turn, after_block
        self._music = music
        rate = max(*(recording.rate for recording in recordings), min(music.rate, 48_000) if music else 0)
        self.rate = rate if rate in _AAC_RATES else 48_000
        layouts = {_aac_layout(recording) for recording in recordings}
        self.layout = (layouts.pop() if len(layouts) == 1 else None) or "stereo"
        if music and self.layout == "mono" and len(music.channels) > 1:
            self.layout = "stereo"
        self.channels = 2 if self.layout == "stereo" else len(recordings[0].channels)

        # Timed by the 16 kHz signals, as the lips are.
        lengths = [len(recording.speech) for recording in recordings]
        starts = [0, *accumulate(lengths[:-1])] if in_turn else [0] * len(lengths)
        delayed = [start + recording.delay for start, recording in zip(starts, recordings, strict=True)]
        self._starts = [round(start * self.rate / SAMPLE_RATE) for start in delayed]
        recorded = round((sum(lengths) if in_turn else max(lengths)) * self.rate / SAMPLE_RATE)
        per_frame = self.rate // FPS
        self.samples = recorded if recorded // per_frame == frames else frames * per_frame
        if seconds:
            self.samples = round(seconds * self.rate)
        self._music_gains = music_gains(music, recordings, starts, self.samples / self.rate) if music else np.zeros(1)

    def __iter__(self) -> Iterator[Samples]:
        gain = 1.0
        peaks = [recording.peak for recording in self._recordings]
        peaks = [max(peaks)] if self._in_turn else peaks
        if self._music:
            peaks.append(self._music.peak * self._music_gains.max())
        if len(peaks) > 1 and sum(peaks) > _CEILING:  # the sum may clip, so its true peak is measured
            gain = _CEILING / max(_CEILING, *(float(np.abs(block).max()) for block in self._mix()))
        for block in self._mix():
            yield block * gain

    def _mix(self) -> Iterator[Samples]:
        tracks = [
            _fixed_size_blocks(chain(silence(start, self.channels), self._read(recording)))
            for recording, start in zip(self._recordings, self._starts, strict=True)
        ]
        if self._music:
            tracks.append(_fixed_size_blocks(music_blocks(self._music, self._read, self._music_gains, self.rate)))
        for start in range(0, self.samples, BLOCK):
            mixed = np.zeros((BLOCK, self.channels), np.float32)
            for track in tracks:
                if (block := next(track, None)) is not None:
                    mixed[: len(block)] += block
            yield mixed[: self.samples - start]
            self._after_block()

    def _read(self, recording: Recording) -> Iterator[Samples]:
        matrix = np.eye(self.channels, dtype=np.float32)
        if _aac_layout(recording) != self.layout:  # under a surround mix, stereo music takes the front pair
            matrix = _to_stereo(recording.channels) @ matrix[:2]
        matrix = (matrix / (recording.peak if recording.peak > MAX_PEAK else 1)).astype(np.float32)
        try:
            with closing(AudioReader(recording.path, recording.name)) as audio:
                yield from resample((block @ matrix for block in audio), audio.rate, self.rate, self.channels)
        except InputError as error:  # the file was fine when the job began
            raise GenerationError(str(error)) from error


class LiveSoundtrack:
    """Mono sound that is appended as a session goes. Iterating gives an empty block whenever it has run dry."""

    layout, channels = "mono", 1

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._blocks: deque[Samples] = deque()
        self._closed = False

    def append(self, sound: Samples) -> None:
        self._blocks.append(sound)

    def close(self) -> None:
        self._closed = True

    def __iter__(self) -> Iterator[Samples]:
        while not self._closed or self._blocks:
            yield self._blocks.popleft() if self._blocks else np.zeros(0, np.float32)


def _aac_layout(recording: Recording) -> str | None:
    """A recording's channels as AAC names them, if it can. A plain WAV file only counts its channels."""
    by_count = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
    if len(recording.channels) <= 2 or "FL" not in recording.channels:
        return by_count.get(len(recording.channels))
    return _AAC_LAYOUTS.get(" ".join(recording.channels))


def _to_stereo(channels: Sequence[str]) -> Samples:
    """[channels, 2]: each side is the mean of the channels on that side or in the centre."""
    left, right = ("FL", "BL", "SL", "FLC"), ("FR", "BR", "SR", "FRC")
    matrix = np.array([(name not in right, name not in left) for name in channels], np.float32)
    return matrix / np.maximum(matrix.sum(axis=0), 1)


def _fixed_size_blocks(blocks: Iterable[Samples]) -> Iterator[Samples]:
    rest = None
    for block in blocks:
        rest = block if rest is None else np.concatenate([rest, block])
        while len(rest) >= BLOCK:
            yield rest[:BLOCK]
            rest = rest[BLOCK:]
    if rest is not None:
        yield rest
