"""What a live client has sent, on its way to the worker: in order, and with each text turned into speech."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from app.server.workers.messages import Command
from app.server.workers.tts_process import TtsProcess
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.media.speech_queue import PcmUtterance
from warmtalk.speech import Voice, check_text, estimate_seconds

log = logging.getLogger(__name__)

MIN_COMMAND_SECONDS = 0.005  # that any command counts as, so that the limit also bounds a flood of tiny ones
FIRST_PIECE_WINDOWS = 1.1  # a text's sound is held until there is this much, so that no silence is put into a word


class Text(NamedTuple):
    text: str


class CommandQueue:
    """Any thread may `put` and `close`, while one iterates. A text that fails is skipped, after `on_text_error`."""

    def __init__(
        self,
        voice: Voice,
        sample_rate: int,
        window_seconds: float,
        max_minutes: float,
        on_text_error: Callable[[WarmtalkError], None],
    ) -> None:
        self._voice, self._sample_rate, self._on_text_error = voice, sample_rate, on_text_error
        self._window_seconds, self._max_minutes = window_seconds, max_minutes
        self._changed = threading.Condition()
        self._waiting: deque[Command | Text] = deque()
        self._waiting_seconds = 0.0
        self._utterance = PcmUtterance()
        self._ended = self._closed = self._interrupted = False

    def put(self, command: Command | Text) -> None:
        """Never blocks. Raises `InputError`."""
        with self._changed:
            if command == "interrupt":
                self._waiting = deque(["end"] if "end" in self._waiting else [])
                self._waiting_seconds, self._interrupted = 0, True
            elif self._ended:
                raise InputError("The session is ending: only interrupt may follow end.")
            elif self._waiting_seconds + self._seconds(command) > 60 * self._max_minutes:
                raise InputError(f"Too much speech is waiting: the limit is {self._max_minutes:g} minutes.", "audio")
            else:
                if isinstance(command, bytes):  # half a sample must not shift the sound of a text that follows
                    command = self._utterance.whole_samples(command)
                self._waiting.append(command)
                self._waiting_seconds += self._seconds(command)
                self._ended = command == "end"
            if not isinstance(command, bytes):
                self._utterance = PcmUtterance()
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def __iter__(self) -> Iterator[Command]:
        with closing(TtsProcess(self._voice, self._sample_rate)) as tts:
            while (command := self._next()) is not None:
                yield from self._speak(tts, command.text) if isinstance(command, Text) else [command]

    def _next(self) -> Command | Text | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_cut_off())
            if self._closed:
                return None
            if self._interrupted:
                self._interrupted = False
                return "interrupt"
            self._waiting_seconds -= self._seconds(self._waiting[0])
            return self._waiting.popleft()

    def _speak(self, tts: TtsProcess, text: str) -> Iterator[Command]:
        held, wanted = b"", 2 * self._sample_rate * self._window_seconds * FIRST_PIECE_WINDOWS
        try:
            for note in check_text(text, self._voice):
                log.warning(note)
            for piece in tts.speak(text, self._is_cut_off):
                if len(held := held + piece) >= wanted:
                    yield held
                    held, wanted = b"", 0
        except WarmtalkError as error:
            self._on_text_error(error)
        if not self._is_cut_off():
            yield held
            if not self._waiting:
                yield "flush"

    def _is_cut_off(self) -> bool:
        return self._interrupted or self._closed

    def _seconds(self, command: Command | Text) -> float:
        seconds = estimate_seconds(command.text) if isinstance(command, Text) else len(command) / 2 / self._sample_rate
        return max(seconds, MIN_COMMAND_SECONDS)
