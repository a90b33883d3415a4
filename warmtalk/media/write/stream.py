"""A video that can be watched as it grows: one fragment of an MP4 for each window, and the whole file at the end.

Each fragment's pictures are encoded apart, so a resumed job continues with the very same bytes. The sound comes from
one encoder, so the joins have no gap. The whole file is the same packets in an ordinary MP4: nothing is encoded twice.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from warmtalk.config.settings import FPS, Size
from warmtalk.errors import GenerationError
from warmtalk.media.write.encoder import add_audio, add_video, audio_frames, label, video_frames
from warmtalk.media.write.soundtrack import BLOCK, Soundtrack
from warmtalk.system.atomic import AtomicFile

LEAD = 4  # frames. The stream's clock starts this late, since both codecs begin before zero and a fragment cannot.
_REORDERING = 2  # frames by which decoding runs ahead of showing
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "avoid_negative_ts": "disabled",
    "use_editlist": "0",
}


class Fragments:
    """Encodes a video of `frames` frames window by window. A resumed job says how many are `done` already."""

    def __init__(self, size: Size, soundtrack: Soundtrack, frames: int, crf: int, comment: str, done: int = 0) -> None:
        self._size, self._soundtrack, self._frames, self._crf, self._comment = size, soundtrack, frames, crf, comment
        self._done = done
        self._sound = _encoded(soundtrack)

    def encode(self, frames: NDArray[np.uint8]) -> bytes:
        """The stream's next bytes, from the next [n, H, W, 3] frames."""
        first, self._done = self._done, self._done + len(frames)
        written = io.BytesIO()
        with av.open(written, "w", "mp4", container_options=_FRAGMENTED | {"fragment_index": str(first + 1)}) as out:
            label(out, self._comment)
            video, audio = add_video(out, self._size, self._crf), add_audio(out, self._soundtrack)
            pictures = chain(video_frames(frames, first + LEAD), [None])
            packets = [packet for picture in pictures for packet in video.encode(picture)]
            for number, packet in enumerate(packets, first + LEAD - _REORDERING):
                packet.dts, packet.duration = number, 1  # x264 would time a very short window differently
                out.mux(packet)
            for packet in self._sound_between(first, self._done):
                packet.stream = audio
                out.mux(packet)
        return written.getvalue() if first == 0 else _without_header(written.getvalue())

    def _sound_between(self, first: int, end: int) -> Iterator[av.Packet]:
        """The packets that start within these frames. A resumed job passes over those before, to reach the same."""
        per_frame = self._soundtrack.rate // FPS
        for packet in self._sound:
            start = packet.pts or 0
            if first == 0 or start >= first * per_frame:
                packet.pts = packet.dts = start + LEAD * per_frame
                yield packet
            if end < self._frames and start + BLOCK >= end * per_frame:
                return


def write_whole(stream: Path, path: Path, frames: int) -> None:
    """Copy a finished stream into an ordinary MP4, which appears only when it is whole."""
    with av.open(f"file:{stream}", format="mp4") as source, closing(AtomicFile(path)) as draft:
        # The movie counts time in samples, so that the edit list trims the encoder's padding exactly.
        options = {"movflags": "+faststart", "movie_timescale": str(source.streams.audio[0].rate)}
        found = 0
        with av.open(f"file:{draft.path}", "w", "mp4", container_options=options) as whole:
            whole.metadata["comment"] = source.metadata["comment"]
            copies = [whole.add_stream_from_template(track) for track in source.streams]
            for packet in source.demux():
                if packet.pts is None or packet.dts is None or packet.is_corrupt:
                    continue
                found += packet.stream.type == "video"
                lead = round(LEAD / (FPS * packet.time_base))
                packet.pts, packet.dts = packet.pts - lead, packet.dts - lead
                packet.stream = copies[packet.stream.index]
                whole.mux(packet)
        if found != frames:
            raise GenerationError(f"The video's stored windows are damaged: they hold {found} of its {frames} frames.")
        draft.publish()


def _encoded(soundtrack: Soundtrack) -> Iterator[av.Packet]:
    with av.open(io.BytesIO(), "w", "mp4") as unused:
        encoder = add_audio(unused, soundtrack)
        for frame in audio_frames(soundtrack):
            yield from encoder.encode(frame)
        yield from encoder.encode(None)


def _without_header(mp4: bytes) -> bytes:
    start = 0
    while mp4[start + 4 : start + 8] in (b"ftyp", b"moov"):
        start += int.from_bytes(mp4[start : start + 4])
    return mp4[start:]
