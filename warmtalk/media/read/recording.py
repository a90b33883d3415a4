"""A recording as the model takes it: 16 kHz mono, at a standard loudness."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.limits import DEFAULT_LIMITS, Limits
from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.errors import InputError
from warmtalk.media.read.audio import AudioReader, Samples, is_longer_than, resample
from warmtalk.media.read.files import check_file

TARGET_LUFS = -23
SPEECH_LEVEL = 0.007  # RMS, at that loudness: 20 dB below speech
MIN_SECONDS = 0.2
MAX_PEAK = 2.0  # a peak beyond this is no codec's overshoot, but a float file on another scale


@dataclass(frozen=True, eq=False)
class Recording:
    path: Path  # the soundtrack is read from here again, so the file must outlast the job
    name: str
    speech: Samples = field(repr=False)
    notes: tuple[str, ...]  # sentences for the user
    rate: int  # this and the rest describe the sound in the file
    channels: tuple[str, ...]  # by FFmpeg's names: FL, FR, FC...
    peak: float
    start: float | None = None  # the time of its first sample
    delay: int = 0  # samples of silence that `speech` has before that one
    lufs: float | None = None  # its loudness, before `speech` was normalised. None for silence
    silent_tail: int = 0  # samples of `speech` after its last word

    @property
    def frames(self) -> int:
        return len(self.speech) // SAMPLES_PER_FRAME

    def without_samples(self) -> Recording:
        """With silence of the same length, which takes no memory. An hour of speech takes 230 MB."""
        return replace(self, speech=np.broadcast_to(np.float32(0), self.speech.shape))

    def delayed(self, samples: int) -> Recording:
        return replace(self, speech=np.pad(self.speech, (samples, 0)), delay=self.delay + samples) if samples else self


def read_recording(
    path: Path,
    limits: Limits = DEFAULT_LIMITS,
    name: str | None = None,
    *,
    normalize: bool = True,
    channel: int | None = None,
    is_speech: bool = True,
) -> Recording:
    """Read the sound of an audio or video file. `name` is what messages call the file.

    The speech is the mean of its channels, unless one `channel` is named.
    """
    name = name or path.name or str(path)
    check_file(path, name, limits)
    if is_longer_than(path, name, _max_seconds(limits)):
        raise _too_long_error(name, limits)

    notes = []
    mix = _Downmix(path, name, limits, None if channel is None else 2 * np.eye(2)[channel])
    if channel is None and (signs := _phase_correction(mix.gram)) is not None:
        lips = "the lips follow the speech, but " if is_speech else ""
        notes.append(f"{name} has channels out of phase: {lips}it may be silent in mono.")
        del mix
        mix = _Downmix(path, name, limits, signs)
    if mix.lost_packets:
        notes.append(f"{name} has parts that cannot be decoded, which are left out.")
    if mix.shorter_than_stated:
        notes.append(f"{name} is shorter than its header says, as after a lossless cut, and is used as far as it goes.")
    speech = mix.speech
    if len(speech) < MIN_SECONDS * SAMPLE_RATE:
        milliseconds = 1000 * len(speech) // SAMPLE_RATE
        raise InputError(f"{name} is too short: {milliseconds / 1000:g} s, and the minimum is {MIN_SECONDS} s.")

    if mix.peak > MAX_PEAK:
        notes.append(f"{name} goes far beyond full scale, and is turned down.")
        speech /= mix.peak
    if (lufs := normalize_loudness(speech) if normalize else loudness(speech)) is None:
        notes.append(f"{name} is silent, so it will {'move no lips' if is_speech else 'not be heard'}.")
    facts = mix.rate, mix.channels, mix.peak, mix.start
    silent_tail = len(speech) - _end_of_speech(speech, TARGET_LUFS if normalize or lufs is None else lufs)
    return Recording(path.absolute(), name, speech, tuple(notes), *facts, lufs=lufs, silent_tail=silent_tail)


def place_speakers(waveforms: Sequence[Samples], in_turn: bool) -> tuple[Samples, ...]:
    """Each speaker on the video's timeline, with digital silence wherever only the other speaks."""
    if len(waveforms) < 2:
        return tuple(waveforms)
    placed = list(zip((0, len(waveforms[0]) if in_turn else 0), waveforms, strict=True))
    end = max(start + len(waveform) for start, waveform in placed)
    return tuple(np.pad(waveform, (start, end - start - len(waveform))) for start, waveform in placed)


def normalize_loudness(speech: Samples) -> float | None:
    """In place, leaving silence as it is. Returns the loudness that it had."""
    if (lufs := loudness(speech)) is not None:
        speech *= 10 ** ((TARGET_LUFS - lufs) / 20)
    return lufs


def loudness(speech: Samples) -> float | None:
    """Integrated loudness (BS.1770) in LUFS, or None for silence.

    pyloudnorm measures the 0.4 s blocks a minute at a time: given an hour at once, it needs seven times the signal.
    """
    import pyloudnorm

    hop, warm_up, count = SAMPLE_RATE // 10, 10, 600  # the filters settle within `warm_up` hops
    if len(speech) < 4 * hop:
        speech = np.resize(speech, 4 * hop)  # repeated, since padding would lower its level
    meter, levels = pyloudnorm.Meter(SAMPLE_RATE), []
    for first in range(0, len(speech) // hop, count):
        skipped = min(first, warm_up)
        # The offset keeps the filters from decaying into subnormal floats in digital silence: those are slow on Intel.
        meter.integrated_loudness(speech[(first - skipped) * hop : (first + count + 3) * hop] + 1e-18)
        levels += meter.blockwise_loudness[skipped:]

    powers = 10 ** (np.array(levels) / 10)
    powers = powers[powers > 1e-7]  # the absolute gate, at -70 LUFS
    if not len(powers):
        return None
    return float(10 * np.log10(powers[powers > powers.mean() / 10].mean()))


def _end_of_speech(speech: Samples, lufs: float) -> int:
    """In samples, to a frame. `lufs` is the loudness that `speech` has."""
    frames = speech[: len(speech) // SAMPLES_PER_FRAME * SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)
    level = SPEECH_LEVEL * 10 ** ((lufs - TARGET_LUFS) / 20)
    spoken = np.flatnonzero(np.einsum("ij,ij->i", frames, frames) > SAMPLES_PER_FRAME * level**2)
    return int(spoken[-1] + 1) * SAMPLES_PER_FRAME if len(spoken) else 0


class _Downmix:
    """One pass over a file: the mean of its channels at 16 kHz, and statistics of the original."""

    def __init__(self, path: Path, name: str, limits: Limits, gains: NDArray[np.float64] | None = None) -> None:
        with closing(AudioReader(path, name)) as audio:
            self.rate, self.start = audio.rate, audio.start
            self.channels = tuple(channel.name for channel in audio.layout.channels)
            count = len(self.channels)
            self.peak = 0.0
            self.gram = np.zeros((count, count))  # each channel times each, summed over time
            weights = (np.ones(count) if gains is None else gains) / count
            mono = bytearray()  # grows in place, where joining blocks would need twice the memory
            for block in resample(self._mono(audio, name, weights), audio.rate, SAMPLE_RATE, 1):
                mono += block.tobytes()
                if len(mono) / block.itemsize / SAMPLE_RATE > _max_seconds(limits):
                    raise _too_long_error(name, limits)  # the file understated its length
            self.lost_packets, self.shorter_than_stated = audio.lost_packets, audio.shorter_than_stated
        self.speech = np.frombuffer(mono, np.float32)

    def _mono(self, blocks: Iterable[Samples], name: str, weights: NDArray[np.float64]) -> Iterator[Samples]:
        for block in blocks:
            peak = float(np.abs(block).max(initial=0))
            if not peak < 1e30:
                raise InputError(f"{name} has samples that are not finite numbers (NaN or infinity).")
            self.peak = max(self.peak, peak)
            wide = block.astype(np.float64)
            self.gram += wide.T @ wide
            yield (wide @ weights).astype(np.float32)[:, None]


def _phase_correction(gram: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """If the channels' sum is far weaker than they are apart, the signs that put them in phase with the loudest."""
    if gram.sum() >= gram.trace() / 4:
        return None
    return np.where(gram[gram.diagonal().argmax()] < 0, -1.0, 1.0)


def _max_seconds(limits: Limits) -> float:
    return 60 * limits.audio_minutes + 0.25  # codecs pad a recording of exactly the limit


def _too_long_error(name: str, limits: Limits) -> InputError:
    return InputError(f"{name} is too long: the limit is {limits.audio_minutes:g} minutes of audio.")
