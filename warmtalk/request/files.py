"""The files that a request may have. The flags, the HTTP fields, a batch's columns and the page come from here."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

StrPath = str | PathLike[str]

SILENCE = Path(__file__).with_name("silence.wav")  # a silent speaker's recording, padded like any shorter one


class InputFile(NamedTuple):
    role: str  # its key in `Request.files`, a batch's column, and the `field` of an error about it
    http_field: str
    flag: str | None  # None for a positional argument
    label: str
    help: str
    kind: Literal["picture", "audio", "video"] = "audio"
    group: str = "Job"  # the panel of `--help`


_TABLE = (
    InputFile("source", "input_reference", None, "Picture", "A picture, or a video to dub.", "picture"),
    InputFile("audio", "audio", None, "Recording", "The speech, in any usual format, unless there is a text."),
    InputFile(
        "second_audio", "second_audio", "--second-audio", "Second recording", "The second speaker's speech.",
        group="Two speakers",
    ),
    InputFile(
        "soundtrack", "soundtrack", "--soundtrack", "Soundtrack",
        "The video's sound, such as a full mix, while the lips follow the speech.",
    ),
    InputFile(
        "music", "music", "--music", "Music",
        "Mixed under the voice, and turned down while it speaks. It is looped or cut to length, and fades out.",
    ),
    InputFile(
        "continue_from", "continue_from", "--continue-from", "Video to continue",
        "Keep this video, up to `at`, and make the rest anew. The audio is that of the whole result.",
        kind="video", group="Editing",
    ),
)  # fmt: skip
FILES = {file.role: file for file in _TABLE}
FILE_FIELDS = {file.http_field: file.role for file in _TABLE}  # the role of each HTTP field


def given_files(paths: Mapping[str, StrPath | None]) -> dict[str, Path]:
    """A function's keyword arguments as a request's files: in the table's order, and without those that are None."""
    if unknown := paths.keys() - FILES.keys():
        raise TypeError(f"{min(unknown)!r} is not one of a request's files, which are {', '.join(FILES)}.")
    return {role: Path(path) for role in FILES if (path := paths.get(role)) is not None}
