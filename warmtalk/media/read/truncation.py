"""Whether a file ends where its own structure does. FFmpeg stops at the earlier of the two, and does not tell."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO, Literal

Read = Callable[[int, int], bytes]  # (offset, count)

_SLACK = 512  # bytes: some writers count a header twice, or leave the padding out
_PLACEHOLDER = 0x7F00_0000  # a writer that cannot seek back states a length of 0, or of about 2 or 4 GiB
_MOST_CHUNKS = 100_000


def is_cut_short(file: BinaryIO, size: int) -> bool:
    read = _reader(file, size)
    head = read(0, 12)
    if head.startswith(b"OggS"):
        return _ends_inside_ogg_page(read, size)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return max(islice(_mp4_box_ends(read), _MOST_CHUNKS), default=0) > size
    return _stated_end(head, read, size) > size + _SLACK


def wav_overrun(file: BinaryIO, size: int) -> Literal["samples", "another file"] | None:
    """What follows a WAV's stated end, unless it is tags or padding. A recorder that crashes leaves samples there."""
    read = _reader(file, size)
    if (read(0, 4), read(8, 4)) != (b"RIFF", b"WAVE") or not 0 < (end := _chunk_end(read, b"data", "little")) < size:
        return None
    for start in (end, end + end % 2):  # not every writer pads a chunk
        name, length = read(start, 4), int.from_bytes(read(start + 4, 4), "little")
        if name == b"RIFF":
            return "another file"
        if name.startswith((b"ID3", b"APET")) or (re.fullmatch(rb"[ -~]{4}", name) and start + length <= size):
            return None
    return "samples" if size - end > _SLACK and any(read(end, _SLACK) + read(size - _SLACK, _SLACK)) else None


def _reader(file: BinaryIO, size: int) -> Read:
    def read(offset: int, count: int) -> bytes:
        file.seek(min(offset, size))
        return file.read(count)

    return read


def _stated_end(head: bytes, read: Read, size: int) -> int:
    """The offset at which the header says that the media ends, or 0 if it does not say."""
    match head[:4], head[8:12]:
        case b"RIFF", b"WAVE":
            return _chunk_end(read, b"data", "little")
        case b"RIFF", b"AVI ":
            length = int.from_bytes(head[4:8], "little")
            return length if length < _PLACEHOLDER else 0
        case b"RF64" | b"BW64", b"WAVE":
            length = int.from_bytes(read(28, 8), "little", signed=True)  # of the data, from the ds64 chunk
            return length if length < 1 << 62 else 0
        case b"FORM", b"AIFF" | b"AIFC":
            return _chunk_end(read, b"SSND", "big")
        case b"caff", _:
            return _chunk_end(read, b"data", "big", offset=8, width=8)
        case b"\x1a\x45\xdf\xa3", _:
            header_end = _ebml_element_end(read, 0)
            return _ebml_element_end(read, header_end) if read(header_end, 4) == b"\x18\x53\x80\x67" else 0
        case _:
            return _mp3_end(head, read, size)


def _chunk_end(read: Read, wanted: bytes, order: Literal["little", "big"], offset: int = 12, width: int = 4) -> int:
    """Each chunk is a four-byte name, a length of `width` bytes, and its data."""
    for _ in range(_MOST_CHUNKS):
        header = read(offset, 4 + width)
        if len(header) < 4 + width:
            break
        length = int.from_bytes(header[4:], order)
        offset += len(header) + length
        if header[:4] == wanted:
            return offset if length < _PLACEHOLDER else 0
        offset += length % 2 if width == 4 else 0
    return 0


def _mp4_box_ends(read: Read) -> Iterator[int]:
    offset = 0
    while len(header := read(offset, 16)) >= 8:
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:  # the box runs to the end of the file
            return
        offset += length
        if header[4:8] in (b"mdat", b"moov", b"moof"):  # phones append data of their own, which is no box
            yield offset


def _ebml_element_end(read: Read, offset: int) -> int:
    """Of a Matroska element with a four-byte ID. Its length is all ones in a live recording."""
    field = read(offset + 4, 8).ljust(8, b"\xff")
    width = 9 - field[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(field[:width]) & unknown
    return 0 if length == unknown else offset + 4 + width + length


def _mp3_end(head: bytes, read: Read, size: int) -> int:
    """From the Xing header in the first frame. An MP3 without one states no length."""
    start = 0
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=False))
    frame = read(start, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or at < 0 or int.from_bytes(frame[at + 4 : at + 8]) & 3 != 3:
        return start
    length = int.from_bytes(frame[at + 12 : at + 16])  # after the flags and the count of frames
    return length if abs(length - size) <= _SLACK else start + length  # some encoders count the tag in


def _ends_inside_ogg_page(read: Read, size: int) -> bool:
    tail = read(max(0, size - 65_536), 65_536)  # no page is longer
    _, found, page = tail.rpartition(b"OggS\0")
    if not found:
        return False
    segments = page[21] if len(page) > 21 else 0
    return len(page) < 22 + segments + sum(page[22 : 22 + segments])
