"""A video's timecode: the label that an editor gives its first frame, such as 10:00:00:00."""

import re
from contextlib import suppress
from pathlib import Path

import av
from av.container import InputContainer

from warmtalk.config.script import NO_TIMECODE, TimecodeSpan
from warmtalk.errors import InputError
from warmtalk.media.read.files import list_segments, open_media


def find_timecode(container: InputContainer) -> str | None:
    """Each format has its own place for it: the file, the video or a track of its own."""
    places = (container.metadata, *(stream.metadata for stream in container.streams))
    return next((text for tags in places for tag, text in tags.items() if tag.lower() == "timecode"), None)


def read_timecode_span(path: Path) -> TimecodeSpan:
    """From the header alone, of a source that has been checked."""
    with suppress(InputError), open_media(path, list_segments(path, "")[0], "", "") as container:  # not a picture
        fields = re.fullmatch(r"(\d+):(\d+):(\d+)[:;.](\d+)", find_timecode(container) or "")
        if fields and container.duration and (rate := container.streams.video[0].guessed_rate):
            hours, minutes, seconds, frames = map(int, fields.groups())
            start = 3600 * hours + 60 * minutes + seconds + float(frames / rate)
            return TimecodeSpan(start, start + container.duration / av.time_base)
    return NO_TIMECODE
