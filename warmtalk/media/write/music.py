"""Music under a voice: looped or cut to length, set by the voice's loudness, and ducked while it speaks."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.media.read.audio import Samples
from warmtalk.media.read.recording import TARGET_LUFS, Recording

IN_PAUSES_DB, UNDER_SPEECH_DB = -8, -20  # below the voice; WCAG 1.4.7 asks for 20 dB under speech
FADE_OUT_SECONDS = 2.0

_SPEECH_RANGE_DB = 25  # a frame that is further below the voice's usual level is a pause
_HOLD_FRAMES = 10  # on each side of speech, so that the music stays down between words
_RAMP_FRAMES = 7  # on each side of that edge. Fewer, so that it is all the way down before the first syllable
_SEAM_SECONDS = 0.01  # of fading at each end of the file, so that a loop does not click


def music_gains(music: Recording, voices: Sequence[Recording], starts: Sequence[int], seconds: float) -> np.ndarray:
    """The music's gain at the start of each 25th of a second, and at the end. The voices' `starts` are at 16 kHz."""
    frames = int(np.ceil(seconds * FPS)) + 1
    is_speech = np.zeros(frames)
    for voice, start in zip(voices, starts, strict=True):
        spoken = start // SAMPLES_PER_FRAME + _spoken_frames(voice.speech)
        is_speech[spoken[spoken < frames]] = 1
    ducked = _moving_mean(_moving_mean(is_speech, _HOLD_FRAMES) > 0, _RAMP_FRAMES)

    voice_lufs = max((voice.lufs for voice in voices if voice.lufs is not None), default=TARGET_LUFS)
    level_db = voice_lufs - (voice_lufs if music.lufs is None else music.lufs)
    gains = 10 ** ((level_db + IN_PAUSES_DB + (UNDER_SPEECH_DB - IN_PAUSES_DB) * ducked) / 20)
    seconds_left = seconds - np.arange(frames) / FPS
    return gains * np.clip(seconds_left / min(FADE_OUT_SECONDS, seconds / 4), 0, 1)


def music_blocks(
    music: Recording, read: Callable[[Recording], Iterable[Samples]], gains: np.ndarray, rate: int
) -> Iterator[Samples]:
    """Without end. Each time round, `read` gives the file anew at that `rate`, so none of it is kept."""
    length, position, gain_times = len(music.speech) / SAMPLE_RATE, 0, np.arange(len(gains)) / FPS
    while True:
        loop_start = position / rate
        for block in read(music):
            times = (position + np.arange(len(block))) / rate
            from_seam = np.minimum(times - loop_start, loop_start + length - times)
            gain = np.interp(times, gain_times, gains) * np.clip(from_seam / _SEAM_SECONDS, 0, 1)
            yield block * gain.astype(np.float32)[:, None]
            position += len(block)


def _spoken_frames(speech: Samples) -> np.ndarray:
    frames = speech[: len(speech) // SAMPLES_PER_FRAME * SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)
    powers = np.einsum("ij,ij->i", frames, frames)
    usual = powers[powers >= powers.mean() / 10].mean()  # gated, as loudness is
    return np.flatnonzero(powers > usual * 10 ** (-_SPEECH_RANGE_DB / 10))


def _moving_mean(values: np.ndarray, reach: int) -> np.ndarray:
    width = 2 * reach + 1
    return np.convolve(np.pad(values, reach, "edge"), np.full(width, 1 / width), "valid")
