"""What each window takes from a video that is dubbed: one frame as its picture, and the colours of every frame."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.settings import FPS, ResolvedSettings
from warmtalk.config.windows import WindowSpec
from warmtalk.media.lab import measure_colors

Pixels = NDArray[np.uint8]  # [height, width, RGB]
Item = TypeVar("Item")

BLANK_CONTRAST = 3.0  # of 255: a frame with less is black, white or one flat colour
_FAINT = 1 / 3  # of the most contrast in its window: such a frame is deep in a fade
_FADE_FRAMES, _FADE_RISE = 3, 1.03  # a fade-in goes on while the contrast rises by that factor within that many frames
_BACKWARD_STEP = 4 * FPS
_MAX_OVERRUN = FPS // 2  # frames by which the speech may outlast the video, and still end as the video does


class SourceWindow(NamedTuple):
    picture: Pixels
    colors: NDArray[np.float32] | None  # what each frame is matched to: [standard deviation and mean, Lab, frames]
    frames: list[Pixels] | Pixels  # the source's own, if their motion is kept or there is a mask. The last is held
    mask: NDArray[np.bool_] | None = None  # [latent frames, rows, columns]: outside it, the latent is the source's


class _Measurements(NamedTuple):
    contrast: float
    colors: NDArray[np.float32]


class Footage:
    """A source video of `length` frames, dubbed into `dubbed_length`. `quick_frame` is a cheaper, rougher `frame`.

    What a window gets does not depend on the windows before it, so a resumed job gets the same.
    """

    def __init__(
        self,
        frame: Callable[[int], Pixels],
        quick_frame: Callable[[int], Pixels],
        length: int,
        dubbed_length: int,
        settings: ResolvedSettings,
    ) -> None:
        self._frame = lru_cache(settings.motion_frames + 1)(frame)  # windows overlap, and going back in a video is slow
        self._measure = cache(lambda index: _measure(quick_frame(index)))
        self._length, self._dubbed_length, self._settings = length, dubbed_length, settings

    def windows(self, window_specs: Sequence[WindowSpec]) -> Iterator[SourceWindow]:
        return read_ahead(self._read, window_specs)

    def _read(self, window_spec: WindowSpec) -> SourceWindow:
        indices = [self._source_index(window_spec.start + offset) for offset in range(window_spec.length)]
        chosen = self._choose_picture(indices[0])
        if self._settings.color_reference == "first-frame":
            colors = [self._first_colors] * len(indices)
        else:
            colors = [self._measure(index).colors for index in indices]
        wanted = indices if self._settings.keep_motion else []
        frames = {index: self._frame(index) for index in sorted({chosen, *wanted})}
        return SourceWindow(frames[chosen], np.stack(colors, axis=-1), [frames[index] for index in wanted])

    def _source_index(self, index: int) -> int:
        """A video that ends in black must not leave the rest of the speech in the dark."""
        if index < self._length or self._dubbed_length <= self._length + _MAX_OVERRUN:
            return min(index, self._length - 1)
        return self._last_clear

    def _choose_picture(self, start: int) -> int:
        """The first clear frame, be it past a blank window's end: its motion frames then lead into that shot."""
        if self._settings.color_reference == "first-frame" and self._contrast(start) >= BLANK_CONTRAST:
            return start  # as upstream
        found = first_clear_frame(self._contrast, range(start, self._length), self._settings.window)
        return self._last_clear if found is None else found

    @cached_property
    def _first_colors(self) -> NDArray[np.float32]:
        return measure_colors(self._frame(self._choose_picture(0)))

    @cached_property
    def _last_clear(self) -> int:
        def contrast_going_back(index: int) -> float:
            for earlier in range(index - index % _BACKWARD_STEP, index):  # a video is decoded forwards
                self._measure(earlier)
            return self._contrast(index)

        found = first_clear_frame(contrast_going_back, range(self._length)[::-1], self._settings.window)
        return self._length - 1 if found is None else found  # no frame is better than another

    def _contrast(self, index: int) -> float:
        return self._measure(index).contrast


def read_ahead(read: Callable[[Item], SourceWindow], windows: Sequence[Item]) -> Iterator[SourceWindow]:
    """Read on another thread, from now on and one window ahead, so that the GPU does not wait for the decoder."""
    reader = ThreadPoolExecutor(1, "warmtalk-source")

    def one_ahead(reading: Future[SourceWindow]) -> Iterator[SourceWindow]:
        for window in windows[1:]:
            ready, reading = reading.result(), reader.submit(read, window)
            yield ready
        yield reading.result()

    return one_ahead(reader.submit(read, windows[0]))


def first_clear_frame(contrast_of: Callable[[int], float], indices: Sequence[int], lookahead: int) -> int | None:
    """The first that is not blank, not faint beside the `lookahead` frames from there, and not still fading in."""
    at = next((at for at, index in enumerate(indices) if contrast_of(index) >= BLANK_CONTRAST), None)
    if at is None:
        return None
    least = max(BLANK_CONTRAST, _FAINT * max(map(contrast_of, indices[at : at + lookahead])))
    while contrast_of(indices[at]) < least:
        at += 1
    while max(map(contrast_of, indices[at : at + 1 + _FADE_FRAMES])) > _FADE_RISE * contrast_of(indices[at]):
        at += 1
    return indices[at]


def contrast(pixels: Pixels) -> float:
    """The largest standard deviation of a colour channel, over blocks, so that noise counts for nothing."""
    side = max(1, min(pixels.shape[:2]) // 32)
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    bands = pixels[: rows * side, : columns * side].reshape(rows, side, -1).mean(axis=1, dtype=np.float32)
    return float(bands.reshape(-1, side, 3).mean(axis=1).std(axis=0).max())


def _measure(pixels: Pixels) -> _Measurements:
    return _Measurements(contrast(pixels), measure_colors(pixels))
