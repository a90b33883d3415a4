"""A text file as editors and spreadsheets save it."""

import math

import charset_normalizer

from warmtalk.errors import InputError


def decode_text(data: bytes) -> str:
    encodings = ["utf_16", "utf_16_le" if data[0] else "utf_16_be"] if b"\0" in data else ["utf_8", "cp1252"]
    # The library's statistics misjudge a file of a few lines. With these arguments, the first that decodes it wins.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError("the text is not UTF-8, UTF-16 or Windows-1252: save it as UTF-8.")
    return str(match).translate({0xFEFF: None, 0x1A: None})  # BOMs, and Ctrl-Z
