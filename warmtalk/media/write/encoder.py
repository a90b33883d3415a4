"""Frames and sound to a fragmented MP4 (H.264 and AAC), one fragment per window, so that it plays as it grows.

Each fragment's frames are encoded on their own, so a resumed job continues with the same bytes, and a stream can be cut
after any fragment. The sound comes from a single encoder, so the joins have no gap.
"""

import io
import json
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from warmtalk.config.geometry import Box, Size
from warmtalk.config.settings import FPS
from warmtalk.media.read.earlier_video import PROVENANCE_TAG, KeptPart
from warmtalk.media.read.video import VideoFile
from warmtalk.media.write.soundtrack import BLOCK, LiveSoundtrack, Soundtrack

AI_NOTICE = "AI-generated video, made with warmtalk."
LEAD_FRAMES = 4  # the stream's clock starts this late, since both codecs begin before zero and a fragment cannot
REORDER_FRAMES = 2  # by which decoding runs ahead of display
KEYFRAME_INTERVAL = 2 * FPS
TIMECODE_TAG = "synopsis"  # carries a timecode and its rate to the finished file, which has a track for them

_PRESET = "veryfast"
_THREADS = 8  # fixed, because x264's output depends on the count
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP | Interpolation.BITEXACT
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "avoid_negative_ts": "disabled",
    "use_editlist": "0",
}

Packets = Callable[[], list[av.Packet]]  # waits for a video stream's packets


class FragmentEncoder:
    """Encodes a video of `size`, window by window. A resumed job gives the number of its `first_frame`.

    With a `crop`, that part of each frame is resized. A video that continues another begins with its `kept` part.
    """

    def __init__(
        self,
        size: Size,
        soundtrack: Soundtrack | LiveSoundtrack,
        crf: int,
        comment: str = "",
        first_frame: int = 0,
        *,
        provenance: dict[str, Any] | None = None,
        crop: Box | None = None,
        kept: KeptPart | None = None,
    ) -> None:
        self._size, self._soundtrack, self._crf, self._crop, self._kept = size, soundtrack, crf, crop, kept
        self._tags = {"comment": f"{AI_NOTICE} {comment}".strip()}
        self._tags |= {PROVENANCE_TAG: json.dumps(provenance)} if provenance else {}
        self._first_frame = self._next_frame = first_frame
        self._audio_packets, self._samples_done = _encode_audio(soundtrack), -BLOCK

    def encode(self, frames: NDArray[np.uint8], last: bool) -> bytes:
        """The stream's next bytes, from [n, H, W, 3] sRGB frames. The `last` take all the remaining sound."""
        if box := self._crop:
            frames = frames[:, box.top : box.bottom, box.left : box.right]
        width, height = size = self._crop.size if self._crop else self._size
        if frames.dtype != np.uint8 or frames.shape[1:] != (height, width, 3):
            raise ValueError(f"frames must be uint8 RGB at {size}, not {frames.dtype} {frames.shape}.")
        before = self._keep(self._kept) if self._kept and self._next_frame == 0 else ()
        return b"".join([*before, self._encode(frames, len(frames), last)])

    def finish(self) -> bytes:
        """A fragment with no frames, for the sound that the codec held back until a live soundtrack was closed."""
        return self._encode([], 0, last=True) if self._next_frame else b""

    def _keep(self, kept: KeptPart) -> Iterator[bytes]:
        """Packets that our own encoder wrote are copied. Any other frame is decoded, and encoded again."""
        with kept.open() as stream:
            if stream.codec_context.extradata == self._extradata() and (packets := kept.whole_packets(stream)):
                yield self._fragment(len(packets), False, partial(_copy_video, stream, packets, LEAD_FRAMES))
        video = VideoFile(kept.path, kept.name, kept.limits)
        for start in range(self._next_frame, kept.frames, KEYFRAME_INTERVAL):
            indices = range(start, min(start + KEYFRAME_INTERVAL, kept.frames))
            yield self._encode((video.frame(index, self._size) for index in indices), len(indices), last=False)

    def _extradata(self) -> bytes | None:
        return stream_parameters(partial(_encode_video, [np.zeros((16, 16, 3), np.uint8)], self._size, self._crf, 0))

    def _start_time(self, frame: int) -> Fraction:
        return Fraction(frame, FPS)

    def _decode_time(self, frame: int) -> tuple[int, int]:
        """The dts and the duration of the packet with that number."""
        return frame + LEAD_FRAMES - REORDER_FRAMES, 1

    def _encode(self, frames: Iterable[NDArray[np.uint8]], count: int, last: bool) -> bytes:
        first_pts = self._next_frame + LEAD_FRAMES
        return self._fragment(count, last, partial(_encode_video, frames, self._size, self._crf, first_pts))

    def _fragment(self, count: int, last: bool, add_video: Callable[[OutputContainer], Packets]) -> bytes:
        start, self._next_frame = self._next_frame, self._next_frame + count
        buffer = io.BytesIO()
        with av.open(buffer, "w", "mp4", container_options=_FRAGMENTED | {"fragment_index": str(start + 1)}) as out:
            out.metadata.update(self._tags)
            video_packets, audio = add_video(out), _add_audio(out, self._soundtrack)
            audio_packets = list(self._audio_until(None if last else self._next_frame))  # while x264 works
            for frame, packet in enumerate(video_packets(), start):
                packet.dts, packet.duration = self._decode_time(
                    frame
                )  # x264 would time a very short window differently
                out.mux(packet)
            for packet in audio_packets:
                packet.stream = audio
                out.mux(packet)
        return buffer.getvalue() if start == 0 else split_header(buffer.getvalue())[1]

    def _audio_until(self, end: int | None) -> Iterator[av.Packet]:
        """The next packets that begin before that frame. A resumed job encodes and drops those that it has already."""
        rate = self._soundtrack.rate
        while end is None or self._samples_done < self._start_time(end) * rate:
            if (packet := next(self._audio_packets, None)) is None:
                return
            pts = packet.pts or 0
            self._samples_done = pts + BLOCK
            if self._first_frame == 0 or pts >= self._start_time(self._first_frame) * rate:
                packet.pts = packet.dts = pts + LEAD_FRAMES * rate // FPS
                yield packet


def split_header(fragment: bytes) -> tuple[bytes, bytes]:
    """The stream's header, which only its first fragment has, and the rest."""
    end = 0
    while fragment[end + 4 : end + 8] in (b"ftyp", b"moov"):
        end += int.from_bytes(fragment[end : end + 4])
    return fragment[:end], fragment[end:]


def stream_parameters(add_video: Callable[[OutputContainer], Packets]) -> bytes | None:
    """The codec's parameters, as an MP4 stores them. Packets can follow each other only if these are equal."""
    with av.open(buffer := io.BytesIO(), "w", "mp4") as output:
        output.mux(add_video(output)())
    with av.open(io.BytesIO(buffer.getvalue()), "r", "mp4") as container:
        return container.streams.video[0].codec_context.extradata


def add_h264_stream(container: OutputContainer, size: Size, crf: int, rate: Fraction | int = FPS) -> VideoStream:
    # Stitchable: the headers do not depend on the frames, so that fragments encoded separately can be joined.
    parameters = f"keyint={math.ceil(KEYFRAME_INTERVAL * rate / FPS)}:cpu-independent=1:stitchable=1"
    stream = container.add_stream("libx264", rate, {"crf": str(crf), "preset": _PRESET, "x264-params": parameters})
    configure_h264(stream.codec_context, size)
    stream.codec_context.thread_type, stream.codec_context.thread_count = "FRAME", _THREADS
    return stream


def configure_h264(codec: VideoCodecContext, size: Size) -> None:
    codec.width, codec.height, codec.pix_fmt = size.width, size.height, "yuv420p"
    codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709


def _encode_video(
    frames: Iterable[NDArray[np.uint8]], size: Size, crf: int, first_pts: int, container: OutputContainer
) -> Packets:
    stream = add_h264_stream(container, size, crf)
    reformatter = VideoReformatter()
    video_frames = (to_video_frame(reformatter, pixels, size, pts) for pts, pixels in enumerate(frames, first_pts))
    packets = [packet for frame in video_frames for packet in stream.encode(frame)]
    return lambda: packets + stream.encode(None)


def _copy_video(source: VideoStream, packets: list[av.Packet], first_pts: int, container: OutputContainer) -> Packets:
    stream = container.add_stream_from_template(source)
    stream.time_base = Fraction(1, FPS)
    for packet in packets:
        packet.stream, packet.pts, packet.time_base = stream, first_pts + (packet.pts or 0), Fraction(1, FPS)
    return lambda: packets


def _add_audio(container: OutputContainer, soundtrack: Soundtrack | LiveSoundtrack) -> AudioStream:
    stream = container.add_stream("aac", soundtrack.rate, layout=soundtrack.layout)
    per_channel = min(96_000, 5 * soundtrack.rate)  # AAC holds at most 6 bits a sample
    stream.codec_context.bit_rate = soundtrack.channels * per_channel
    return stream


def to_video_frame(reformatter: VideoReformatter, pixels: NDArray[np.uint8], size: Size, pts: int) -> av.VideoFrame:
    frame = reformatter.reformat(
        av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
        *size,
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation=_ACCURATE,
        threads=1 if pixels.shape[1::-1] == size else _THREADS,
    )
    frame.pts, frame.time_base = pts, Fraction(1, FPS)
    return frame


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
