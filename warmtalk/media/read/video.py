"""A source video, read by time and as a player would show it."""

from __future__ import annotations

import copy
import logging
import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from fractions import Fraction
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from warmtalk.config.geometry import CENTRE, Focus, Size
from warmtalk.config.limits import Limits
from warmtalk.config.settings import FPS
from warmtalk.errors import InputError
from warmtalk.media.footage import BLANK_CONTRAST, contrast, first_clear_frame
from warmtalk.media.read.display import Display, needs_dolby_vision
from warmtalk.media.read.files import (
    check_pixels,
    damaged_error,
    list_segments,
    main_stream,
    open_media,
    packets,
    unfinished_error,
)
from warmtalk.media.read.framing import resize_and_crop
from warmtalk.media.read.interlace import deinterlace, field_order
from warmtalk.media.read.timecode import find_timecode

_KIND = "a picture or a video"
_TICK = 0.0011  # seconds: Matroska rounds its times to the millisecond
_Opener = Callable[[], AbstractContextManager[InputContainer]]
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore a WebM's alpha plane


class VideoFile:
    still = False

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        segment, *others = list_segments(path, name)
        self.path, self.name = path.absolute(), name
        open_file = self._open = partial(open_media, self.path, segment, name, _KIND)
        with open_file() as container:
            self.has_sound = bool(container.streams.audio)
            stream = _video_stream(container, name)
            if others:
                raise InputError(f"{name} is several video files joined end to end: join them with a video editor.")
            if needs_dolby_vision(stream):
                raise InputError(f"{name} is Dolby Vision with no HDR10 or HLG layer: export it as SDR or HDR10.")
            check_pixels(Size(stream.codec_context.width, stream.codec_context.height), name, limits)
            self._index = _index_packets(container, stream, name)
            with closing(_Reader(open_file, name, self._index)) as reader:
                self.start, frame = reader.time, reader.frame
            self.display = Display(stream, frame)
            self.field_order = field_order(stream, frame)
            self.time_base, self.rate = Fraction(stream.time_base or 1), Fraction(stream.guessed_rate or FPS)
            self.timecode = find_timecode(container)
        self.size = self.display.size(frame)
        check_pixels(self.size, name, limits)
        self.seconds = max(self._index.end - self.start, 1 / FPS)
        self.notes = self.display.notes(frame, name)
        if frame.interlaced_frame or self.field_order:
            self.notes += (f"{name} is interlaced, and is deinterlaced.",)
        self._held_frames = 0
        # Quick frames are read ahead of the others, and one reader would have to go back for each of those.
        self._cursor, self._quick_cursor = self.cursor(), self.cursor()

    def cursor(self, threaded: bool = False) -> _Cursor:
        """`threaded` decodes several frames at once, which pays if most of them are read."""
        return _Cursor(partial(_Reader, self._open, self.name, self._index, threaded), self._index)

    @property
    def keyframe_times(self) -> list[float]:
        return [time - self.start for time, _ in self._index.keyframes]

    def frame(self, index: int, size: Size, focus: Focus = CENTRE) -> NDArray[np.uint8]:
        with self._cursor.at(self._time_of(index)) as reader:
            frame = deinterlace(reader.frame, reader.following, self.field_order)
            image = self.display.to_image(frame, size)
        return resize_and_crop(image, self.display.size(frame), size, focus)

    def quick_frame(self, index: int, size: Size, focus: Focus = CENTRE) -> NDArray[np.uint8]:
        """Good enough to measure, and several times as fast for a large video."""
        with self._quick_cursor.at(self._time_of(index)) as reader:
            image = self.display.to_image(frame := reader.frame, size, quick=True)
        return resize_and_crop(image, self.display.size(frame), size, focus)

    @cached_property
    def cover(self) -> int | None:
        shrink = max(1, min(self.size) // 64)
        size = Size(*(side // shrink for side in self.size))
        contrast_of = cache(lambda index: contrast(self.quick_frame(index, size)))
        return first_clear_frame(contrast_of, range(round(self.seconds * FPS)), lookahead=1)

    @cached_property
    def blank(self) -> bool:
        if self.cover is not None:
            return False
        colors = [self.quick_frame(index, Size(1, 1)) for index in range(0, round(self.seconds * FPS), FPS // 5)]
        return bool(np.ptp(colors, axis=0).max() < BLANK_CONTRAST)

    def delayed(self, frames: int) -> VideoFile:
        delayed = copy.copy(self)
        delayed._held_frames, delayed.seconds = self._held_frames + frames, self.seconds + frames / FPS
        return delayed

    def _time_of(self, index: int) -> float:
        return self.start + max(index - self._held_frames, 0) / FPS + _TICK


class _Cursor:
    """A place in a video, which is quick to move forward. Going back means reading the file again from its start."""

    def __init__(self, open_reader: Callable[[], _Reader], index: _PacketIndex) -> None:
        self._open_reader, self._index = open_reader, index
        self._reader: _Reader | None = None
        self._lock = threading.Lock()

    @contextmanager
    def at(self, time: float) -> Iterator[_Reader]:
        with self._lock:
            reader, self._reader = self._reader, None  # one that fails is not used again
            if reader is None or reader.time > time:
                reader = self._open_reader()
            if not reader.skip_towards(time):
                self._index.keyframes.clear()
                reader = self._open_reader()
            reader.advance(time)
            self._reader = reader
            yield reader


class _PacketIndex(NamedTuple):
    """What is known from a video's packets, without decoding them."""

    keyframes: list[tuple[float, int]]  # time and packet number
    end: float
    frame_seconds: float  # for frames that carry no time
    decode_times_only: bool  # as in AVI, for which FFmpeg's guess at the others can be out of order


class _Reader:
    """Moves forward through a video, decoding only from the last keyframe before each time asked for.

    It skips packets rather than seek, which is unreliable in files with no index.
    """

    def __init__(self, open_file: _Opener, name: str, index: _PacketIndex, threaded: bool = False) -> None:
        self._name, self._index = name, index
        self._packets = _numbered_packets(open_file, name, threaded)
        self._position = 0  # packets read
        self._buffered: list[av.VideoFrame] = []  # decoded, but not yet due
        self._warned = False
        if not self._decode():
            raise damaged_error(name)
        self.frame = self._buffered.pop(0)
        self.time = self._start_of(self.frame) or 0.0

    def skip_towards(self, time: float) -> bool:
        """False if the keyframe gave no picture in time, as those of a gradually refreshed stream do not."""
        passed = bisect_right(self._index.keyframes, (time, math.inf))
        if not passed or (keyframe := self._index.keyframes[passed - 1][1]) <= self._position:
            return True
        self._buffered.clear()
        starts = self._start_of(self._buffered[0]) if self._decode(skip_to=keyframe) else None
        return starts is not None and starts <= time

    @property
    def following(self) -> av.VideoFrame | None:
        return self._buffered[0] if self._buffered else None

    @property
    def following_time(self) -> float | None:
        """When the next frame starts, or None at the end."""
        if not (self._buffered or self._decode()):
            return None
        starts = self._start_of(self._buffered[0])
        return self.time + self._index.frame_seconds if starts is None else starts

    def advance(self, time: float) -> None:
        """To the frame on screen at that time."""
        while (starts := self.following_time) is not None and starts <= time:
            self.time, self.frame = starts, self._buffered.pop(0)

    def close(self) -> None:
        self._packets.close()

    def _start_of(self, frame: av.VideoFrame) -> float | None:
        ticks = frame.dts if self._index.decode_times_only else frame.pts
        return None if ticks is None else float(ticks * (frame.time_base or 0))

    def _decode(self, skip_to: int = 0) -> bool:
        for number, packet, decoder in self._packets:
            self._position = number + 1
            if number < skip_to:
                continue
            if number == skip_to > 0:
                decoder.flush_buffers()
            try:
                self._buffered += decoder.decode(packet)
            except av.FFmpegError:
                if not self._warned:
                    logging.getLogger(__name__).warning("%s has damaged frames, which are skipped.", self._name)
                self._warned = True
            if self._buffered:
                return True
        return False


def _video_stream(container: InputContainer, name: str) -> av.VideoStream:
    return cast(av.VideoStream, main_stream(container, "video", name))


def _numbered_packets(
    open_file: _Opener, name: str, threaded: bool
) -> Generator[tuple[int, av.Packet, av.VideoCodecContext], None, None]:
    with open_file() as container:
        stream = _video_stream(container, name)
        decoder = _decoder(stream)
        if threaded:
            decoder.thread_type = "AUTO"
        for number, packet in enumerate(_monotonic_packets(container, stream, name)):
            yield number, packet, decoder


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    default = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or default.name not in _ALPHA_DECODERS:
        return default
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[default.name], "r"))
    decoder.colorspace, decoder.color_range = default.colorspace, default.color_range
    return decoder


def _monotonic_packets(container: InputContainer, stream: av.VideoStream, name: str) -> Iterator[av.Packet]:
    """MPEG streams can be joined end to end, and the clock then starts again with each."""
    shift, latest, step = 0, None, 0
    for packet in packets(container, stream, name):
        if container.format.name in ("mpegts", "mpeg") and packet.dts is not None and packet.pts is not None:
            if latest is not None and packet.dts + shift < latest:
                shift = latest + step - packet.dts
            packet.dts, packet.pts = packet.dts + shift, packet.pts + shift
            latest, step = packet.dts, packet.duration or packet.dts - (latest or packet.dts)
        yield packet


def _index_packets(container: InputContainer, stream: av.VideoStream, name: str) -> _PacketIndex:
    keyframes: list[tuple[float, int]] = []
    end, tick, frame_seconds = -math.inf, float(stream.time_base or 0), float(1 / (stream.guessed_rate or FPS))
    number, last = 0, None
    for number, packet in enumerate(_monotonic_packets(container, stream, name)):
        last = packet if packet.size else last
        if packet.pts is not None and not packet.is_discard:
            time = packet.pts * tick
            end = max(end, time + ((packet.duration or 0) * tick or frame_seconds))
            if packet.is_keyframe and (not keyframes or time > keyframes[-1][0]):
                keyframes.append((time, number))
    if last is not None and not stream.codec_context.codec.intra_only and not any(bytes(last)):
        raise unfinished_error(name)
    return _PacketIndex(
        keyframes, end if math.isfinite(end) else number * frame_seconds, frame_seconds, container.format.name == "avi"
    )
