"""Opening a user's file: by its content, and with no way for it to reach anything else."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from warmtalk.config.limits import Limits, check_size
from warmtalk.config.settings import Size
from warmtalk.errors import InputError
from warmtalk.media.read.truncation import is_cut_short, wav_overrun

# Only formats that hold their own media. Playlists, manifests and picture sequences are left out.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,dv,eac3,flac,flv,h264,hevc,ivf,loas,matroska,mov,mp3,mpeg,mpegts,"
    "mpegvideo,mxf,nistsphere,nut,ogg,rm,tta,w64,wav,wv,yuv4mpegpipe"
)
# Tags in a legacy encoding are common. Before version 19, PyAV refuses the file for them unless told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")
_SIGNATURES = (b"FORM", b"fLaC", b"OggS", b"ID3", b"caff", b"\x1a\x45\xdf\xa3")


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
            if is_cut_short(file, status.st_size):
                raise truncated(name)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist (looked for {path}).") from None
    except OSError as error:
        raise unreadable(name, error) from error


def check_pixels(size: Size, name: str, limits: Limits) -> None:
    if size.width * size.height > limits.megapixels * 1e6:
        raise InputError(f"{name} is too large: {size} pixels, and the limit is {limits.megapixels:g} megapixels.")


@contextmanager
def open_media(path: Path, name: str, kind: str) -> Iterator[InputContainer]:
    """Open audio or video. `kind` completes "is not ..." in the refusal of any other content.

    FFmpeg gets a descriptor and may use no other protocol. It never sees the name, which it would read as a URL,
    as a pattern, and as a hint of the format.
    """
    try:
        with path.open("rb", buffering=0) as file:
            head, overrun = file.read(36), wav_overrun(file, os.fstat(file.fileno()).st_size)
            if overrun == "another file":
                raise InputError(f"{name} is several WAV files end to end: join them with an audio program.")
            file.seek(0)
            options = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "format_whitelist": _DEMUXERS}
            if overrun or (head.startswith(b"RF64") and not any(head[28:])):  # the second was written to a pipe
                options["ignore_length"] = "1"
            try:
                container = av.open("fd:", container_options=options, **_ANY_TAGS)
            except av.FFmpegError as error:
                if head.startswith(_SIGNATURES) or head[4:8] == b"ftyp" or head[8:12] in (b"WAVE", b"AVI "):
                    raise damaged(name) from error
                raise InputError(f"{name} is not {kind} in any format that can be decoded.") from error
            with container:
                yield container
    except av.FFmpegError as error:
        raise damaged(name) from error
    except OSError as error:
        raise unreadable(name, error) from error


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


def packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """A stream's packets, then the empty one that drains its decoder."""
    for packet in container.demux(stream):
        if packet.size:  # an empty packet with a time repeats a frame, and would drain the decoder early
            yield packet
        elif packet.pts is None and packet.dts is None:
            yield packet
            return  # PyAV would go on to streams that appeared midway, and fail on them


def truncated(name: str) -> InputError:
    return InputError(f"{name} is truncated: it ends before its header says that it should.")


def damaged(name: str) -> InputError:
    return InputError(f"{name} is damaged or incomplete, and cannot be decoded.")


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name} cannot be read: {error.strerror}.")
