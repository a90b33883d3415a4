"""One request on a loaded pipeline. The thread that feeds the GPU does nothing else."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from app.server.workers.messages import Emit, EncodedWindow, MemoryReport, RenderTask, WorkerProgress
from warmtalk.pipeline.core import Pipeline, Progress, Window, WindowState
from warmtalk.pipeline.generation import encode_windows, fragment_encoder, fragment_windows
from warmtalk.request.inputs import read_request

PROGRESS_SECONDS = 0.2  # between reports
INTERRUPT_SECONDS = 0.1  # between checks for a cancellation, while the inputs are read


class Cancelled(BaseException):
    """Not an `Exception`, so that no reader can take it for a damaged file."""


def render(pipeline: Pipeline, task: RenderTask, emit: Emit, stopped: Callable[[], bool]) -> None:
    """Call it on the main thread. `emit` and `stopped` are called from two threads, and must not block."""
    with suppress(Cancelled):
        _render(pipeline, task, emit, stopped)


def _render(pipeline: Pipeline, task: RenderTask, emit: Emit, stopped: Callable[[], bool]) -> None:
    with _interruptible(stopped):  # an hour of audio takes many seconds
        inputs = read_request(replace(task.request, settings=task.settings), pipeline.profile)
    inputs = replace(inputs, requested=task.request.settings, hashes=task.hashes or inputs.hashes)
    resume = WindowState.from_bytes(task.window_state) if task.window_state else None
    reported = 0.0

    def raise_if_cancelled() -> None:
        if stopped():
            raise Cancelled

    def on_progress(at: Progress) -> None:
        nonlocal reported
        raise_if_cancelled()
        if time.monotonic() - reported > PROGRESS_SECONDS:
            reported = time.monotonic()
            emit(WorkerProgress(at.fraction))

    def on_fragment(window: Window, fragment: bytes, encode_seconds: float) -> None:
        if window.memory:
            emit(MemoryReport(*window.memory))
        window_state = window.window_state.to_bytes() if window.window_state else None
        emit(EncodedWindow(window.index, fragment, window_state, window.seconds | {"compress": encode_seconds}))

    windows_done = resume.windows_done if resume else 0
    encoder = fragment_encoder(inputs, pipeline.profile, windows_done, raise_if_cancelled, model=pipeline.model_record)
    encode_windows(fragment_windows(pipeline, inputs, resume, on_progress), encoder, on_fragment)


@contextmanager
def _interruptible(stopped: Callable[[], bool]) -> Iterator[None]:
    """Raise inside the block once `stopped()`, as Ctrl-C would. Only for code that leaves no state behind."""

    def check(*_: object) -> None:
        if armed and stopped():
            raise Cancelled

    armed = True
    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, INTERRUPT_SECONDS, INTERRUPT_SECONDS)
    try:
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
