"""Compiles every kernel and allocates every buffer, with short jobs that take the path of a real one."""

import tempfile
from pathlib import Path

from app.server.workers.messages import Emit, EncodedWindow, Report, WorkerProgress, WorkerReady, WorkRequest
from app.server.workers.render import render
from app.server.workers.samples import write_sample
from warmtalk.config.settings import ResolvedSettings, Settings, Size
from warmtalk.pipeline.core import Pipeline


def warm_up(pipeline: Pipeline, emit: Emit) -> WorkerReady:
    sizes = pipeline.profile.default_sizes
    # Two speakers come first, so that the usual adapter is the one left in place.
    plan = [(sizes[0], 2)] * pipeline.profile.has_two_speakers + [(size, 1) for size in sizes]
    timings = {}
    for done, (size, speakers) in enumerate(plan):
        emit(WorkerProgress(done / len(plan), f"Warming {size}" + " for two speakers" * (speakers == 2)))
        boxes = ";".join([f"0,0,{size.width},{size.height}"] * 2) if speakers == 2 else None
        settings = Settings(size=str(size), steps=1, boxes=boxes).resolved(pipeline.profile, size)
        if pipeline.is_loaded_for(settings, speakers):
            timings[size] = settings, _run_sample_job(pipeline, settings, speakers, emit)
    return WorkerReady(pipeline.describe(), list(timings.values()))


def _run_sample_job(pipeline: Pipeline, settings: ResolvedSettings, speakers: int, emit: Emit) -> dict[str, float]:
    """Two windows, or three if the first is shorter. Returns the seconds of the last, which compiled nothing."""
    seconds = []
    later_windows = 1 + (settings.first_window != settings.window)
    first = settings.first_window - settings.motion_frames * pipeline.profile.model_spec.streams_audio
    frames = first + later_windows * (settings.window - settings.motion_frames)

    def on_report(report: Report) -> None:
        if isinstance(report, EncodedWindow):
            seconds.append(report.seconds)
        elif not isinstance(report, WorkerProgress):
            emit(report)

    with tempfile.TemporaryDirectory() as folder:
        files = write_sample(Path(folder), Size.parse(settings.size), frames)
        if speakers == 2:
            files["second_audio"] = files["audio"]
        render(pipeline, WorkRequest(settings, files, {role: role for role in files}), on_report, lambda: False)
    return seconds[-1]
