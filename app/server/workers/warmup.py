"""Compiles every kernel and allocates every buffer, with short jobs that take the path of a real one."""

import tempfile
import time
import wave
from pathlib import Path

import pyloudnorm  # noqa: F401  # it takes a second, which a worker has to spare while it waits for the restore

from app.server.workers.messages import (
    Emit,
    EncodedWindow,
    RenderTask,
    Report,
    SessionRequest,
    SessionWindow,
    WorkerProgress,
    WorkerReady,
    WorkerWarning,
)
from app.server.workers.render import render
from app.server.workers.samples import write_sample
from app.server.workers.session import HostedSession
from warmtalk.config.geometry import Size
from warmtalk.config.models import Preset
from warmtalk.config.settings import FPS, SAMPLE_RATE, ResolvedSettings, Settings
from warmtalk.pipeline.core import Pipeline
from warmtalk.request.request import Request

SESSION_WINDOWS = 3  # of which the last is timed


def warm_up(pipeline: Pipeline, emit: Emit, live_preset: Preset = "standard") -> WorkerReady:
    sizes = pipeline.profile.default_sizes
    # Two speakers come first, so that the usual adapter is the one left in place.
    plan = [(sizes[0], 2)] if pipeline.profile.has_two_speakers else []
    plan += [(size, 1) for size in sizes]
    timings = {}
    for done, (size, speakers) in enumerate(plan):
        label = f"Warming {size} for two speakers" if speakers == 2 else f"Warming {size}"
        emit(WorkerProgress(done / len(plan), label))
        boxes = ";".join([f"0,0,{size.width},{size.height}"] * 2) if speakers == 2 else None
        settings = Settings(size=str(size), steps=1, boxes=boxes).resolved(pipeline.profile, size)
        if pipeline.is_loaded_for(settings, speakers):
            seconds = _run_sample_job(pipeline, settings, speakers, emit)
            if speakers == 1:
                timings[size] = settings, seconds
            if pipeline.profile.model_spec.streams_audio:
                live = Settings(size=str(size), preset=live_preset).resolved(pipeline.profile, size)
                emit(real_time_report(live, _run_sample_session(pipeline, live), (done + 1) / len(plan)))
    return WorkerReady(pipeline.describe(), list(timings.values()), pipeline.runtime.budget)


def real_time_report(settings: ResolvedSettings, seconds: float, fraction: float) -> WorkerProgress | WorkerWarning:
    lasts = settings.new_frames / FPS
    subject = f"A live session at {settings.size} and {settings.steps} steps"
    measured = f"a window of {lasts:g} s takes {seconds:.2f} s"
    if seconds <= lasts:
        return WorkerProgress(fraction, f"{subject} keeps real time: {measured}")
    return WorkerWarning(
        f"{subject} cannot keep real time on this machine: {measured}, which is {FPS * lasts / seconds:.1f} fps. "
        "Its video will stall. Use a smaller size, fewer steps or more GPUs."
    )


def _run_sample_session(pipeline: Pipeline, settings: ResolvedSettings) -> float:
    """Returns the seconds between its last two windows, by the clock and with their encoding."""
    arrivals = []

    def on_report(report: Report) -> None:
        if isinstance(report, SessionWindow) and report.frames:
            arrivals.append(time.monotonic())

    frames = SESSION_WINDOWS * settings.new_frames
    with tempfile.TemporaryDirectory() as folder:
        files = write_sample(Path(folder), Size.parse(settings.size), frames)
        session = HostedSession(pipeline, SessionRequest(settings, files["source"].read_bytes(), SAMPLE_RATE, False))
        with wave.open(str(files["audio"])) as sound:
            session.apply(sound.readframes(sound.getnframes()))
    session.apply("end")
    session.run(on_report)
    return arrivals[-1] - arrivals[-2]


def _run_sample_job(pipeline: Pipeline, settings: ResolvedSettings, speakers: int, emit: Emit) -> dict[str, float]:
    """Windows until one is of full length. One speaker gets one more, which compiles nothing: returns its seconds."""
    seconds = []
    later_windows = (0 if settings.first_window == settings.window else 1) + (1 if speakers == 1 else 0)
    first = settings.first_window - (settings.motion_frames if pipeline.profile.model_spec.streams_audio else 0)
    frames = first + later_windows * settings.new_frames

    def on_report(report: Report) -> None:
        if isinstance(report, EncodedWindow):
            seconds.append(report.seconds)
        elif not isinstance(report, WorkerProgress):
            emit(report)

    with tempfile.TemporaryDirectory() as folder:
        files = write_sample(Path(folder), Size.parse(settings.size), frames)
        if speakers == 2:
            files["second_audio"] = files["audio"]
        render(pipeline, RenderTask(Request(files, settings=settings), settings), on_report, lambda: False)
    return seconds[-1]
