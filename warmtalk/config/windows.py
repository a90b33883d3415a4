"""How a video is cut into windows."""

from typing import NamedTuple

from warmtalk.config.settings import ResolvedSettings


class Span(NamedTuple):
    start: int  # the window's first frame in the video
    length: int
    new: slice  # the frames of the window that the video takes from it


def plan_windows(frames: int, settings: ResolvedSettings) -> list[Span]:
    """Each window after the first starts on the last `motion_frames` of the one before."""
    spans = [Span(0, settings.first_window, slice(0, min(settings.first_window, frames)))]
    while (made := spans[-1].start + spans[-1].length) < frames:
        start = made - settings.motion_frames
        spans.append(Span(start, settings.window, slice(settings.motion_frames, min(settings.window, frames - start))))
    return spans


def latent_frames(frames: int) -> int:
    """How many latent frames cover `frames`: one for the first, and one for every four after it."""
    return 1 + (frames + 2) // 4
