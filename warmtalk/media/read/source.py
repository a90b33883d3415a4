"""The source of a job: a picture, or a video to dub."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.geometry import CENTRE, Focus, Size
from warmtalk.config.limits import DEFAULT_LIMITS, Limits
from warmtalk.config.settings import FPS, ResolvedSettings
from warmtalk.errors import InputError
from warmtalk.media.footage import Footage
from warmtalk.media.read.files import check_file
from warmtalk.media.read.picture import read_picture
from warmtalk.media.read.video import VideoFile


class Source(Protocol):
    size: Size  # upright, in square pixels
    still: bool
    start: float  # the time of its first frame, on the file's own clock
    notes: tuple[str, ...]  # sentences for the user

    @property
    def seconds(self) -> float | None:
        """The length of a video, and None for a still."""

    @property
    def cover(self) -> int | None:
        """The first frame that shows something, past any blank leader and fade-in. None if every frame is flat."""

    @property
    def blank(self) -> bool:
        """Whether it is a video of one flat colour from start to end."""

    def frame(self, index: int, size: Size, focus: Focus = CENTRE) -> NDArray[np.uint8]:
        """What is shown at index/25 s, in sRGB, framed to `size`: [H, W, 3]. A video repeats its last frame."""

    def delayed(self, frames: int) -> Source:
        """The same, with its first frame held for that many more."""


def read_source(path: Path, limits: Limits = DEFAULT_LIMITS, name: str | None = None) -> Source:
    """Read a picture or a video, told apart by content. `name` is what messages call the file."""
    name = name or path.name or str(path)
    check_file(path, name, limits)
    return read_picture(path, name, limits) or VideoFile(path, name, limits)


def check_not_blank(source: Source, name: str) -> tuple[str, ...]:
    """Returns a note for flat frames whose colour changes, as a test pattern's do."""
    if source.blank:
        raise InputError(f"{name} is blank: it is one flat colour throughout, so there is nobody to dub.")
    return (f"Every frame of {name} is a flat colour, so the result is too.",) if source.cover is None else ()


def footage_of(video: Source, dubbed_length: int, settings: ResolvedSettings) -> Footage:
    assert isinstance(video, VideoFile)
    size, focus = Size.parse(settings.size), settings.focus_point
    frame, quick_frame = (partial(read, size=size, focus=focus) for read in (video.frame, video.quick_frame))
    return Footage(frame, quick_frame, round(video.seconds * FPS), dubbed_length, settings)


def length_notes(source: Source, frames: int) -> tuple[str, ...]:
    """What becomes of a video that is not as long as the `frames` of its new audio."""
    if source.seconds is None or abs(round(source.seconds * FPS) - frames) <= 1:
        return ()
    video, audio = source.seconds, frames / FPS
    if video < audio:
        return (f"The video ends at {video:.1f} s, before the audio does; its last frame guides the rest.",)
    return (f"The result ends with the audio, at {audio:.1f} s: the video's last {video - audio:.1f} s are left out.",)
