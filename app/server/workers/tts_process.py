"""The child processes that speak: a job's text into files, and a live session's texts as a stream."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from pathlib import Path
from typing import NoReturn

from warmtalk.errors import UnavailableError, WarmtalkError, describe
from warmtalk.media.read.audio import resample
from warmtalk.request.request import Request
from warmtalk.request.speak import speak_request
from warmtalk.speech import Voice, synthesizer
from warmtalk.system.process import Child, ChildError, Parent

POLL_SECONDS = 0.02  # between checks for an interruption; sound does not wait for this


def speak_job(parent: Parent, request: Request, voice: Voice, folder: Path) -> None:
    """Sends the spoken request, or a disk's `OSError`: the server reports those in one way, and without paths."""
    try:
        spoken = speak_request(request, voice, folder)
    except OSError as error:
        parent.send(error)
    else:
        parent.send(spoken)


class TtsProcess:
    """Use it from one thread. The process starts with the first text, and keeps its voice loaded."""

    def __init__(self, voice: Voice, sample_rate: int) -> None:
        self._voice, self._sample_rate = voice, sample_rate
        self._child: Child | None = None
        self._numbers = count()

    def speak(self, text: str, interrupted: Callable[[], bool]) -> Iterator[bytes]:
        """16-bit mono pieces, until the text ends or is `interrupted`. Raises a `WarmtalkError`."""
        try:
            child = self._child = self._child or Child(f"{__name__}:main", self._voice, self._sample_rate)
            child.send((number := next(self._numbers), text))
            while not interrupted():
                try:
                    answers, piece = child.receive(POLL_SECONDS)
                except TimeoutError:
                    continue
                if answers != number:  # a text that was interrupted
                    continue
                if isinstance(piece, WarmtalkError):
                    raise piece
                if piece is None:
                    return
                yield piece
            child.send((next(self._numbers), ""))
        except ChildError as cause:
            self.close()
            raise UnavailableError(f"The process that speaks the text failed: {cause}.") from cause

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


def main(parent: Parent, voice: Voice, sample_rate: int) -> NoReturn:
    """Each text cuts off the one before. It is answered with its pieces, and then with None or an error."""
    os.nice(5)  # Piper takes every core, and the thread that feeds the GPU needs one
    synthesize = synthesizer(voice, streamed=True)

    def pieces(text: str) -> Iterator[bytes]:
        blocks = synthesize(text)
        if first := next(blocks, None):
            sound = (samples.reshape(-1, 1) for _, samples in chain([first], blocks))
            for samples in resample(sound, first[0], sample_rate, 1):
                yield (samples * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()

    def speak(number: int, text: str) -> None:
        try:
            spoken = pieces(text)
            while number == newest and (piece := next(spoken, None)) is not None:
                parent.send((number, piece))
        except WarmtalkError as error:
            parent.send((number, error))
        except Exception as error:
            parent.send((number, ChildError(describe(error))))
        else:
            parent.send((number, None))

    threads = ThreadPoolExecutor(2)  # so that a text does not wait for the sentence that it cuts off
    while True:
        newest, text = parent.receive()
        if text:
            threads.submit(speak, newest, text)
