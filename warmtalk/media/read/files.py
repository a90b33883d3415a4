"""Opening a user's file: by its content, and with no way for it to reach anything else."""

import mmap
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from warmtalk.config.geometry import Size
from warmtalk.config.limits import Limits, check_size
from warmtalk.errors import InputError
from warmtalk.media.read.segments import Segment, find_segments

# Only formats that hold their own media. Playlists, manifests and picture sequences are left out.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,dv,eac3,flac,flv,h264,hevc,ivf,loas,matroska,mov,mp3,mpeg,mpegts,"
    "mpegvideo,mxf,nistsphere,nut,ogg,rm,tta,w64,wav,wv,yuv4mpegpipe"
)
# Tags in a legacy encoding are common. Before version 19, PyAV refuses the file for them unless told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")
BLANK_BYTES = 256
_COPY_BYTES = 1 << 20


class UnknownFormatError(InputError):
    """FFmpeg could not open a file, or one of its segments."""


def check_file(path: Path, name: str, limits: Limits) -> None:
    """Refuse what can be refused without a decoder."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise InputError(f"{name} is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file.")
        if status.st_size == 0:
            raise InputError(f"{name} is empty (0 bytes).")
        check_size(status.st_size, name, limits)
        with path.open("rb") as file:
            if file.read(32).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(_PLAYLISTS):
                raise InputError(f"{name} is a playlist, and the files that it lists are never opened.")
    except FileNotFoundError:
        raise InputError(f"{name} does not exist (looked for {path}).") from None
    except OSError as error:
        raise unreadable_error(name, error) from error


def check_pixels(size: Size, name: str, limits: Limits) -> None:
    if size.width * size.height > limits.megapixels * 1e6:
        raise InputError(f"{name} is too large: {size} pixels, and the limit is {limits.megapixels:g} megapixels.")


def list_segments(path: Path, name: str) -> list[Segment]:
    """The files that were joined into this one: nearly always one. A file that was cut off is refused."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not size:
                raise InputError(f"{name} is empty (0 bytes).")
            with mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ) as data:
                return list(find_segments(data)) or [Segment(0, size, has_header=data[:3] == b"ID3")]
    except EOFError:
        raise truncated_error(name) from None
    except OSError as error:
        raise unreadable_error(name, error) from error


@contextmanager
def open_media(path: Path, segment: Segment, name: str, kind: str) -> Iterator[InputContainer]:
    """Open audio or video. `kind` completes "is not ..." in the refusal of any other content.

    FFmpeg gets a range of a descriptor and may use no other protocol. It never sees the name, which it would read as a
    URL, as a pattern, and as a hint of the format.
    """
    try:
        with ExitStack() as stack:
            file: BinaryIO = stack.enter_context(path.open("rb", buffering=0))
            options = {"start": str(segment.start), "end": str(segment.end)}
            if segment.patches and os.pread(file.fileno(), 4, segment.start + 8) == b"WAVE":
                options["ignore_length"] = "1"  # the only demuxer that can be told so, which saves the copy
            elif segment.patches:
                file, options = stack.enter_context(_patched_copy(file, segment)), {}
            options |= {"fd": str(file.fileno()), "protocol_whitelist": "subfile,fd", "format_whitelist": _DEMUXERS}
            try:
                container = av.open("subfile:fd:", container_options=options, **_ANY_TAGS)
            except av.FFmpegError as error:
                other = f"{name} is not {kind} in any format that can be decoded."
                raise UnknownFormatError(str(damaged_error(name)) if segment.has_header else other) from error
            yield stack.enter_context(container)
    except av.FFmpegError as error:
        raise damaged_error(name) from error
    except OSError as error:
        raise unreadable_error(name, error) from error


@contextmanager
def _patched_copy(file: BinaryIO, segment: Segment) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as copy:
        for offset in range(segment.start, segment.end, _COPY_BYTES):
            copy.write(os.pread(file.fileno(), min(_COPY_BYTES, segment.end - offset), offset))
        for offset, patch in segment.patches:
            copy.seek(offset - segment.start)
            copy.write(patch)
        copy.seek(0)
        yield copy


def main_stream(container: InputContainer, kind: str, name: str) -> Stream:
    """The "audio" or "video" track that a player would choose. The demuxer skips the others from here on."""
    tracks = [s for s in container.streams if s.type == kind and not s.disposition & Disposition.attached_pic]
    if not tracks:
        raise InputError(f"{name} has no {'audio' if kind == 'audio' else 'picture or video'} in it.")
    decodable = [track for track in tracks if track.codec_context is not None]
    if not decodable:
        raise InputError(f"{name} holds {kind} in a codec that cannot be decoded.")
    chosen = max(decodable, key=lambda track: bool(track.disposition & Disposition.default))
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    return chosen


def packets(container: InputContainer, stream: Stream, name: str) -> Iterator[av.Packet]:
    """A stream's packets, then the empty one that drains its decoder."""
    try:
        for packet in container.demux(stream):
            if packet.size:  # an empty packet with a time repeats a frame, and would drain the decoder early
                yield packet
            elif packet.pts is None and packet.dts is None:
                yield packet
                return  # PyAV would go on to streams that appeared midway, and fail on them
    except av.FFmpegError as error:
        raise damaged_error(name) from error


def is_blank(path: Path, end: int) -> bool:
    """Whether the bytes before `end` are zeros, as is the space that an unfinished download has set aside."""
    with path.open("rb") as file:
        return end >= BLANK_BYTES and os.pread(file.fileno(), BLANK_BYTES, end - BLANK_BYTES) == bytes(BLANK_BYTES)


def unfinished_error(name: str) -> InputError:
    return InputError(f"{name} ends in zeros, as an unfinished download or copy does.")


def truncated_error(name: str) -> InputError:
    return InputError(f"{name} is truncated: it ends before its header says that it should.")


def damaged_error(name: str) -> InputError:
    return InputError(f"{name} is damaged or incomplete, and cannot be decoded.")


def unreadable_error(name: str, error: OSError) -> InputError:
    return InputError(f"{name} cannot be read: {error.strerror}.")
