"""A source video, read by time and as a player would show it."""

from __future__ import annotations

import logging
import math
import struct
import threading
from bisect import bisect_right
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.limits import Limits
from warmtalk.config.settings import FPS, Size
from warmtalk.errors import InputError
from warmtalk.media.read import color
from warmtalk.media.read.files import check_pixels, damaged, main_stream, open_media, packets
from warmtalk.media.read.framing import fit

_KIND = "a picture or a video"
_TICK = 0.0011  # seconds: Matroska rounds its times to the millisecond
_UNSPECIFIED = 2
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UPRIGHT = {  # by a, b, c, d of the display matrix
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class Video:
    still = False

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        self._path, self._name = path.absolute(), name
        with open_media(path, name, _KIND) as container:
            stream = _video_stream(container, name)
            check_pixels(Size(stream.codec_context.width, stream.codec_context.height), name, limits)
            self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
            self._survey = _survey(container, stream, name)

        first = _Reader(self._path, name, self._survey)
        self._start, frame = first.time, first.frame
        first.close()
        self._matrix = _display_matrix(frame)
        self.size = self._shown_size(frame)
        check_pixels(self.size, name, limits)
        self.seconds = max(self._survey.end - self._start, 1 / FPS)
        self.notes: tuple[str, ...] = ()
        if frame.color_trc in color.HDR_TRANSFERS:
            self.notes = (f"{name} is HDR video, and is tone-mapped to the standard range.",)
        self._reader: _Reader | None = None
        self._lock = threading.Lock()

    def frame(self, index: int, size: Size) -> NDArray[np.uint8]:
        time = self._start + index / FPS + _TICK
        with self._lock:
            reader, self._reader = self._reader, None  # one that fails is not used again
            if reader is None or reader.time > time:
                reader = _Reader(self._path, self._name, self._survey)
            if not reader.skip_towards(time):
                self._survey.keyframes.clear()
                reader = _Reader(self._path, self._name, self._survey)
            frame = reader.advance(time)
            self._reader = reader
            image = _to_image(frame, size)
        if self._matrix in _UPRIGHT:
            image = image.transpose(_UPRIGHT[self._matrix])
        return fit(image, self._shown_size(frame), size)  # a video call changes its size as it goes

    def _shown_size(self, frame: av.VideoFrame) -> Size:
        width = max(1, round(frame.width * self._pixel_aspect))
        sideways = self._matrix in _UPRIGHT and self._matrix[0] == 0
        return Size(frame.height, width) if sideways else Size(width, frame.height)


class _Survey(NamedTuple):
    """What a video's packets tell, without being decoded."""

    keyframes: list[tuple[float, int]]  # time and packet number
    end: float
    frame_seconds: float  # for frames that carry no time
    decode_times_only: bool  # as in AVI, for which FFmpeg's guess at the others can be out of order


class _Reader:
    """Moves forward through a video, decoding only from the last keyframe before each time asked for.

    It passes over packets rather than seek, which is unreliable in files with no index.
    """

    def __init__(self, path: Path, name: str, survey: _Survey) -> None:
        self._name, self._survey = name, survey
        self._packets = _numbered_packets(path, name)
        self._position = 0  # packets read
        self._ahead: list[av.VideoFrame] = []  # decoded, but not yet shown
        self._warned = False
        if not self._decode():
            raise damaged(name)
        self.frame = self._ahead.pop(0)
        self.time = self._start_of(self.frame) or 0.0

    def skip_towards(self, time: float) -> bool:
        """False if the keyframe gave no picture in time, as those of a gradually refreshed stream do not."""
        passed = bisect_right(self._survey.keyframes, (time, math.inf))
        if not passed or (keyframe := self._survey.keyframes[passed - 1][1]) <= self._position:
            return True
        self._ahead.clear()
        starts = self._start_of(self._ahead[0]) if self._decode(skip_to=keyframe) else None
        return starts is not None and starts <= time

    def advance(self, time: float) -> av.VideoFrame:
        """The frame on screen at that time."""
        while self._ahead or self._decode():
            starts = self._start_of(self._ahead[0])
            if starts is None:
                starts = self.time + self._survey.frame_seconds
            if starts > time:
                break
            self.time, self.frame = starts, self._ahead.pop(0)
        return self.frame

    def close(self) -> None:
        self._packets.close()

    def _start_of(self, frame: av.VideoFrame) -> float | None:
        ticks = frame.dts if self._survey.decode_times_only else frame.pts
        return None if ticks is None else float(ticks * (frame.time_base or 0))

    def _decode(self, skip_to: int = 0) -> bool:
        for number, packet in self._packets:
            self._position = number + 1
            if number < skip_to:
                continue
            if number == skip_to > 0:
                packet.stream.codec_context.flush_buffers()
            try:
                self._ahead += cast(list[av.VideoFrame], packet.decode())
            except av.FFmpegError:
                if not self._warned:
                    logging.getLogger(__name__).warning("%s has damaged frames, which are skipped.", self._name)
                self._warned = True
            if self._ahead:
                return True
        return False


def _video_stream(container: InputContainer, name: str) -> av.VideoStream:
    return cast(av.VideoStream, main_stream(container, "video", name))


def _numbered_packets(path: Path, name: str) -> Generator[tuple[int, av.Packet], None, None]:
    with open_media(path, name, _KIND) as container:
        yield from enumerate(_continuous(container, _video_stream(container, name)))


def _continuous(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """MPEG streams can be joined end to end, and the clock then starts again with each."""
    shift, latest, step = 0, None, 0
    for packet in packets(container, stream):
        if container.format.name in ("mpegts", "mpeg") and packet.dts is not None and packet.pts is not None:
            if latest is not None and packet.dts + shift < latest:
                shift = latest + step - packet.dts
            packet.dts, packet.pts = packet.dts + shift, packet.pts + shift
            latest, step = packet.dts, packet.duration or packet.dts - (latest or packet.dts)
        yield packet


def _survey(container: InputContainer, stream: av.VideoStream, name: str) -> _Survey:
    keyframes: list[tuple[float, int]] = []
    end, tick, usual = -math.inf, float(stream.time_base or 0), float(1 / (stream.guessed_rate or FPS))
    number, last = 0, None
    for number, packet in enumerate(_continuous(container, stream)):
        last = packet if packet.size else last
        if packet.pts is not None and not packet.is_discard:
            time = packet.pts * tick
            end = max(end, time + ((packet.duration or 0) * tick or usual))
            if packet.is_keyframe and (not keyframes or time > keyframes[-1][0]):
                keyframes.append((time, number))
    if last is not None and not stream.codec_context.codec.intra_only and not any(bytes(last)):
        raise InputError(f"{name} ends in zeros, as an unfinished download or copy does.")
    return _Survey(keyframes, end if math.isfinite(end) else number * usual, usual, container.format.name == "avi")


def _display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    """The turn and the mirroring that the file asks for, to the nearest quarter turn."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = struct.unpack_from("5i", bytes(data))
    return tuple(np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)).tolist())


def _to_image(frame: av.VideoFrame, size: Size) -> Image.Image:
    high_definition = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    guess = "ITU709" if frame.colorspace == _UNSPECIFIED and high_definition else None  # as players do
    if color.needs_conversion(frame.color_primaries, frame.color_trc):
        scale = min(1, max(size) / min(frame.width, frame.height))  # convert no more pixels than can be used
        width, height = math.ceil(scale * frame.width), math.ceil(scale * frame.height)
        deep = frame.reformat(width, height, "rgb48le", src_colorspace=guess, interpolation=_ACCURATE)
        return color.to_srgb(cast(NDArray[np.uint16], deep.to_ndarray()), frame.color_primaries, frame.color_trc)
    image = Image.fromarray(frame.reformat(format="rgba", src_colorspace=guess, interpolation=_ACCURATE).to_ndarray())
    return color.on_white(image.convert("RGB"), image.getchannel("A"))
