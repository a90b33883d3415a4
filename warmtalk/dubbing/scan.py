"""One pass over a source: the time of each frame, the cuts, and the faces in each frame."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import av
import numpy as np

from warmtalk.config.geometry import Size
from warmtalk.dubbing.cuts import MIN_CUT_CHANGE, ChangeMeter, find_cuts
from warmtalk.dubbing.detector import Detector, Faces
from warmtalk.media.clock import Clock
from warmtalk.media.read.clip import VideoClip, fit_within
from warmtalk.media.read.source import Source
from warmtalk.system.prefetch import results_in_order, thread_count

DETECTION_SIDE = 640  # at which a face that is a twenty-fourth of the long side wide is always found
_PICTURE_SIDE = 1920  # for a second look at a single picture, such as a slide with a small presenter
_STRIDE_SECONDS = 0.1  # between the frames that are always searched
_STEADY = 0.08  # of its width: a face that has moved less over a stride is interpolated
_FLASH_SECONDS = 0.15  # the longest
_THREADS = 12


class Scan(NamedTuple):
    clock: Clock
    cuts: list[int]  # the frames that start a new scene
    faces: list[Faces]  # in each frame, in the source's pixels; empty without a detector


def find_faces(source: Source, detect: Detector) -> Faces:
    """In a picture, or in a video's first clear frame."""
    for side in (DETECTION_SIDE, _PICTURE_SIDE):
        size = fit_within(source.size, side)
        faces = _rescale(detect(source.frame(source.cover or 0, size)), size, source.size)
        if len(faces) or size == source.size:
            break
    return faces


def scan_video(clip: VideoClip, detect: Detector | None) -> Scan:
    times: list[float] = []
    changes: list[float] = []
    size, threads = fit_within(clip.size, DETECTION_SIDE), thread_count(_THREADS)

    def strides() -> Iterator[list[av.VideoFrame]]:
        """The first frame alone, and then the frames up to each that is always searched, or that may be a cut."""
        change_of, frames, searched = ChangeMeter(), [], -np.inf
        for time, frame in clip.decode():
            changes.append(change_of(frame))
            times.append(time)
            frames.append(frame)
            if time - searched > _STRIDE_SECONDS - 0.005 or changes[-1] > MIN_CUT_CHANGE:
                yield frames
                frames, searched = [], time
        if frames:
            yield frames

    def search(frame: av.VideoFrame) -> Faces:
        faces = _rescale(detect(clip.thumbnail(frame, size)), size, clip.size) if detect else np.zeros((0, 4))
        return faces[np.argsort(faces[:, 0])]

    def searches(executor: ThreadPoolExecutor) -> Iterator[Future[list[Faces]]]:
        before = None
        for *between, last in strides():
            after = executor.submit(search, last)  # queued first, so the task that waits for it cannot starve it
            yield executor.submit(_fill_in, search, between, before or after, after)
            before = after

    with ThreadPoolExecutor(threads, "warmtalk-faces") as executor:
        faces = [each for stride in results_in_order(searches(executor), 2 * threads) for each in stride]
    clock = clip.clock(times)
    return Scan(clock, _without_flashes(find_cuts(changes), clock, faces), faces)


def _without_flashes(cuts: list[int], clock: Clock, faces: list[Faces]) -> list[int]:
    """A camera's flash looks like cuts close together, through which the faces stay where they are."""
    is_close = np.diff(clock.times[cuts], prepend=-np.inf, append=np.inf) < _FLASH_SECONDS
    return [
        cut
        for cut, is_paired in zip(cuts, is_close[:-1] | is_close[1:], strict=True)
        if not (is_paired and len(faces[cut]) and _are_steady(faces[cut - 1], faces[cut]))
    ]


def _fill_in(
    search: Callable[[av.VideoFrame], Faces], between: list[av.VideoFrame], before: Future[Faces], after: Future[Faces]
) -> list[Faces]:
    """The faces of a stride's frames. Those `between` are searched only if something has happened."""
    first, last = before.result(), after.result()
    if _are_steady(first, last):
        return list(np.linspace(first, last, len(between) + 2)[1:])
    return [*map(search, between), last]


def _are_steady(first: Faces, last: Faces) -> bool:
    return first.shape == last.shape and bool((np.abs(last - first) <= _STEADY * first[:, 2:3]).all())


def _rescale(faces: Faces, size: Size, target: Size) -> Faces:
    return faces * np.tile(np.divide(target, size), 2)
