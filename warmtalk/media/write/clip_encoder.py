"""The fragment encoder for frames that are in a source's own format, and at its own times."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import Any

import av
from av.container import OutputContainer
from av.video.stream import VideoStream

from warmtalk.config.settings import FPS
from warmtalk.media.clock import Clock
from warmtalk.media.read.clip import ClipFormat
from warmtalk.media.read.video import VideoFile
from warmtalk.media.write.encoder import (
    LEAD_FRAMES,
    REORDER_FRAMES,
    TIMECODE_TAG,
    FragmentEncoder,
    Packets,
    add_h264_stream,
    stream_parameters,
)
from warmtalk.media.write.soundtrack import Soundtrack


class ClipEncoder(FragmentEncoder):
    def __init__(
        self,
        format: ClipFormat,
        clock: Clock,
        soundtrack: Soundtrack,
        crf: int,
        comment: str = "",
        first_frame: int = 0,
        *,
        provenance: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(format.size, soundtrack, crf, comment, first_frame, provenance=provenance)
        self._format, self._clock, self._time_base = format, clock, Fraction(1, clock.timescale)
        self._tags |= {TIMECODE_TAG: f"{format.timecode} {format.rate}"} if format.timecode else {}
        self._lead = round(Fraction(LEAD_FRAMES, FPS) * clock.timescale)
        # An MP4 gives each frame's length in the order of decoding. Lengths that vary are right only without B-frames.
        delay = REORDER_FRAMES * (clock.frame_ticks or 0)
        self._reorder_ticks = delay if delay <= self._lead else 0

    def encode_frames(self, frames: Iterable[av.VideoFrame], count: int) -> bytes:
        """The stream's next bytes. The frames become the encoder's."""
        return self._next_fragment(count, partial(self._encode_video, frames, self._next_frame))

    def copy_frames(self, earlier: VideoFile, count: int) -> bytes | None:
        """The same, of an earlier result's own packets. None if they cannot stand alone, or have other parameters."""
        wanted = self._clock.ticks[self._next_frame : self._next_frame + count].tolist()
        with av.open(f"file:{earlier.path}") as container:
            stream = container.streams.video[0]
            if stream.time_base != self._time_base or stream.codec_context.extradata != self._extradata():
                return None
            container.seek(wanted[0], stream=stream)
            packets = [packet for _, packet in zip(wanted, container.demux(stream), strict=False)]
            if sorted(packet.pts or 0 for packet in packets) != wanted or not packets[0].is_keyframe:
                return None
            return self._next_fragment(count, partial(self._copy_video, stream, packets))

    def _next_fragment(self, count: int, add_video: Callable[[OutputContainer], Packets]) -> bytes:
        return self._fragment(count, self._next_frame + count == self._clock.frames, add_video)

    def _start_time(self, frame: int) -> Fraction:
        return int(self._clock.ticks[frame]) * self._time_base

    def _decode_time(self, frame: int) -> tuple[int, int]:
        start, end = self._clock.ticks[frame : frame + 2].tolist()
        return start + self._lead - self._reorder_ticks, end - start

    def _extradata(self) -> bytes | None:
        frame = av.VideoFrame(*self._format.size, self._format.pixel_format)
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        return stream_parameters(partial(self._encode_video, [frame], 0))

    def _encode_video(self, frames: Iterable[av.VideoFrame], first: int, container: OutputContainer) -> Packets:
        stream, packets = self._add_stream(container), []
        for index, frame in enumerate(frames, first):
            frame.pts, frame.time_base = int(self._clock.ticks[index]) + self._lead, self._time_base
            packets += stream.encode(frame)
        return lambda: packets + stream.encode(None)

    def _copy_video(self, source: VideoStream, packets: list[av.Packet], container: OutputContainer) -> Packets:
        stream = container.add_stream_from_template(source)
        for packet in packets:
            packet.stream, packet.pts = stream, self._lead + (packet.pts or 0)
        return lambda: packets

    def _add_stream(self, container: OutputContainer) -> VideoStream:
        stored = self._format
        stream = add_h264_stream(container, stored.size, self._crf, stored.rate)
        codec = stream.codec_context
        stream.time_base = codec.time_base = self._time_base
        codec.pix_fmt, codec.sample_aspect_ratio = stored.pixel_format, stored.pixel_aspect
        codec.colorspace, codec.color_range = stored.matrix, stored.color_range
        codec.color_primaries, codec.color_trc = stored.primaries, stored.transfer
        if not self._reorder_ticks:
            codec.max_b_frames = 0
        stream.set_display_matrix(stored.display_matrix)
        return stream
