"""An MP4's subtitle track (3GPP timed text), and the SRT file beside the video, which is a copy of that track."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import OutputContainer

from warmtalk.config.script import Cue, format_timestamp
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.write.encoder import AI_NOTICE
from warmtalk.system.digests import sha256_of
from warmtalk.system.outputs import check_output, output_file

log = logging.getLogger(__name__)

_MILLISECOND = Fraction(1, 1000)
_MAX_TEXT_BYTES = 2**16 - 1  # a sample starts with the length of its text, in 16 bits
_HASH_ATTRIBUTE = "user.warmtalk.sha256"


def add_subtitle_track(output: OutputContainer, subtitles: Sequence[Cue]) -> None:
    """Call it once the other streams have been added. The muxer holds the packets until their turn."""
    stream: Any = output.add_stream("mov_text")
    stream.codec_context.subtitle_header = b"[Script Info]\n"  # no style of our own: the player's applies
    stream.time_base = stream.codec_context.time_base = _MILLISECOND
    for start, end, text in subtitles:
        encoded = text.encode()[:_MAX_TEXT_BYTES]
        packet = av.Packet(len(encoded).to_bytes(2) + encoded)
        packet.stream, packet.time_base = stream, _MILLISECOND
        packet.pts = packet.dts = round(start * 1000)
        packet.duration = round(end * 1000) - round(start * 1000)
        output.mux(packet)


def cut_subtitles(subtitles: Iterable[Cue], seconds: float) -> list[Cue]:
    """Those of a video of that length, so that their track does not make it any longer."""
    last = int(seconds * 1000) / 1000
    return [cue._replace(end=min(cue.end, last)) for cue in subtitles if cue.start < last]


def format_srt(subtitles: Iterable[Cue]) -> bytes:
    blocks = (
        f"{number}\n{format_timestamp(start)} --> {format_timestamp(end)}\n{text}\n\n"
        for number, (start, end, text) in enumerate(subtitles, 1)
    )
    return "".join(blocks).encode()


def read_subtitle_track(video: Path) -> list[Cue]:
    """Empty unless the video has a track that warmtalk wrote."""
    with suppress(av.FFmpegError, OSError, UnicodeError), av.open(f"file:{video}", format="mp4") as container:
        if container.streams.subtitles and container.metadata.get("comment", "").startswith(AI_NOTICE):
            return [
                Cue(float(packet.pts * tick), float((packet.pts + (packet.duration or 0)) * tick), text)
                for packet in container.demux(subtitles=0)
                if packet.pts is not None and (tick := packet.time_base)
                if (text := bytes(packet)[2:].decode(errors="replace"))  # an empty one ends the one before it
            ]
    return []


def srt_path(video: Path) -> Path:
    """Where players look for it."""
    return video.with_suffix(".srt")


def check_srt_output(video: Path, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
    if video.suffix.lower() == ".srt":
        raise InputError(f"{video} is the name for the subtitles: end the video's in .mp4.")
    check_output(srt_path(video), lambda path: _is_our_srt(path, video), inputs, overwrite=overwrite)


def write_srt(video: Path, *, overwrite: bool = False, earlier: bytes = b"") -> None:
    """Beside a video that has subtitles. `earlier` are those of a video that it has just replaced."""

    def is_ours(path: Path) -> bool:
        return _is_our_srt(path, video) or path.read_bytes() == earlier

    content = format_srt(read_subtitle_track(video))
    try:
        with output_file(srt_path(video), is_ours, overwrite=overwrite) as partial:
            partial.write_bytes(content)
            with suppress(OSError, AttributeError):  # not every system has them
                os.setxattr(partial, _HASH_ATTRIBUTE, sha256_of(partial).encode())
    except OSError as error:
        raise GenerationError(f"{srt_path(video)} could not be written: {error.strerror}.") from error


@contextmanager
def srt_beside(video: Path, *, overwrite: bool = False) -> Iterator[None]:
    """Around the writing of a video. If that has subtitles, their file follows it."""
    earlier = format_srt(read_subtitle_track(video)) if os.path.isfile(srt_path(video)) else b""  # noqa: PTH113
    yield
    if read_subtitle_track(video):
        write_srt(video, overwrite=overwrite, earlier=earlier)
    elif earlier:
        log.warning("%s belongs to the video that was replaced, and players will still show it.", srt_path(video))


def _is_our_srt(path: Path, video: Path) -> bool:
    """SRT has no room for a seal. So it must equal its video's track or, once that is gone, the hash in its inode."""
    with suppress(OSError, AttributeError):
        if os.getxattr(path, _HASH_ATTRIBUTE) == sha256_of(path).encode():
            return True
    return sha256_of(path) == hashlib.sha256(format_srt(read_subtitle_track(video))).hexdigest()
