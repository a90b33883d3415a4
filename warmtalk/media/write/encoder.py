"""Frames and sound to a fragmented MP4 (H.264 and AAC), one fragment per window, so that it plays as it grows.

Each fragment's frames are encoded on their own, so a resumed job continues with the same bytes, and a stream can be cut
after any fragment. The sound comes from a single encoder, so the joins have no gap.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from warmtalk.config.geometry import Size
from warmtalk.config.settings import FPS
from warmtalk.media.write.soundtrack import BLOCK, LiveSoundtrack, Soundtrack

AI_NOTICE = "AI-generated video, made with warmtalk."
LEAD_FRAMES = 4  # the stream's clock starts this late, since both codecs begin before zero and a fragment cannot

_PRESET = "veryfast"
_THREADS = 8  # fixed, because x264's output depends on the count
_REORDER_FRAMES = 2  # by which decoding runs ahead of display
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP | Interpolation.BITEXACT
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "avoid_negative_ts": "disabled",
    "use_editlist": "0",
}


class FragmentEncoder:
    """Encodes a video window by window. A resumed job gives the number of its `first_frame`."""

    def __init__(
        self, size: Size, soundtrack: Soundtrack | LiveSoundtrack, crf: int, comment: str = "", first_frame: int = 0
    ) -> None:
        self._size, self._soundtrack, self._crf = size, soundtrack, crf
        self._comment = f"{AI_NOTICE} {comment}".strip()
        self._first_frame = self._next_frame = first_frame
        self._audio_packets = _encode_audio(soundtrack)

    def encode(self, frames: NDArray[np.uint8], last: bool) -> bytes:
        """The next fragment, from [n, H, W, 3] sRGB frames. The `last` one takes all the remaining sound."""
        if frames.dtype != np.uint8 or frames.shape[1:] != (self._size.height, self._size.width, 3):
            raise ValueError(f"frames must be uint8 RGB at {self._size}, not {frames.dtype} {frames.shape}.")
        start, self._next_frame = self._next_frame, self._next_frame + len(frames)
        buffer = io.BytesIO()
        with av.open(buffer, "w", "mp4", container_options=_FRAGMENTED | {"fragment_index": str(start + 1)}) as out:
            out.metadata["comment"] = self._comment
            video, audio = _add_video(out, self._size, self._crf), _add_audio(out, self._soundtrack)
            pictures = _video_frames(frames, start + LEAD_FRAMES)
            video_packets = [packet for picture in pictures for packet in video.encode(picture)]
            audio_packets = list(self._audio_until(None if last else self._next_frame))  # while x264 works
            for dts, packet in enumerate(video_packets + video.encode(None), start + LEAD_FRAMES - _REORDER_FRAMES):
                packet.dts, packet.duration = dts, 1  # x264 would time a very short window differently
                out.mux(packet)
            for packet in audio_packets:
                packet.stream = audio
                out.mux(packet)
        return buffer.getvalue() if start == 0 else split_header(buffer.getvalue())[1]

    def finish(self) -> bytes:
        """A fragment with no frames, for the sound that the codec held back until a live soundtrack was closed."""
        no_frames = np.zeros((0, self._size.height, self._size.width, 3), np.uint8)
        return self.encode(no_frames, last=True) if self._next_frame else b""

    def _audio_until(self, end: int | None) -> Iterator[av.Packet]:
        """The next packets that begin before that frame. A resumed job encodes and drops those that it has already."""
        start, samples_per_frame = self._first_frame, self._soundtrack.rate // FPS
        for packet in self._audio_packets:
            if packet is None:
                return
            pts = packet.pts or 0
            if start == 0 or pts >= start * samples_per_frame:
                packet.pts = packet.dts = pts + LEAD_FRAMES * samples_per_frame
                yield packet
            if end is not None and pts + BLOCK >= end * samples_per_frame:
                return


def split_header(fragment: bytes) -> tuple[bytes, bytes]:
    """The stream's header, which only its first fragment has, and the rest."""
    end = 0
    while fragment[end + 4 : end + 8] in (b"ftyp", b"moov"):
        end += int.from_bytes(fragment[end : end + 4])
    return fragment[:end], fragment[end:]


def _add_video(container: OutputContainer, size: Size, crf: int) -> VideoStream:
    # Stitchable: the headers do not depend on the frames, so that fragments encoded separately can be joined.
    options = {"crf": str(crf), "preset": _PRESET, "x264-params": f"keyint={2 * FPS}:cpu-independent=1:stitchable=1"}
    stream = container.add_stream("libx264", FPS, options)
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt = size.width, size.height, "yuv420p"
    codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    codec.thread_type, codec.thread_count = "FRAME", _THREADS
    return stream


def _add_audio(container: OutputContainer, soundtrack: Soundtrack | LiveSoundtrack) -> AudioStream:
    stream = container.add_stream("aac", soundtrack.rate, layout=soundtrack.layout)
    per_channel = min(96_000, 5 * soundtrack.rate)  # AAC holds at most 6 bits a sample
    stream.codec_context.bit_rate = soundtrack.channels * per_channel
    return stream


def _video_frames(frames: NDArray[np.uint8], first_pts: int) -> Iterator[av.VideoFrame]:
    reformatter = VideoReformatter()
    for pts, pixels in enumerate(frames, first_pts):
        frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=_ACCURATE,
            threads=1,
        )
        frame.pts, frame.time_base = pts, Fraction(1, FPS)
        yield frame


def _encode_audio(soundtrack: Soundtrack | LiveSoundtrack) -> Iterator[av.Packet | None]:
    """None stands for sound that has not arrived yet."""
    with av.open(io.BytesIO(), "w", "mp4") as unused:
        encoder, pts = _add_audio(unused, soundtrack), 0
        for block in soundtrack:
            if not len(block):
                yield None
                continue
            frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", soundtrack.layout)
            frame.sample_rate = soundtrack.rate
            frame.pts, frame.time_base = pts, Fraction(1, soundtrack.rate)
            yield from encoder.encode(frame)
            pts += len(block)
        yield from encoder.encode(None)
