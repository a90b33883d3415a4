"""A live session's frames one at a time, as H.264 access units and PCM, and a recording of those very bytes."""

import io
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from warmtalk.config.geometry import Box, Size
from warmtalk.config.settings import FPS
from warmtalk.media.write.encoder import (
    KEYFRAME_INTERVAL,
    LEAD_FRAMES,
    FragmentEncoder,
    Packets,
    configure_h264,
    to_video_frame,
)
from warmtalk.media.write.soundtrack import LiveSoundtrack

_SLICES = 4  # x264's threads each take a slice of one frame, where they would otherwise each hold a frame back
# Baseline is what every WebRTC and WebCodecs decoder takes.
_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "profile": "baseline"}


class EncodedFrame(NamedTuple):
    picture: bytes  # one access unit, in Annex B
    keyframe: bool
    sound: bytes  # 16-bit little-endian mono


class FrameEncoder:
    """Each frame comes out as it goes in. With a `crop`, that part of it is resized to `size`."""

    def __init__(self, size: Size, crf: int, crop: Box | None = None) -> None:
        self._size, self._crop, self._reformatter = size, crop, VideoReformatter()
        self._codec = codec = av.CodecContext.create("libx264", "w")
        configure_h264(codec, size)
        codec.time_base, codec.framerate = Fraction(1, FPS), Fraction(FPS)
        codec.thread_type, codec.thread_count = "SLICE", _SLICES
        codec.options = _OPTIONS | {"crf": str(crf), "x264-params": f"keyint={KEYFRAME_INTERVAL}:scenecut=0"}
        codec.open()

    def encode(self, index: int, pixels: NDArray[np.uint8], sound: NDArray[np.float32]) -> EncodedFrame:
        if box := self._crop:
            pixels = pixels[box.top : box.bottom, box.left : box.right]
        (packet,) = self._codec.encode(to_video_frame(self._reformatter, pixels, self._size, index))
        samples = np.rint(sound * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2")
        return EncodedFrame(bytes(packet), packet.is_keyframe, samples.tobytes())


class FrameRecorder(FragmentEncoder):
    """Puts frames that are encoded already into a fragmented MP4. Only their sound is encoded again, as AAC."""

    def __init__(self, size: Size, sample_rate: int, comment: str = "") -> None:
        self._sound = LiveSoundtrack(sample_rate)
        super().__init__(size, self._sound, crf=0, comment=comment)
        self._first_picture = b""

    def record(self, frames: list[EncodedFrame], last: bool) -> bytes:
        """The stream's next bytes."""
        for frame in frames:
            self._first_picture = self._first_picture or frame.picture
            self._sound.append(np.divide(np.frombuffer(frame.sound, "<i2"), 2**15, dtype=np.float32))
        if last:
            self._sound.close()
        if not self._first_picture:
            return b""
        return self._fragment(len(frames), last, partial(self._copy, frames, self._next_frame + LEAD_FRAMES))

    def _copy(self, frames: list[EncodedFrame], first_pts: int, container: OutputContainer) -> Packets:
        with av.open(io.BytesIO(self._first_picture), "r", "h264") as first:  # which has the SPS and the PPS
            stream = container.add_stream_from_template(first.streams.video[0])
        stream.time_base = Fraction(1, FPS)
        packets = [av.Packet(frame.picture) for frame in frames]
        for pts, (packet, frame) in enumerate(zip(packets, frames, strict=True), first_pts):
            packet.stream, packet.pts, packet.time_base = stream, pts, Fraction(1, FPS)
            packet.is_keyframe = frame.keyframe
        return lambda: packets
