"""Whether the new audio begins with the speech that the kept part of an earlier video was made for.

The result carries the new audio from its first frame, so any other speech there would play under the old lips.
"""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.errors import InputError
from warmtalk.media.read.audio import Samples
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.media.read.recording import Recording, normalize_loudness
from warmtalk.media.read.sync import sound_offset
from warmtalk.media.read.video import VideoFile

SPEECH_LEVELS = "speech_levels"  # in the record of a video whose sound is not its speech alone
HOW_TO_EXTEND = (
    "The audio is that of the whole result. To extend the video, give the earlier speech followed by the new, as one "
    "recording or text. To replace some speech, set `at` to a time before it."
)

Stretch = tuple[int, int]  # its start and its end

_QUIET = 0.007  # RMS, at the standard loudness: 20 dB below speech
_STRETCH = SAMPLE_RATE // 2  # samples that are compared at a time, each stretch at its own gain
_FFT, _HOP = np.hanning(512).astype(np.float32), SAMPLE_RATE // 100
_LAGS = [hops * _HOP for hops in sorted(range(-5, 6), key=abs)]  # another tool's encoder may delay the sound
_SAME_SPECTRA = 0.8  # Piper's speech scores 1.0 after AAC, and up to 0.4 against other words

# For a sentence that is spoken anew. Piper's score 0.55 to 0.9, and up to 0.55 against other words.
_LEAST_LIKENESS, _MEAN_LIKENESS = 0.5, 0.65
_MAX_DIFFERENT = 40  # stretches: the longest sentence
_SPOKEN_LAGS = range(-12 * _HOP, 13 * _HOP, _HOP)
_BANDS, _POWER_FLOOR = np.geomspace(4, 256, 12, endpoint=False).astype(int), 0.05  # their first bins

_LEVEL_SAMPLES, _LEVELS_AT_ONCE = SAMPLE_RATE // 10, 10
_SAME_LEVELS = 0.92  # other words score up to 0.9
_LEVEL_SCALE = 255  # of the square root of an RMS


def check_kept_speech(
    earlier: VideoFile,
    sound: Recording | None,
    kept_frames: int,
    waveforms: Sequence[Samples],
    soundtrack: Recording | None,
    from_text: bool,
) -> tuple[str, ...]:
    """Refuse `waveforms` that differ from the earlier speech. Returns a note if they may, or do slightly.

    `sound` is the earlier video's. `waveforms` are the speakers', placed on the result's timeline.
    """
    name, record, samples = earlier.name, read_provenance(earlier.path), kept_frames * SAMPLES_PER_FRAME
    unchecked = "so it could not be checked that the audio begins with the speech of the kept part."
    if (levels := _recorded_levels(record)) is not None:
        differs_at = _first_different_levels(levels, _levels(waveforms), samples)
    elif sound is None:
        return (f"{name} has no sound, {unchecked}",)
    else:
        heard = _shifted(sound.speech, round(sound_offset(earlier, sound) * SAMPLE_RATE))
        samples = min(samples, len(heard))  # a cancelled job's sound ends a little before its picture
        different = _different_stretches(heard, waveforms, samples)
        if different and _has_soundtrack(record, heard, soundtrack, samples):
            return (f"{name} has a soundtrack in place of its speech, {unchecked}",)
        differs_at = different[0][0] if different else None
        if different and from_text and _is_spoken_anew(heard, waveforms, different):
            return (
                f"From {different[0][0] / SAMPLE_RATE:.1f} s on, the voice times the kept words anew, so the lips may "
                "be 0.1 s off. For an exact match, set `at` to a time before the sentence that changed.",
            )
    if differs_at is None:
        return ()
    seconds = differs_at / SAMPLE_RATE
    raise InputError(
        f"From {seconds:.1f} s on, the audio is not the speech of {name}, of which {kept_frames / FPS:g} s are kept, "
        f"so the lips would not match. {HOW_TO_EXTEND}",
        "continue_from",
    )


def speech_levels(waveforms: Sequence[Samples]) -> str:
    """How loud the speech is in each tenth of a second, for a video's record. No word can be told from it."""
    codes = np.minimum(np.sqrt(_levels(waveforms)), 1) * _LEVEL_SCALE
    return base64.b64encode(codes.round().astype(np.uint8).tobytes()).decode()


def _recorded_levels(record: Mapping[str, Any]) -> Samples | None:
    with suppress(KeyError, TypeError, ValueError):
        codes = np.frombuffer(base64.b64decode(record[SPEECH_LEVELS]), np.uint8)
        return np.square(codes / _LEVEL_SCALE).astype(np.float32)
    return None


def _has_soundtrack(record: Mapping[str, Any], heard: Samples, soundtrack: Recording | None, samples: int) -> bool:
    """Version 0.1.0 recorded no levels, and another tool's video has no record."""
    if record:
        return "soundtrack" in record["inputs"]
    return soundtrack is not None and not _different_stretches(heard, [soundtrack.speech], samples)


def _different_stretches(heard: Samples, waveforms: Sequence[Samples], samples: int) -> list[Stretch]:
    """By their spectra, which a codec keeps where it need not keep the wave. Each speaker has a gain of their own."""
    heard, *speakers = map(_normalized, (heard, *waveforms))

    def matches(start: int, end: int) -> bool:
        if max(_rms(_cut(each, start, end)) for each in (heard, *speakers)) < _QUIET:
            return True
        spectra = np.stack([_spectrogram(_cut(each, start, end)) for each in speakers])
        shifted = (_spectrogram(_cut(heard, start + lag, end + lag)) for lag in _LAGS)
        return any(_similarity(each, spectra) >= _SAME_SPECTRA for each in shifted)

    different = (stretch for stretch in _stretches(samples, _STRETCH) if not matches(*stretch))
    return list(islice(different, _MAX_DIFFERENT + 1))


def _is_spoken_anew(heard: Samples, waveforms: Sequence[Samples], different: list[Stretch]) -> bool:
    """A voice gives all of a corrected sentence another melody. The lips fit if its syllables fall as before."""
    heard, spoken = _normalized(heard), _normalized(np.sum(waveforms, axis=0))

    def likeness(start: int, end: int) -> float:
        syllables = _syllables(_cut(spoken, start, end))
        return max(float(_syllables(_cut(heard, start + lag, end + lag)) @ syllables) for lag in _SPOKEN_LAGS)

    scores = [likeness(*stretch) for stretch in different]
    return len(scores) <= _MAX_DIFFERENT and min(scores) >= _LEAST_LIKENESS and np.mean(scores).item() >= _MEAN_LIKENESS


def _syllables(samples: Samples) -> Samples:
    """How the log energy of each broad band rises and falls, as a unit vector."""
    power = _spectrogram(samples).reshape(-1, len(_FFT) // 2 + 1) ** 2
    bands = np.log(np.add.reduceat(power, _BANDS, axis=1) + _POWER_FLOOR)
    changes = (bands - bands.mean(axis=0)).ravel()
    return changes / max(float(np.linalg.norm(changes)), 1e-3)


def _first_different_levels(recorded: Samples, levels: Samples, samples: int) -> int | None:
    def matches(start: int, end: int) -> bool:
        before, now = _cut(recorded, start, end), _cut(levels, start, end)
        return max(_rms(before), _rms(now)) < _QUIET or _similarity(before, now[None]) >= _SAME_LEVELS

    stretches = _stretches(samples // _LEVEL_SAMPLES, _LEVELS_AT_ONCE)
    return next((start * _LEVEL_SAMPLES for start, end in stretches if not matches(start, end)), None)


def _stretches(length: int, size: int) -> list[Stretch]:
    """The last overlaps the one before, so that it is whole and takes in nothing past the cut."""
    return [(max(end - size, 0), end) for end in (*range(size, length, size), length) if end]


def _similarity(target: Samples, parts: Samples) -> float:
    """The cosine between `target` and the mix of `parts` that is nearest to it. 0 if either is silent."""
    gains = np.linalg.lstsq(parts @ parts.T, parts @ target, rcond=None)[0]
    return float(np.linalg.norm(gains @ parts) / max(float(np.linalg.norm(target)), 1e-9))


def _spectrogram(samples: Samples) -> Samples:
    frames = sliding_window_view(np.pad(samples, len(_FFT) // 2), len(_FFT))[::_HOP]
    return np.abs(np.fft.rfft(frames * _FFT)).ravel()


def _levels(waveforms: Sequence[Samples]) -> Samples:
    count = max(map(len, waveforms)) // _LEVEL_SAMPLES
    blocks = (_cut(_normalized(each), 0, count * _LEVEL_SAMPLES).reshape(count, _LEVEL_SAMPLES) for each in waveforms)
    return np.sqrt(sum(np.square(each).mean(axis=1) for each in blocks))


def _normalized(samples: Samples) -> Samples:
    normalize_loudness(samples := samples.copy())
    return samples


def _shifted(samples: Samples, by: int) -> Samples:
    return _cut(samples, -by, max(len(samples), 1 - by)) if by else samples


def _cut(samples: Samples, start: int, end: int) -> Samples:
    """With silence before and after the samples."""
    before = min(max(-start, 0), end - start)
    inside = samples[max(start, 0) : max(end, 0)]
    return np.pad(inside, (before, end - start - before - len(inside)))


def _rms(samples: Samples) -> float:
    return float(np.sqrt(np.square(samples).mean()))
