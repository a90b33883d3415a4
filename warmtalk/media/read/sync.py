"""A video that is its own audio: its picture and its sound keep the offset with which a player shows them."""

import filecmp
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from warmtalk.config.limits import Limits
from warmtalk.config.settings import FPS, SAMPLE_RATE
from warmtalk.errors import InputError
from warmtalk.media.read.recording import Recording
from warmtalk.media.read.source import Source

_ENCODER_DELAY = 0.03  # seconds: an offset below this is an audio codec's, and less than a frame


class Synced(NamedTuple):
    source: Source
    sound_delay: int = 0  # samples of the model's speech
    notes: tuple[str, ...] = ()


def sync_own_sound(source: Source, path: Path, recordings: Iterable[Recording], limits: Limits) -> Synced:
    """If one of the recordings is the sound of the source at `path`, whichever of the two starts later is delayed."""
    own = next((each for each in recordings if _is_same_file(path, each.path)), None)
    if own is None or not (offset := sound_offset(source, own)):
        return Synced(source)
    starts = f"The sound of {own.name} starts {abs(offset):.2f} s {'after' if offset > 0 else 'before'} its picture"
    if max(offset + own.frames / FPS, -offset) > 60 * limits.audio_minutes + 1:
        raise InputError(f"{starts}, which goes past the limit of {limits.audio_minutes:g} minutes.")
    held = max(0, math.ceil(round(-offset * FPS, 2)))  # whole frames, and the sound waits for what that adds
    delay = max(0, round((offset + held / FPS) * SAMPLE_RATE))
    return Synced(source.delayed(held), delay, (f"{starts}, and that offset is kept.",))


def sound_offset(video: Source, sound: Recording) -> float:
    """Seconds from a file's first frame to its first sample, after any edit list."""
    offset = 0.0 if sound.start is None else sound.start - video.start
    return offset if abs(offset) >= _ENCODER_DELAY else 0.0


def _is_same_file(path: Path, other: Path) -> bool:
    """By content too, since a server is sent the file twice."""
    return path.samefile(other) or filecmp.cmp(path, other, shallow=False)
