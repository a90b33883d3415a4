"""The process that speaks one text."""

from pathlib import Path

from warmtalk.speech import Voice, write_speech
from warmtalk.system.process import Parent


def main(parent: Parent, text: str, speakers: dict[Path, Voice]) -> None:
    """Sends None, or the `OSError` of a disk that failed: the server reports those in one way, and without paths."""
    try:
        write_speech(text, speakers)
    except OSError as error:
        parent.send(error)
    else:
        parent.send(None)
