"""A request's text becomes its recordings. This runs where the models are: on the server, if there is one."""

from dataclasses import replace
from pathlib import Path

from warmtalk.config.script import NO_TIMECODE, TimecodeSpan
from warmtalk.media.read.timecode import read_timecode_span
from warmtalk.request.request import Request, spoken_roles
from warmtalk.speech import Voice
from warmtalk.speech.cues import is_timed
from warmtalk.speech.synthesis import write_speech


def speak_request(request: Request, voice: Voice, folder: Path) -> Request:
    """The request with a recording for each speaker of its text. They are written to `folder`, named by role.

    They hold the subtitles and the notes, which `validate` then reads. A disk's `OSError` is raised as it is.
    """
    recordings = {role: folder / role for role in spoken_roles(request.text)}
    voices = voice.choose(request.settings.voice, request.text)
    speakers = dict(zip(recordings.values(), voices, strict=True))
    write_speech(request.text, speakers, request.settings.subtitles, source_timecode(request))
    names = dict.fromkeys(recordings, "the spoken text")
    return replace(request, files={**request.files, **recordings}, names={**request.names, **names}, spoken=True)


def source_timecode(request: Request) -> TimecodeSpan:
    """What the cues of a timed script may be counted in. The source must have passed its checks."""
    is_needed = "source" in request.files and is_timed(request.unspoken_text)
    return read_timecode_span(request.files["source"]) if is_needed else NO_TIMECODE
