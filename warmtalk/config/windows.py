"""How a video is cut into windows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from warmtalk.config.settings import FPS, ResolvedSettings

if TYPE_CHECKING:
    import numpy as np


class WindowSpec(NamedTuple):
    start: int  # the window's first frame in the video
    length: int
    new: slice  # the frames of the window that the video takes from it
    last: bool = False
    speech: "np.ndarray | None" = None  # streamed audio: what this window hears, up to its own end
    motion: "np.ndarray | None" = None  # after a live session's cut: the frames before it; none at the very start


def plan_windows(frames: int, settings: ResolvedSettings, streamed: bool = False, kept: int = 0) -> list[WindowSpec]:
    """Each window after the first starts on the last `motion_frames` of the one before, or of the `kept` frames.

    With `streamed` audio, the first too drops that many, so that every window adds as many frames as it hears anew.
    """
    first = WindowSpec(0, settings.first_window, slice(0, min(settings.first_window, frames)))
    window_specs = [window_from(kept, frames - kept, settings) if streamed or kept else first]
    while (made := window_specs[-1].start + window_specs[-1].length) < frames:
        window_specs.append(window_from(made, frames - made, settings))
    return [*window_specs[:-1], window_specs[-1]._replace(last=True)]


def window_from(frame: int, frames: int, settings: ResolvedSettings) -> WindowSpec:
    """The window that adds up to `frames` frames, from `frame` on."""
    overlap = settings.motion_frames
    return WindowSpec(frame - overlap, settings.window, slice(overlap, min(settings.window, overlap + frames)))


def computed_frames(window_specs: Iterable[WindowSpec]) -> int:
    """A measure of the model's work, in which the frames that two windows share count twice."""
    return sum(window_spec.length for window_spec in window_specs)


def prompt_of(window_spec: WindowSpec, settings: ResolvedSettings) -> str:
    """For the viewer, a window starts with its first new frame."""
    start = (window_spec.start + window_spec.new.start) / FPS
    return [settings.prompt, *(text for seconds, text in settings.timed_prompts if seconds <= start)][-1]


def latent_frames(frames: int) -> int:
    """How many latent frames cover `frames`: one for the first, and one for every four after it."""
    return 1 + (frames + 2) // 4
