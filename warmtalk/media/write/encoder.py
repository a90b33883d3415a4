"""H.264 and AAC, interleaved into any container that takes them."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from warmtalk.config.settings import FPS, Size
from warmtalk.media.write.soundtrack import Soundtrack

AI_NOTICE = "AI-generated video, made with warmtalk."

_PRESET = "veryfast"
_THREADS = 8  # fixed, because x264's picture depends on the count
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP | Interpolation.BITEXACT


class Encoder:
    """Adds a video and an audio stream to an open container, and keeps the sound level with the frames."""

    def __init__(self, container: OutputContainer, size: Size, soundtrack: Soundtrack, crf: int, comment: str) -> None:
        self._container = container
        label(container, comment)
        self._video, self._audio = add_video(container, size, crf), add_audio(container, soundtrack)
        self._soundtrack, self._sound = soundtrack, audio_frames(soundtrack)
        self._frames = self._samples = 0

    def encode(self, frames: NDArray[np.uint8]) -> None:
        """Take the next [n, H, W, 3] sRGB frames."""
        for frame in video_frames(frames, first=self._frames):
            self._container.mux(self._video.encode(frame))
            self._frames += 1
            self._encode_sound(until=self._frames * self._soundtrack.rate // FPS)

    def finish(self) -> None:
        self._encode_sound(until=self._soundtrack.samples)
        self._container.mux(self._video.encode(None))
        self._container.mux(self._audio.encode(None))

    def _encode_sound(self, until: int) -> None:
        while self._samples < until and (frame := next(self._sound, None)) is not None:
            self._container.mux(self._audio.encode(frame))
            self._samples += frame.samples


def label(container: OutputContainer, comment: str) -> None:
    container.metadata["comment"] = f"{AI_NOTICE} {comment}".strip()


def add_video(container: OutputContainer, size: Size, crf: int) -> VideoStream:
    # Stitchable: the headers do not depend on the pictures, so that pieces encoded apart can be joined.
    options = {"crf": str(crf), "preset": _PRESET, "x264-params": f"keyint={2 * FPS}:cpu-independent=1:stitchable=1"}
    stream = container.add_stream("libx264", FPS, options)
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt = size.width, size.height, "yuv420p"
    codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    codec.thread_type, codec.thread_count = "FRAME", _THREADS
    return stream


def add_audio(container: OutputContainer, soundtrack: Soundtrack) -> AudioStream:
    stream = container.add_stream("aac", soundtrack.rate, layout=soundtrack.layout)
    per_channel = min(96_000, 5 * soundtrack.rate)  # AAC holds at most 6 bits a sample
    stream.codec_context.bit_rate = soundtrack.channels * per_channel
    return stream


def video_frames(frames: NDArray[np.uint8], first: int) -> Iterator[av.VideoFrame]:
    """[n, H, W, 3] sRGB pixels as the encoder takes them, numbered from `first`."""
    reformatter = VideoReformatter()
    for number, pixels in enumerate(frames, first):
        frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=_ACCURATE,
            threads=1,
        )
        frame.pts, frame.time_base = number, Fraction(1, FPS)
        yield frame


def audio_frames(soundtrack: Soundtrack) -> Iterator[av.AudioFrame]:
    start = 0
    for block in soundtrack:
        frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", soundtrack.layout)
        frame.sample_rate = soundtrack.rate
        frame.pts, frame.time_base = start, Fraction(1, soundtrack.rate)
        yield frame
        start += len(block)
