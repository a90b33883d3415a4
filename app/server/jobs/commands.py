"""What a live client has sent, on its way to the worker: in order, and with each text turned into speech."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from app.server.workers.messages import Command, Interrupt
from app.server.workers.tts_process import TtsProcess
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.media.speech_queue import PcmUtterance
from warmtalk.speech import Voice, check_text, estimate_seconds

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
        on_note: Callable[[str], None],
    ) -> None:
        self._voice, self._sample_rate, self._on_text_error, self._on_note = voice, sample_rate, on_text_error, on_note
        self._window_seconds, self._max_minutes = window_seconds, max_minutes
        self._changed = threading.Condition()
        self._waiting: deque[Command | Text] = deque()
        self._waiting_seconds = 0.0
        self._interrupts: deque[Interrupt] = deque()  # which pass all that waits
        self._pcm = PcmUtterance()
        self._ended = self._closed = self._in_pcm_utterance = False

    def put(self, command: bytes | Text | Literal["flush", "interrupt", "end"]) -> None:
        """Never blocks. Raises `InputError`."""
        with self._changed:
            if command == "interrupt":
                self._interrupt()
            elif self._ended:
                raise InputError("The session is ending: only interrupt may follow end.")
            elif isinstance(command, bytes):
                samples = self._pcm.whole_samples(command)  # half a sample must not shift the sound of a later text
                if samples and not self._in_pcm_utterance:
                    self._append("utterance")
                    self._in_pcm_utterance = True
                if samples:  # or a text before it would count on more to follow, and never be flushed
                    self._append(samples)
            else:
                if isinstance(command, Text):
                    self._append("utterance")
                self._append(command)
                self._ended = command == "end"
            if not isinstance(command, bytes):
                self._pcm, self._in_pcm_utterance = PcmUtterance(), False
            self._changed.notify()

    def _append(self, command: Command | Text) -> None:
        self._check_room(self._waiting_seconds + self._seconds(command))
        self._waiting.append(command)
        self._waiting_seconds += self._seconds(command)

    def _interrupt(self) -> None:
        self._check_room(len(self._interrupts) * MIN_COMMAND_SECONDS)
        self._interrupts.append(Interrupt(self._waiting.count("utterance")))
        self._waiting, self._waiting_seconds = deque(["end"] if "end" in self._waiting else []), 0

    def _check_room(self, seconds: float) -> None:
        if seconds > 60 * self._max_minutes:
            raise InputError(f"Too much speech is waiting: the limit is {self._max_minutes:g} minutes.", "audio")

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
            if self._interrupts:
                return self._interrupts.popleft()
            self._waiting_seconds -= self._seconds(self._waiting[0])
            return self._waiting.popleft()

    def _speak(self, tts: TtsProcess, text: str) -> Iterator[Command]:
        held, wanted = b"", 2 * self._sample_rate * self._window_seconds * FIRST_PIECE_WINDOWS
        try:
            for note in check_text(text, self._voice):
                self._on_note(note)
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
        return bool(self._interrupts) or self._closed

    def _seconds(self, command: Command | Text) -> float:
        match command:
            case Text(text):
                return max(estimate_seconds(text), MIN_COMMAND_SECONDS)
            case bytes():
                return max(len(command) / 2 / self._sample_rate, MIN_COMMAND_SECONDS)
        return MIN_COMMAND_SECONDS
