"""A source frame by frame, at its own times and in its own pixel format, so that most of it can be left untouched."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.geometry import MAX_OUTPUT_SIDE, Size
from warmtalk.config.settings import FPS
from warmtalk.media.clock import Clock
from warmtalk.media.planes import LUMA_WEIGHTS, Plane, YuvCoding, copy_frame, planes_of
from warmtalk.media.read.color import HDR_TRANSFERS
from warmtalk.media.read.display import UNSPECIFIED, display_matrix, is_high_definition
from warmtalk.media.read.interlace import deinterlace
from warmtalk.media.read.source import Source
from warmtalk.media.read.video import VideoFile

_BT709, _BT601 = 1, 6  # in H.273
_BROWSER_FORMATS = ("yuv420p", "yuvj420p")
_X264_FORMATS = tuple(name for kind in (420, 422, 444) for name in (f"yuv{kind}p", f"yuvj{kind}p", f"yuv{kind}p10le"))
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP | Interpolation.BITEXACT
_SLACK = 1e-4  # seconds: frames that are closer than this count as one

# Gives a frame when it is called. The decoder runs on one thread, and this, which may be slow, on any.
LazyFrame = Callable[[], av.VideoFrame]


class ClipFormat(NamedTuple):
    """How a clip's frames are stored, and so how the result's are. Colours are in H.273's codes."""

    size: Size
    pixel_format: str = "yuv420p"
    matrix: int = _BT709
    color_range: int = ColorRange.MPEG
    primaries: int = _BT709
    transfer: int = _BT709
    pixel_aspect: Fraction = Fraction(1)
    display_matrix: tuple[int, ...] | None = None  # FFmpeg's nine numbers
    rate: Fraction = Fraction(FPS)  # nominal
    timecode: str | None = None  # of the first frame


class Clip(ABC):
    size: Size  # as it is shown: upright, in square pixels
    format: ClipFormat
    notes: tuple[str, ...] = ()  # how the result will differ from the source
    _orientation: tuple[int, ...] = (1, 0, 0, 1)

    @abstractmethod
    def reader(self, clock: Clock) -> Callable[[int], LazyFrame]:
        """Frames by number, in `format`, and not to be changed. Each reader is quick only when it moves forward."""

    @property
    def video_size(self) -> Size:
        """Of the result, as it is shown."""
        width, height = self.format.size
        width = round(width * self.format.pixel_aspect)
        return Size(width, height) if self._orientation[0] else Size(height, width)

    @cached_property
    def coding(self) -> YuvCoding:
        stored = self.format
        guessed = _BT709 if is_high_definition(*stored.size) else _BT601
        full_range = stored.color_range == ColorRange.JPEG or stored.pixel_format.startswith("yuvj")
        bits = av.VideoFormat(stored.pixel_format).components[0].bits
        return YuvCoding(stored.matrix if stored.matrix in LUMA_WEIGHTS else guessed, full_range, bits)

    def upright(self, frame: av.VideoFrame) -> list[Plane]:
        """Views of its planes, turned as a player would turn them."""
        a, b, c, d = self._orientation
        return [plane[::d, ::a] if a else plane.T[::b, ::c] for plane in planes_of(frame)]

    def _convert_to_default_format(self, name: str) -> None:
        shrink = max(1, max(self.size) / MAX_OUTPUT_SIDE)
        size = Size(*(max(2, round(side / shrink) // 2 * 2) for side in self.size))
        self.format = ClipFormat(size)
        if size != self.size:
            limit = f"sides of at most {MAX_OUTPUT_SIDE}" if shrink > 1 else "even sides"
            self.notes += (_size_note(name, self.size, size, limit),)

    def _from_rgb(self, image: Image.Image) -> av.VideoFrame:
        size = self.format.size
        if image.size == self.size and max(self.size) <= MAX_OUTPUT_SIDE:
            image = image.crop((0, 0, *size))  # an odd row or column goes, so that the rest stays sharp
        return av.VideoFrame.from_ndarray(np.asarray(image), "rgb24").reformat(
            *size, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG, interpolation=_ACCURATE
        )


class StillClip(Clip):
    def __init__(self, picture: Source, name: str) -> None:
        self.size, self._picture = picture.size, picture
        self._convert_to_default_format(name)

    def reader(self, clock: Clock) -> Callable[[int], LazyFrame]:
        frame = self._from_rgb(Image.fromarray(self._picture.frame(0, self.size)))
        return lambda index: lambda: frame


class VideoClip(Clip):
    def __init__(self, video: VideoFile) -> None:
        self.video, self.size = video, video.size
        with video.cursor().at(video.start) as reader:
            first = reader.frame
        primaries, transfer = video.display.color_codes(first)
        self._stored_size, stored = Size(first.width, first.height), first.format.name
        nearest = re.sub(r"p1[246]le$", "p10le", stored)  # ProRes 4444 has 12 bits, and H.264 at most 10
        self._is_converted = (
            nearest not in _X264_FORMATS
            or first.colorspace not in (UNSPECIFIED, *LUMA_WEIGHTS)
            or transfer in HDR_TRANSFERS
            or any(video.display.crop)
        )
        if self._is_converted:
            self._convert_to_default_format(video.name)
        else:
            size = _whole_chroma_samples(self._stored_size, nearest)
            colors = first.colorspace, first.color_range, primaries, transfer
            self.format = ClipFormat(size, nearest, *colors, video.display.pixel_aspect, display_matrix(first))
            self._orientation = video.display.orientation
            if size != self._stored_size:
                self.notes += (_size_note(video.name, self.size, self.video_size, "even sides"),)
        self.format = self.format._replace(rate=video.rate, timecode=video.timecode)
        if stored not in _BROWSER_FORMATS:
            self.notes += (_format_note(video.name, stored, self.format.pixel_format),)

    def reader(self, clock: Clock) -> Callable[[int], LazyFrame]:
        cursor = self.video.cursor(threaded=True)

        def read(index: int) -> LazyFrame:
            with cursor.at(self.video.start + clock.times[index] + _SLACK) as reader:
                frame, following = reader.frame, reader.following
            return lambda: self._in_format(deinterlace(frame, following, self.video.field_order))

        return read

    def decode(self) -> Iterator[tuple[float, av.VideoFrame]]:
        """Every frame that is shown, as it is stored, with its seconds from the first. It may add a note."""
        cursor = self.video.cursor(threaded=True)
        resized = f"{self.video.name} changes its size as it goes, and all of it is resized to {self.size}."
        time: float | None = self.video.start
        while time is not None:
            with cursor.at(time + _SLACK) as reader:
                shown, frame, time = time, reader.frame, reader.following_time
            if self.video.display.size(frame) != self.size and resized not in self.notes:
                self.notes += (resized,)
            yield shown - self.video.start, frame

    def clock(self, times: list[float]) -> Clock:
        """From the times that `decode` gave. A last frame whose length the file does not say has the usual one."""
        end = self.video.seconds if self.video.seconds > times[-1] + _SLACK else times[-1] + 1 / self.video.rate
        return Clock.from_seconds([*times, end], self.video.time_base)

    def thumbnail(self, frame: av.VideoFrame, size: Size) -> NDArray[np.uint8]:
        """One of the frames that `decode` gave, upright and in sRGB."""
        return np.asarray(self.video.display.to_image(frame, size, quick=True).resize(size, Image.Resampling.BILINEAR))

    def _in_format(self, frame: av.VideoFrame) -> av.VideoFrame:
        if self._is_converted:
            return self._from_rgb(self.video.display.to_image(frame, self.size))
        wanted = (*self._stored_size, self.format.pixel_format)
        if (frame.width, frame.height, frame.format.name) != wanted:  # a video call changes its size as it goes
            frame = frame.reformat(*wanted, interpolation=_ACCURATE)
        return frame if self.format.size == self._stored_size else copy_frame(frame, self.format.size)


def open_clip(source: Source, name: str) -> Clip:
    return VideoClip(source) if isinstance(source, VideoFile) else StillClip(source, name)


def fit_within(size: Size, long_side: int) -> Size:
    """That shape, made smaller if it has to be."""
    scale = min(1, long_side / max(size))
    return Size(*(math.ceil(scale * side - 1e-6) for side in size))


def _whole_chroma_samples(size: Size, pixel_format: str) -> Size:
    """H.264 cannot store an odd row or column where two of them share their colour."""
    across, down = 1 if "444" in pixel_format else 2, 2 if "420" in pixel_format else 1
    return Size(size.width // across * across, size.height // down * down)


def _size_note(name: str, size: Size, result: Size, limit: str) -> str:
    return f"{name} is {size}, and the result is {result}, since the video needs {limit}."


def _format_note(name: str, stored: str, result: str) -> str:
    note = f"The result keeps {name}'s {stored}"
    if result != stored:
        note = f"{name} is stored as {stored}, and the result as {result}"
    return f"{note}." if result in _BROWSER_FORMATS else f"{note}, which few browsers can play."
