"""A JPEG is whole if it has all its pixels, whether or not its end marker follows them.

Pillow refuses a file without the marker; given one, libjpeg silently fills in whatever is missing.
"""

import io
import re
from typing import BinaryIO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_END_OF_IMAGE = b"\xff\xd9"
_END_OF_SCANS = re.compile(rb"\xff[^\0\xc4\xcc\xd0-\xd7\xda\xdb\xdd\xff]")  # any marker that a scan does not use
_SCAN_HEADER = re.compile(rb"\xff\xda\0(?:\x08\x01..|\x0a\x02.{4}|\x0c\x03.{6}|\x0e\x04.{8})...", re.S)
_FILL_COLORS = (128, (128, 128, 128))  # of the blocks that libjpeg had no data for


def load_jpeg(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Decode `image`, which was opened from `file`. Raises `OSError` if it was cut off."""
    file.seek(0)
    JpegImageFile(file)  # reads the headers, and with them any thumbnail
    first_scan = file.tell()
    file.seek(0)
    data = file.read()
    end = found.start() if (found := _END_OF_SCANS.search(data, first_scan)) else len(data)
    progressive = bool(image.info.get("progressive"))
    if data[end : end + 2] == _END_OF_IMAGE:
        image.load()
        if progressive or image.getpixel((-1, -1)) not in _FILL_COLORS:
            return image

    scans = data[: min(end, len(data[:end].rstrip(b"\0")) + 8)]  # an unfinished download may be padded with zeros
    scans = scans.rstrip(b"\xff")  # half a marker
    if progressive and _final_coefficients(scans[first_scan - 16 :]) < 64 * len(image.getbands()):
        raise OSError("scans are missing")
    # If the decoder needs anything beyond the data, its result depends on what is there.
    ending = _END_OF_IMAGE if progressive else b""
    one, other = (JpegImageFile(io.BytesIO(scans + 32 * filler + ending)) for filler in (b"\0\0", b"\xb6\x9d"))
    if one.tobytes() != other.tobytes():
        raise OSError("pixels are missing")
    return one


def _final_coefficients(scans: bytes) -> int:
    """How many of a block's 64 coefficients, over all components, a progressive JPEG gives down to their last bit."""
    headers = _SCAN_HEADER.findall(scans)
    return sum(count * (last - first + 1) for _, _, _, _, count, *_, first, last, bits in headers if not bits & 0x0F)
