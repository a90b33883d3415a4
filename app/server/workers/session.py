"""A live session on a loaded pipeline. One thread takes its commands, while the main one feeds the GPU."""

import tempfile
from pathlib import Path

import numpy as np

from app.server.workers.messages import (
    Command,
    Emit,
    Interrupt,
    MemoryReport,
    SessionFrame,
    SessionReady,
    SessionRequest,
    SessionWindow,
    WindowTimes,
)
from warmtalk.config.settings import FPS
from warmtalk.media.speech_queue import TooMuchSpeechError
from warmtalk.media.utterances import SpeechEvent
from warmtalk.media.write.frames import FrameEncoder
from warmtalk.pipeline.core import Pipeline
from warmtalk.pipeline.live import LiveSession, LiveWindow
from warmtalk.pipeline.timeline import LiveFrame, Output, WindowStats

SILENCE_DBFS = -45  # an open microphone in a quiet room stays under this


class HostedSession:
    """`run` it on the main thread, and call `apply` and `cancel` from one other."""

    def __init__(self, pipeline: Pipeline, request: SessionRequest) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (picture := Path(folder, "picture")).write_bytes(request.picture)
            self._session = LiveSession(
                pipeline, picture, request.settings, sample_rate=request.sample_rate, idle=request.idle
            )
        self._request = request
        self._refusal: TooMuchSpeechError | None = None

    def apply(self, command: Command) -> None:
        match command:
            case "utterance":
                self._session.begin_utterance()
            case "flush":
                self._session.flush()
            case Interrupt(unfed_utterances):
                self._session.interrupt(unfed_utterances)
            case "end":
                self._session.end()
            case bytes():
                try:
                    self._session.feed(command)
                except TooMuchSpeechError as error:
                    self._refusal = error
                    self.cancel()

    def cancel(self) -> None:
        self._session.stop()

    def run(self, emit: Emit) -> None:
        if self._request.format == "frames":
            self._send_frames(emit)
        else:
            self._send_mp4(emit)
        if self._refusal:
            raise self._refusal

    def _send_frames(self, emit: Emit) -> None:
        settings = self._session.settings
        encoder = FrameEncoder(settings.video_size, settings.crf, self._session.crop)

        def on_output(output: Output) -> None:
            if isinstance(output, LiveFrame):
                encoded = encoder.encode(output.index, output.pixels, output.sound)
                audible = self._is_audible(output.sound)
                emit(SessionFrame(output.index, encoded, output.speech_samples, output.late, audible))
            else:
                _emit_event(emit, output)

        self._session.play(on_output, lambda: emit(SessionReady()))

    def _send_mp4(self, emit: Emit) -> None:
        def on_fragment(fragment: bytes, window: LiveWindow | None) -> None:
            if not window:
                emit(SessionWindow(fragment))
                return
            frames, seconds, audible = len(window.frames), sum(window.seconds.values()), self._is_audible(window.sound)
            emit(WindowTimes({"compress": window.seconds["compress"]}))
            emit(SessionWindow(fragment, frames, window.speech_seconds, seconds, window.late, audible))

        self._session.stream(on_fragment, lambda: emit(SessionReady()), on_event=lambda event: _emit_event(emit, event))

    def _is_audible(self, sound: np.ndarray) -> bool:
        frames = np.array_split(sound, max(1, len(sound) * FPS // self._request.sample_rate))
        return any(np.square(each).mean() > 10 ** (SILENCE_DBFS / 10) for each in frames)


def _emit_event(emit: Emit, event: SpeechEvent | WindowStats) -> None:
    if not isinstance(event, WindowStats):
        emit(event)
        return
    emit(WindowTimes(event.seconds))
    if event.memory:
        emit(MemoryReport(*event.memory))
