"""A script: a file with the words to speak. Each way into warmtalk reads it, and gives the request its `text`."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from warmtalk.errors import InputError
from warmtalk.request.files import StrPath
from warmtalk.speech.cues import is_timed
from warmtalk.system.text import decode_text

log = logging.getLogger(__name__)

SCRIPT_HELP = "A file with the words to speak, in place of the audio: plain text, Markdown, SRT or WebVTT."
MAX_SCRIPT_BYTES = 10**6

_DOCUMENTS = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"%PDF-", b"{\\rtf")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_SUBSTATION = re.compile(r"\s*\[Script Info\]")
_FRONT_MATTER = re.compile(r"\A---\n[\w-]+:.*?\n---\n", re.S)
_FILE_NAME = re.compile(
    r"(?:[^\s/\\]+|(?:[~.]*|[a-z]:|[^\s/\\]+)[/\\].*)"  # one word, or a path
    r"\.(?:txt|text|md|markdown|srt|vtt|ssml|docx?|odt|rtf|pdf|csv|wav|mp3|m4a|flac|ogg)",
    re.I,
)


def text_to_speak(text: str | None, script: StrPath | None) -> str:
    """For a caller on the user's own machine, who may give either."""
    if script is None:
        refuse_file_name(text or "", Path())
        return text or ""
    if text:
        raise InputError("Give text or a script, not both.", "script")
    return read_script(Path(script))


def read_script(path: Path) -> str:
    """The file may be a pipe, such as /dev/stdin."""
    name = path.name or str(path)
    try:
        with path.open("rb") as file:
            return parse_script(file.read(MAX_SCRIPT_BYTES + 1), name)
    except FileNotFoundError:
        raise InputError(f"The script {path} does not exist.", "script") from None
    except OSError as error:
        raise InputError(f"The script {name:.120} cannot be read: {error.strerror}.", "script") from error


def parse_script(data: bytes, name: str, note: Callable[[str], object] = log.warning) -> str:
    """The words in the file `name`. Markdown and subtitles' times stay, since any text is read for them."""
    if data.startswith(_DOCUMENTS):
        raise InputError(f"{name} is a formatted document: save it as plain text.", "script")
    if len(data) > MAX_SCRIPT_BYTES:
        raise InputError(f"{name} is too large for a script: the limit is 1 MB.", "script")
    try:
        text = re.sub(r"\r\n?", "\n", decode_text(data, name, note))
    except InputError as error:
        raise InputError(f"In {name}, {error}", "script") from error
    if _CONTROL.search(text):
        raise InputError(f"{name} is not a text file.", "script")
    if _SUBSTATION.match(text):
        raise InputError(f"{name} holds SubStation subtitles: save them as SRT or WebVTT.", "script")
    if not (text := _FRONT_MATTER.sub("", text).strip()):
        raise InputError(f"{name} has no words to speak.", "script")
    if name.lower().endswith((".srt", ".vtt")) and not is_timed(text):
        raise InputError(f"{name} has no cues, each with a line such as 00:01:02,500 --> 00:01:04,000.", "script")
    return text


def names_a_file(text: str, *folders: Path) -> bool:
    """True if it plainly is a file's name, or is that of a file in one of `folders`. A server gives none."""
    name = text.strip().strip("\"'“”")
    if not 0 < len(name) < 1000:
        return False
    paths = (folder / os.path.expanduser(name) for folder in folders)  # noqa: PTH111  (pathlib's raise on odd names)
    return bool(_FILE_NAME.fullmatch(name)) or ("\0" not in name and any(map(os.path.isfile, paths)))


def refuse_file_name(text: str, *folders: Path) -> None:
    if names_a_file(text, *folders):
        raise InputError(
            f"The text {text.strip()!r:.120} is a file's name: to speak what the file holds, give it as the script "
            "(--script FILE); to speak the name itself, end it with a full stop.",
            "text",
        )
