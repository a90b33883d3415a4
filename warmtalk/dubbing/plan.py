"""How a dub is cut into the fragments that are encoded, and the windows that are generated for each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from warmtalk.config.settings import FPS, ResolvedSettings
from warmtalk.config.windows import WindowSpec, latent_frames
from warmtalk.dubbing.track import FaceTrack
from warmtalk.media.clock import Clock

_MAX_COPY_SECONDS = 4  # of a fragment with no windows, so that a long one can be stopped, and is never all in memory
_MIN_WINDOW = 5


class FragmentPlan(NamedTuple):
    frames: range  # of the source
    shot: range = range(0)
    # None where the source passes through. The last has the new faces: any before it lie within one long frame.
    windows: tuple[WindowSpec, ...] = ()
    is_kept: bool = False  # from the video that is continued


class DubPlan(NamedTuple):
    track: FaceTrack
    fragments: list[FragmentPlan]

    @property
    def windows(self) -> list[WindowSpec]:
        return [window_spec for fragment in self.fragments for window_spec in fragment.windows]


def plan_dub(track: FaceTrack, settings: ResolvedSettings, kept: int = 0, keyframes: Sequence[float] = ()) -> DubPlan:
    """A retake keeps `kept` of the model's frames. Cut at that video's `keyframes`, most of them can be copied."""
    clock = track.clock
    first_new = int(np.searchsorted(clock.model_frames, kept))
    starts = np.searchsorted(clock.times, np.subtract(keyframes, 1e-4)).tolist()
    plans = [FragmentPlan(frames, is_kept=True) for frames in _split(range(first_new), starts)]
    for shot in track.shots:
        if not (frames := range(max(shot.start, first_new), shot.stop)):
            continue
        if shot.skipped:
            times = np.arange(clock.times[frames.start], clock.times[frames.stop], _MAX_COPY_SECONDS)
            plans += map(FragmentPlan, _split(frames, np.searchsorted(clock.times, times).tolist()))
        else:
            is_first = not any(plan.windows for plan in plans)
            plans += _plan_shot(clock, shot.frames, frames, settings, is_first)
    if generated := [index for index, plan in enumerate(plans) if plan.windows]:
        *earlier, last = plans[generated[-1]].windows
        plans[generated[-1]] = plans[generated[-1]]._replace(windows=(*earlier, last._replace(last=True)))
    return DubPlan(track, plans)


def model_length(clock: Clock) -> int:
    """How many of the model's frames cover the video."""
    return max(round(clock.seconds * FPS), int(clock.model_frames[-1]) + 1, _MIN_WINDOW)


def _plan_shot(
    clock: Clock, shot: range, frames: range, settings: ResolvedSettings, is_first: bool
) -> Iterator[FragmentPlan]:
    """Its own chain of windows, of which the last is no longer than it has to be."""
    model_frames, overlap = clock.model_frames[frames.start : frames.stop], settings.motion_frames
    shot_start, made, end = int(clock.model_frames[shot.start]), int(model_frames[0]), int(model_frames[-1]) + 1
    start = made - overlap if made - overlap >= shot_start else shot_start  # a retake goes on from the kept frames
    skipped = overlap if start == made - overlap else 0
    longest, done = settings.first_window if is_first else settings.window, frames.start
    windows: list[WindowSpec] = []
    while made < end:
        made = min(start + longest, end)
        length = max(4 * latent_frames(made - start) - 3, _MIN_WINDOW)
        windows.append(WindowSpec(start, length, slice(skipped, made - start)))
        if (stop := frames.start + int(np.searchsorted(model_frames, made))) > done:
            yield FragmentPlan(range(done, stop), shot, tuple(windows))
            windows, done = [], stop
        start, skipped, longest = made - overlap, overlap, settings.window


def _split(frames: range, starts: list[int]) -> list[range]:
    edges = sorted({frames.start, frames.stop, *(start for start in starts if start in frames)})
    return list(map(range, edges, edges[1:]))
