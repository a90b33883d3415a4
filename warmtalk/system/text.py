"""A text file as editors and spreadsheets save it."""

import logging
from collections.abc import Callable

import chardet

from warmtalk.errors import InputError

log = logging.getLogger(__name__)

# What Windows and Excel for Mac write. Left to choose among all that it knows, chardet misreads more short files.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "mac-roman", "gb18030", "big5hkscs", "cp932", "cp949"),
)


def decode_text(data: bytes, name: str, note: Callable[[str], object] = log.warning) -> str:
    """Any encoding but Unicode is a guess, so a note names it. `name` is the file's, for that note."""
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError("the content is not text in a known encoding: save it as UTF-8.") from error
    if not (text.isascii() or encoding.lower().startswith("utf")):
        note(f"{name} is not Unicode, and was read as {encoding}. If its text looks wrong, save it as UTF-8.")
    return text.translate({0xFEFF: None, 0x1A: None})  # BOMs, and the Ctrl-Z that ends a DOS file
