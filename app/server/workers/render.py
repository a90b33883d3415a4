"""One order on a loaded pipeline. The thread that feeds the GPU does nothing else."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from app.server.workers.messages import Emit, EncodedWindow, Memory, WorkerProgress, WorkRequest
from warmtalk.config.windows import plan_windows
from warmtalk.pipeline.core import Carry, Pipeline, Progress, Window
from warmtalk.pipeline.generation import open_stream
from warmtalk.pipeline.inputs import read_inputs

PROGRESS_SECONDS = 0.2  # between reports
WAITING_WINDOWS = 2  # for the encoder, at most: each is 80 MB


class _StoppedError(Exception):
    pass


def render(pipeline: Pipeline, order: WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> None:
    """`emit` is called from two threads, and must not block."""
    names = {path: order.names[role] for role, path in order.files.items()}
    source, audio, second = order.files["source"], order.files["audio"], order.files.get("second_audio")
    inputs = read_inputs(source, audio, order.settings, pipeline.profile, second_audio=second, names=names)
    resume = Carry.from_bytes(order.carry) if order.carry else None
    span = plan_windows(inputs.frames, inputs.settings)[resume.windows_done if resume else 0]
    fragments = open_stream(inputs, pipeline.profile, done=span.start + span.new.start)
    reported = 0.0

    def on_progress(at: Progress) -> None:
        nonlocal reported
        if stopped():
            raise _StoppedError
        if time.monotonic() - reported > PROGRESS_SECONDS:
            reported = time.monotonic()
            emit(WorkerProgress(at.fraction))

    def deliver(window: Window, before: Future[None] | None) -> None:
        if before:
            before.result()  # no piece follows one that failed
        start = time.perf_counter()
        fragment = fragments.encode(window.frames)
        seconds = window.seconds | {"compress": time.perf_counter() - start}
        emit(EncodedWindow(window.index, fragment, window.carry.to_bytes() if window.carry else None, seconds))

    waiting: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "warmtalk-encoder") as encoder, suppress(_StoppedError):
        for window in pipeline.windows(inputs, resume, on_progress):
            waiting.append(encoder.submit(deliver, window, waiting[-1] if waiting else None))
            if window.memory:
                emit(Memory(*window.memory))
            if len(waiting) > WAITING_WINDOWS:
                waiting.popleft().result()
        waiting[-1].result()
