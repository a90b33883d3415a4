"""A recording as the model hears it: 16 kHz mono, at a standard loudness."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.limits import DEFAULT_LIMITS, Limits
from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.errors import InputError
from warmtalk.media.read.files import check_file
from warmtalk.media.read.sound import Samples, lasts_longer, open_sound, resample

TARGET_LUFS = -23
SHORTEST_SECONDS = 0.2
OVERLOAD = 2.0  # a peak beyond this is no codec's overshoot, but a float file on another scale


@dataclass(frozen=True, eq=False)
class Recording:
    path: Path  # the soundtrack is read from here again, so the file must outlast the job
    name: str
    speech: Samples = field(repr=False)
    notes: tuple[str, ...]  # sentences for the user
    rate: int  # this and the rest describe the sound in the file
    channels: tuple[str, ...]  # by FFmpeg's names: FL, FR, FC...
    peak: float

    @property
    def frames(self) -> int:
        return len(self.speech) // SAMPLES_PER_FRAME


def read_recording(path: Path, limits: Limits = DEFAULT_LIMITS, name: str | None = None) -> Recording:
    """Read the sound of an audio or video file. `name` is what messages call the file."""
    name = name or path.name or str(path)
    check_file(path, name, limits)
    if lasts_longer(path, name, _most_seconds(limits)):
        raise _too_long(name, limits)

    notes = []
    mix = _Downmix(path, name, limits)
    if (signs := _signs_against_cancelling(mix.products)) is not None:
        notes.append(f"{name} has channels out of phase: the lips follow the speech, but it may be silent in mono.")
        del mix
        mix = _Downmix(path, name, limits, signs)
    if mix.lost_packets:
        notes.append(f"{name} has parts that cannot be decoded, which are left out.")
    speech = mix.speech
    if len(speech) < SHORTEST_SECONDS * SAMPLE_RATE:
        milliseconds = 1000 * len(speech) // SAMPLE_RATE
        raise InputError(f"{name} is too short: {milliseconds / 1000:g} s, and the least is {SHORTEST_SECONDS} s.")

    if mix.peak > OVERLOAD:
        notes.append(f"{name} goes far beyond full scale, and is turned down.")
        speech /= mix.peak
    lufs = loudness(speech)
    if lufs is None:
        notes.append(f"{name} is silent, so it will move no lips.")
    else:
        speech *= 10 ** ((TARGET_LUFS - lufs) / 20)
    return Recording(path.absolute(), name, speech, tuple(notes), mix.rate, mix.channels, mix.peak)


def loudness(speech: Samples) -> float | None:
    """Integrated loudness (BS.1770) in LUFS, or None for silence.

    pyloudnorm measures the 0.4 s blocks a minute at a time: given an hour at once, it holds seven times the signal.
    """
    import pyloudnorm

    hop, lead, count = SAMPLE_RATE // 10, 10, 600  # in `lead` hops the filters forget that they started afresh
    if len(speech) < 4 * hop:
        speech = np.resize(speech, 4 * hop)  # repeated, since padding would lower its level
    meter, levels = pyloudnorm.Meter(SAMPLE_RATE), []
    for first in range(0, len(speech) // hop, count):
        skipped = min(first, lead)
        meter.integrated_loudness(speech[(first - skipped) * hop : (first + count + 3) * hop])
        levels += meter.blockwise_loudness[skipped:]

    powers = 10 ** (np.array(levels) / 10)
    powers = powers[powers > 1e-7]  # the absolute gate, at -70 LUFS
    if not len(powers):
        return None
    return float(10 * np.log10(powers[powers > powers.mean() / 10].mean()))


class _Downmix:
    """One pass over a file: the mean of its channels at 16 kHz, and what was learnt on the way."""

    def __init__(self, path: Path, name: str, limits: Limits, signs: NDArray[np.float64] | None = None) -> None:
        with open_sound(path, name) as sound:
            self.rate = sound.rate
            self.channels = tuple(channel.name for channel in sound.layout.channels)
            count = len(self.channels)
            self.peak = 0.0
            self.products = np.zeros((count, count))  # of each channel with each, summed over time
            weights = (np.ones(count) if signs is None else signs) / count
            gathered = bytearray()  # grows in place, where joining blocks would need twice the memory
            for block in resample(self._mono(sound, name, weights), sound.rate, SAMPLE_RATE, 1):
                gathered += block.tobytes()
                if len(gathered) / block.itemsize / SAMPLE_RATE > _most_seconds(limits):
                    raise _too_long(name, limits)  # the file understated its length
            self.lost_packets = sound.lost_packets
        self.speech = np.frombuffer(gathered, np.float32)

    def _mono(self, blocks: Iterable[Samples], name: str, weights: NDArray[np.float64]) -> Iterator[Samples]:
        for block in blocks:
            peak = float(np.abs(block).max(initial=0))
            if not peak < 1e30:
                raise InputError(f"{name} has samples that are not finite numbers (NaN or infinity).")
            self.peak = max(self.peak, peak)
            wide = block.astype(np.float64)
            self.products += wide.T @ wide
            yield (wide @ weights).astype(np.float32)[:, None]


def _signs_against_cancelling(products: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """If the channels' sum is far weaker than they are apart, the signs that put them in phase with the loudest."""
    if products.sum() >= products.trace() / 4:
        return None
    return np.where(products[products.diagonal().argmax()] < 0, -1.0, 1.0)


def _most_seconds(limits: Limits) -> float:
    return 60 * limits.audio_minutes + 0.25  # codecs pad a recording of exactly the limit


def _too_long(name: str, limits: Limits) -> InputError:
    return InputError(f"{name} is too long: the limit is {limits.audio_minutes:g} minutes of audio.")
