"""From the faces in single frames to shots, each of which follows one face."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.geometry import Box, Focus, Size
from warmtalk.config.limits import Limits
from warmtalk.dubbing.detector import Detector, Faces
from warmtalk.dubbing.scan import Scan, find_faces, scan_video
from warmtalk.dubbing.steady import smooth_faces, steady_crops
from warmtalk.dubbing.track import FaceTrack, Shot
from warmtalk.errors import InputError
from warmtalk.media.clock import Clock
from warmtalk.media.read.clip import VideoClip, open_clip
from warmtalk.media.read.source import read_source

MIN_FACE_WIDTH = 32  # pixels: the lips of a smaller face are a few pixels high
_MIN_VIDEO_FACE = 1 / 32  # of the long side: a smaller face is found only now and then, so its dub would flicker
_MIN_SECONDS = 0.2  # for which a face must be seen
_MAX_GAP_SECONDS = 0.5  # for which it may be missed
# How far a face may go between two sightings, in its own sizes. Further, it is another face, or the same after a cut.
_JUMP, _JUMP_PER_SECOND, _MAX_JUMP = 0.15, 2.0, 0.6


def track_face(
    path: Path, limits: Limits, name: str, *, detect: Detector | None, focus: Focus | None, box: Box | None
) -> FaceTrack:
    """Follows the largest face, or that nearest the `focus`. With a `box` and no detector, the face is always there."""
    source = read_source(path, limits, name)
    clip, size = open_clip(source, name), source.size
    if isinstance(clip, VideoClip):
        scan, least = scan_video(clip, detect), max(MIN_FACE_WIDTH, round(_MIN_VIDEO_FACE * max(size)))
    else:
        scan, least = Scan(Clock.at_model_rate(1), [], [find_faces(source, detect)] if detect else []), MIN_FACE_WIDTH

    shots: list[Shot] = []
    faces, crops = np.full((2, scan.clock.frames, 4), np.nan)
    for start, stop in pairwise([0, *scan.cuts, scan.clock.frames]):
        scene = range(start, stop)
        for shot, seen in _fixed_shot(scene, box) if box else _shots(scan, scene, size, focus, least):
            if seen is not None:
                rate = len(seen) / (scan.clock.times[shot.stop] - scan.clock.times[shot.start])
                faces[shot.start : shot.stop] = smoothed = smooth_faces(seen, rate)
                crops[shot.start : shot.stop] = steady_crops(smoothed, rate, size)
            shots.append(shot)

    if all(shot.skipped for shot in shots):
        small = any(shot.faces for shot in shots)
        found = f"only faces under {least} pixels wide, which are too small to dub" if small else "no face to dub"
        raise InputError(f"{name} shows {found}. If the detector has missed one, give its place as boxes.")
    track = FaceTrack(size, scan.clock, tuple(shots), faces, crops, clip.video_size)
    chosen_by = "the one nearest the focus" if focus else "the largest"
    return replace(track, notes=(*clip.notes, *track.summary(chosen_by)))


def _fixed_shot(scene: range, box: Box) -> Iterator[tuple[Shot, Faces | None]]:
    face = (box.left + box.right) / 2, (box.top + box.bottom) / 2, *box.size
    yield Shot(scene.start, scene.stop), np.tile(face, (len(scene), 1))


@dataclass(eq=False)
class _Tracklet:
    """One face, for as long as it can be followed."""

    frames: list[int] = field(default_factory=list)  # in which it was seen
    faces: list[NDArray[np.float64]] = field(default_factory=list)

    @property
    def span(self) -> slice:
        return slice(self.frames[0], self.frames[-1] + 1)

    @property
    def typical(self) -> NDArray[np.float64]:
        return np.median(self.faces, axis=0)

    def over(self, frames: range) -> Faces:
        """With the frames in which it was missed filled in."""
        return np.column_stack([np.interp(frames, self.frames, values) for values in np.transpose(self.faces)])


def _shots(
    scan: Scan, scene: range, size: Size, focus: Focus | None, least: int
) -> Iterator[tuple[Shot, Faces | None]]:
    """The shots between two cuts, each with its face in every frame, if it has one to dub."""
    times = scan.clock.times[scene.start : scene.stop + 1]  # from here on, frames count from the scene's start
    shortest = min(_MIN_SECONDS, scan.clock.seconds) - 1e-6
    if times[-1] - times[0] < shortest:
        yield Shot(scene.start, scene.stop, "too short a shot", 0), None
        return
    tracklets = _link(scan.faces[scene.start : scene.stop], times)
    tracklets = [each for each in tracklets if times[each.span.stop] - times[each.span.start] >= shortest]
    large = [each for each in tracklets if each.typical[2] >= least]
    if focus:
        large.sort(key=lambda each: np.hypot(*each.typical[:2] - np.multiply(focus, size)))
    else:
        large.sort(key=lambda each: -each.typical[2:].prod())
    owners = _choose(large, len(scene))
    _extend_to_cuts(owners, times)

    in_view = np.zeros(len(scene), int)
    for each in tracklets:
        in_view[each.span] += 1
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(scene)]):
        shot = Shot(scene.start + start, scene.start + stop, None, int(np.median(in_view[start:stop])))
        if owners[start] >= 0:
            yield shot._replace(faces=max(shot.faces, 1)), large[owners[start]].over(range(start, stop))
        else:
            others = any(each.span.start < stop and start < each.span.stop for each in large)
            is_small = shot.faces and not others
            yield shot._replace(skipped="too small a face" if is_small else "no face"), None


def _link(faces_by_frame: list[Faces], times: NDArray[np.float64]) -> list[_Tracklet]:
    tracklets: list[_Tracklet] = []
    active: list[_Tracklet] = []
    for frame, faces in enumerate(faces_by_frame):
        active = [each for each in active if times[frame] - times[each.frames[-1] + 1] <= _MAX_GAP_SECONDS]
        unclaimed = list(faces)
        for tracklet in sorted(active, key=lambda each: -each.frames[-1]):  # one that was just seen has first choice
            last, elapsed = tracklet.faces[-1], times[frame] - times[tracklet.frames[-1]]
            jumps = [np.linalg.norm(face - last) / last[2:].max() for face in unclaimed]
            if jumps and min(jumps) <= min(_JUMP + _JUMP_PER_SECOND * elapsed, _MAX_JUMP):
                tracklet.frames.append(frame)
                tracklet.faces.append(unclaimed.pop(int(np.argmin(jumps))))
        new = [_Tracklet([frame], [face]) for face in unclaimed]
        active += new
        tracklets += new
    return tracklets


def _choose(ranked: list[_Tracklet], frames: int) -> NDArray[np.int64]:
    """For each frame, the index of the tracklet to dub, or -1. They come best first.

    A listener is not dubbed while the speaker's face is hidden, and a passer-by does not take over from the speaker.
    """
    outranked, candidates = np.zeros(frames, bool), []
    for index, tracklet in enumerate(ranked):
        if outranked[tracklet.span].mean() <= 0.5:
            candidates.append(index)
        outranked[tracklet.span] = True
    owners = np.full(frames, -1)
    for index in sorted(candidates, key=lambda index: -len(ranked[index].frames)):
        span = owners[ranked[index].span]
        if (span < 0).mean() > 0.5:
            span[span < 0] = index
    return owners


def _extend_to_cuts(owners: NDArray[np.int64], times: NDArray[np.float64]) -> None:
    """A face that is missed for a moment beside a cut is taken to be there."""
    if len(owned := np.flatnonzero(owners >= 0)):
        first, last = owned[0], owned[-1]
        if times[first] - times[0] <= _MIN_SECONDS:
            owners[:first] = owners[first]
        if times[-1] - times[last + 1] <= _MIN_SECONDS:
            owners[last:] = owners[last]
