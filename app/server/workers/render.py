"""One order on a loaded pipeline. The thread that feeds the GPU does nothing else."""

import time
from collections.abc import Callable
from contextlib import suppress

from app.server.workers.messages import Emit, EncodedWindow, Memory, WorkerProgress, WorkRequest
from warmtalk.config.windows import plan_windows
from warmtalk.pipeline.core import Carry, Pipeline, Progress, Window
from warmtalk.pipeline.generation import encode_windows, fragment_encoder
from warmtalk.pipeline.inputs import read_inputs

PROGRESS_SECONDS = 0.2  # between reports


class _StoppedError(Exception):
    pass


def render(pipeline: Pipeline, order: WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> None:
    """`emit` is called from two threads, and must not block."""
    names = {path: order.names[role] for role, path in order.files.items()}
    source, audio, second = order.files["source"], order.files["audio"], order.files.get("second_audio")
    inputs = read_inputs(source, audio, order.settings, pipeline.profile, second_audio=second, names=names)
    resume = Carry.from_bytes(order.carry) if order.carry else None
    span = plan_windows(inputs.frames, inputs.settings)[resume.windows_done if resume else 0]
    encoder = fragment_encoder(inputs, pipeline.profile, first_frame=span.start + span.new.start)
    reported = 0.0

    def on_progress(at: Progress) -> None:
        nonlocal reported
        if stopped():
            raise _StoppedError
        if time.monotonic() - reported > PROGRESS_SECONDS:
            reported = time.monotonic()
            emit(WorkerProgress(at.fraction))

    def on_fragment(window: Window, fragment: bytes, encode_seconds: float) -> None:
        if window.memory:
            emit(Memory(*window.memory))
        carry = window.carry.to_bytes() if window.carry else None
        emit(EncodedWindow(window.index, fragment, carry, window.seconds | {"compress": encode_seconds}))

    with suppress(_StoppedError):
        encode_windows(pipeline.windows(inputs, resume, on_progress), encoder, on_fragment)
