"""Telling a video that warmtalk finished from one that has been damaged since, and from anybody else's.

Tags cannot tell, since editors copy them. So a finished MP4 ends with a seal: a `uuid` box, which players skip, with
one SHA-256 of the header and one of the media. An edit rewrites the header. A bad disk or a broken copy does not.
"""

import hashlib
import mmap
import re
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import av

from warmtalk.media.read.earlier_video import PROVENANCE_TAG
from warmtalk.media.write.encoder import AI_NOTICE

Condition = Literal["intact", "damaged", "foreign"]  # foreign: edited, or never ours

_SEAL_BYTES = 88
_SEAL_START = struct.pack(">I4s16s", _SEAL_BYTES, b"uuid", uuid.UUID("c1a7e0d2-5b3f-4e86-9a41-7d20f6b8e501").bytes)
_ZEROED = bytes(256)  # neither H.264 nor AAC has such a run
_NOT_ZERO = re.compile(rb"[^\0]")
_OUR_TAGS = {"major_brand", "minor_version", "compatible_brands", "encoder", "comment", "timecode", PROVENANCE_TAG}


class _Box(NamedTuple):
    kind: bytes
    start: int
    end: int  # as its header states, so past the end of a file that is cut short


def seal_video(path: Path) -> None:
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            media = next(box for box in _boxes(data) if box.kind == b"mdat")
            seal = _SEAL_START + _sha256(data, 0, media.start) + _sha256(data, media.start, len(data))
        file.seek(0, 2)
        file.write(seal)


def is_our_video(path: Path) -> bool:
    """True if replacing it loses nobody's work."""
    return video_condition(path) != "foreign"


def video_condition(path: Path) -> Condition:
    """Reads the whole of a video of ours, and decodes nothing."""
    if not path.stat().st_size:
        return "damaged"
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        boxes = list(_boxes(data))
        media = next((box for box in boxes if box.kind == b"mdat"), None)
        has_header = [box.kind for box in boxes[:2]] == [b"ftyp", b"moov"]
        if media is None:  # nothing can play it
            is_empty = not _NOT_ZERO.search(data, boxes[1].end + 16 if has_header else 0)
            return "damaged" if is_empty or data[-_SEAL_BYTES:].startswith(_SEAL_START) else "foreign"
        if not has_header or data.find(AI_NOTICE.encode(), 0, boxes[1].end) < 0:
            return "foreign"
        if data[media.end : media.end + len(_SEAL_START)] == _SEAL_START and media.end + _SEAL_BYTES <= len(data):
            header_hash, media_hash = struct.unpack_from("32s32s", data, media.end + len(_SEAL_START))
            if header_hash != _sha256(data, 0, media.start) or len(data) > media.end + _SEAL_BYTES:
                return "foreign"
            return "intact" if media_hash == _sha256(data, media.start, media.end) else "damaged"

        # The seal is lost, or this is a saved stream or a video of release 0.1.0, which have none.
        if not _has_our_header(path, data, boxes):
            return "foreign"
        is_zeroed = any(data.find(_ZEROED, box.start, box.end) >= 0 for box in boxes if box.kind == b"mdat")
        if is_zeroed or boxes[-1].end != len(data):
            return "damaged"
        layout = b" ".join(box.kind for box in boxes[2:])
        return "intact" if re.fullmatch(rb"(free )?mdat|moof mdat( moof mdat)*", layout) else "foreign"


def _has_our_header(path: Path, data: mmap.mmap, boxes: list[_Box]) -> bool:
    """Our movies count time in audio samples, which a program that copies the tags does not keep."""
    field = boxes[1].start + 16  # in mvhd: its version, flags and two dates come before the timescale
    timescale = int.from_bytes(data[field + 20 : field + 24] if data[field] else data[field + 12 : field + 16])
    try:
        with av.open(f"file:{path}", format="mp4") as container:
            streams, is_stream = container.streams, boxes[2].kind == b"moof"
            if (len(streams.video), len(streams.audio)) != (1, 1) or container.metadata.keys() - _OUR_TAGS:
                return False
            return is_stream or timescale == streams.audio[0].rate
    except (av.FFmpegError, UnicodeError):
        return False


def _boxes(data: mmap.mmap) -> Iterator[_Box]:
    start = 0
    while len(header := data[start : start + 16]) >= 8:
        length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if length < 8:
            return
        yield _Box(header[4:8], start, start + length)
        start += length


def _sha256(data: mmap.mmap, start: int, end: int) -> bytes:
    with memoryview(data)[start:end] as view:
        return hashlib.sha256(view).digest()
