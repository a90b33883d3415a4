"""Where the media in a file begins and ends, which FFmpeg does not report. It reads only the first of several joined
files, takes a tag among samples for sound, and stops silently at the stated end or the real one, whichever is first.
"""

import re
import struct
from collections.abc import Generator, Iterator
from mmap import mmap
from typing import NamedTuple

_SLACK = 512  # bytes: some writers count a header twice, or leave the padding out
_HEADERS = (
    rb"RIFF....WAVE|RIFX....WAVE|RF64....WAVE|BW64....WAVE|riff\x2e\x91\xcf\x11|FORM....AIF|caff\0\x01\0\0|"
    rb"\.snd\0\0.{6}\0\0\0|fLaC.\0\0\x22|#!AMR(?:-WB)?\n|\xff[\xe2-\xfb].{2,4}\0{9,32}(?:Xing|Info)"
)
_TAGS = rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}|APETAGEX..\0\0.{20}|TAG[^\x01-\x08]{90}[\0 \d]{4}.{31}"
_APE_HEADER = 0x20  # the flag that tells an APE tag's header from its footer
_OGG_LAST_PAGE = 4
_NOT_ZERO = re.compile(rb"[^\0]")
_BARE_FRAME = rb"\xff[\xe0-\xff]|\x0b\x77"  # of MP3, AAC or AC-3
_BOUNDARY = re.compile(_HEADERS + b"|" + _TAGS + rb"|LIST..\0\0INFO|id3 ....ID3", re.S)
# Ogg, Matroska, AVI and ASF can hold any of the above, so only another header of their own kind ends them.
_WRAPPERS = [
    re.compile(p, re.S)
    for p in (rb"OggS\0\x02", rb"\x1aE\xdf\xa3.{1,8}B[\x82\x86]", rb"RIFF....AVI ", rb"0&\xb2u\x8ef")
]
_CHUNKS = {  # by signature: the format of a chunk's name and length, the first chunk's offset, the alignment
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), ("<4sI", 12, 2)),
    **dict.fromkeys((b"FORM", b"RIFX"), (">4sI", 12, 2)),
    b"caff": (">4sQ", 8, 1),
    b"riff": ("<4s12xQ", 40, 8),  # Wave64
}


class Segment(NamedTuple):  # a range of a file that FFmpeg can open by itself
    start: int
    end: int
    has_header: bool = True  # of a format named here
    patches: tuple[tuple[int, bytes], ...] = ()  # true lengths for that header, by offset in the file


def find_segments(data: mmap) -> Iterator[Segment]:
    """Each file that was joined into this one, without the tags around it. Raises `EOFError` if one was cut off."""
    start = 0
    while head := data[start : start + 128]:
        has_header = bool(re.match(_HEADERS, head, re.S))
        if tag := re.match(_TAGS, head, re.S):
            id3_body = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
            ape_body = int.from_bytes(head[12:16], "little") if int.from_bytes(head[23:24]) & _APE_HEADER else 0
            end = start + tag.end() + {b"ID3": id3_body, b"APE": ape_body}.get(head[:3], 0)
        elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
            yield Segment(start, end := _mp4_end(data, start))
        elif wrapper := next((each for each in _WRAPPERS if each.match(head)), None):
            yield Segment(start, end := _find(wrapper, data, _wrapper_end(data, start)))
        elif has_header and (field := _length_field(data, start)):
            end = yield from _pcm_segment(data, start, *field)
        else:
            audio = has_header or re.match(_BARE_FRAME, head)
            end = _find(_BOUNDARY, data, _flac_frames(data, start)) if start or audio else len(data)
            is_part_of_tag = end - start <= _SLACK or data[end : end + 8] == b"APETAGEX"  # its padding, or its items
            if audio or not is_part_of_tag:
                yield Segment(start, _without_mp3_padding(data, start, end), has_header)
        start = end


def _find(pattern: re.Pattern[bytes], data: mmap, start: int) -> int:
    if not (found := pattern.search(data, start)):
        return len(data)
    ape_items = found.end() - int.from_bytes(found[0][12:16], "little")  # a tag may have a footer and no header
    is_footer = found[0].startswith(b"APE") and not found[0][23] & _APE_HEADER
    return ape_items if is_footer and ape_items >= start else found.start()


def _flac_frames(data: mmap, start: int) -> int:
    """Past a FLAC's metadata, which may hold the header of its original WAV. In any other file, past the signature."""
    offset, is_last = start + 4, data[start : start + 4] != b"fLaC"
    while not is_last and offset < len(data):
        offset, is_last = offset + 4 + int.from_bytes(data[offset + 1 : offset + 4]), data[offset] >= 0x80
    return offset


def _without_mp3_padding(data: mmap, start: int, end: int) -> int:
    """Given more bytes than a Xing header counts, FFmpeg reckons the length from them, and finds the file short."""
    counts = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", data[start : start + 64], re.S)
    stated = start + int.from_bytes(counts[1]) if counts else end
    return stated if start < stated < end and not _NOT_ZERO.search(data, stated, end) else end


def _stated_end(data: mmap, base: int, length: int) -> int:
    """`base + length`, or `base` for a streaming writer's placeholder: near 2 or 4 GiB, or huge and round."""
    if base + length <= len(data) + _SLACK:
        return base + length
    is_round = length > 9e7 and any((length + 4096) % unit <= 8192 for unit in (1 << 24, 10**8))
    if is_round or 0x7F00_0000 <= length < 1 << 32:
        return base
    raise EOFError


def _length_field(data: mmap, start: int) -> tuple[int, str, int] | None:
    """Of the samples in a WAV, AIFF, CAF or AU: its offset, its format, and the offset from which it counts."""
    if (signature := data[start : start + 4]) == b".snd":
        return start + 8, ">I", start + int.from_bytes(data[start + 4 : start + 8])
    if signature not in _CHUNKS:
        return None
    chunk, first, align = _CHUNKS[signature]
    offset, number = start + first, chunk[:1] + chunk[-1:]
    while (body := offset + struct.calcsize(chunk)) <= len(data):
        name, length = struct.unpack_from(chunk, data, offset)
        base = offset if signature == b"riff" else body
        if name in (b"data", b"SSND"):
            wide = signature in (b"RF64", b"BW64")
            return (start + 28, "<Q", base) if wide else (body - struct.calcsize(number), number, base)
        offset = max(body, base + length + -length % align)
    return None


def _pcm_segment(data: mmap, start: int, field: int, number: str, base: int) -> Generator[Segment, None, int]:
    signature, empty = data[start : start + 4], base + 32  # an empty chunk may count a header of its own
    stated = _stated_end(data, base, *struct.unpack_from(number, data, field))
    end = _find(_BOUNDARY, data, stated)
    after = data[stated : stated + _SLACK]
    is_chunk = signature == b"riff" or re.match(rb"\0?(ID3|[ -~]{4}(...)?\0)", after, re.S)
    if stated > empty and (end - stated <= _SLACK or is_chunk or not _NOT_ZERO.search(data, stated, end)):
        yield Segment(start, end)
    elif end > empty:  # the length is unknown, or samples follow it, as when a recorder crashed
        outer = {b"FORM": (start + 4, struct.pack(">I", end - start - 8)), b"riff": (start + 16, b"\xff" * 8)}
        patch = field, struct.pack(number, end - base)
        yield Segment(start, end, patches=(patch, outer.get(signature, patch)))
    return end


def _mp4_end(data: mmap, start: int) -> int:
    offset = start
    while len(box := data[offset : offset + 128]) >= 8:
        if offset > start and (box[4:8] == b"ftyp" or re.match(_TAGS, box, re.S)):
            return offset
        length = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4])
        if length < 8 or (length + 1) % (1 << 31) <= 1:  # unknown: it runs to the end of the file
            return len(data)
        offset += length
        if offset > len(data) and box[4:8] in (b"mdat", b"moov", b"moof"):  # phones append data that is no box
            raise EOFError
    return len(data)


def _wrapper_end(data: mmap, start: int) -> int:
    """The earliest offset at which the next file could begin."""
    if data[start : start + 4] == b"OggS":
        page = data[data.rfind(b"OggS\0") + 5 :]  # the last: after its header, a table of lengths, and the data
        if len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
            raise EOFError
        if not page[0] & _OGG_LAST_PAGE and not any(page[-_SLACK:]):  # the space that a download had set aside
            raise EOFError
        return max(data.find(b"OggS\0\0", start, start + 4096), start + 1)  # each stream has an opening page
    if data[start : start + 4] == b"RIFF":
        return _stated_end(data, start + 8, int.from_bytes(data[start + 4 : start + 8], "little"))
    if (field := data.find(b"\x18\x53\x80\x67", start, start + 128) + 4) < 4:  # Matroska's Segment element
        return start + 1
    width = 9 - int.from_bytes(data[field : field + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[field : field + width]) & unknown
    return _stated_end(data, field + width, 0 if length == unknown else length)
