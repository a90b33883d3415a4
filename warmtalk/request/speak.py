"""A request's text becomes its recordings. This runs where the models are: on the server, if there is one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from warmtalk.request.request import Request, spoken_roles
from warmtalk.speech import Voice, speak_turns


def speak_request(
    request: Request, voice: Voice, folder: Path, write: Callable[[str, dict[Path, Voice]], object] = speak_turns
) -> Request:
    """The request with a recording for each speaker of its text. They are written to `folder`, named by role."""
    recordings = {role: folder / role for role in spoken_roles(request.text)}
    voices = voice.choose(request.settings.voice, request.text)
    write(request.text, dict(zip(recordings.values(), voices, strict=True)))
    names = dict.fromkeys(recordings, "the spoken text")
    return replace(request, files={**request.files, **recordings}, names={**request.names, **names}, spoken=True)
