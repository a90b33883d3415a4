"""One attempt at a job: check its files, have a worker render the missing windows, and assemble the video."""

import threading
from functools import partial

from app.server.jobs.disk import DISK_ERRORS, describe_disk_error, file_checksum
from app.server.jobs.estimates import Estimator
from app.server.jobs.folder import JobFolder
from app.server.jobs.queue import JobQueue, JobRun
from app.server.jobs.record import JobRecord, ResumePoint
from app.server.metrics import Metrics
from app.server.workers.messages import (
    EncodedWindow,
    MemoryReport,
    ModelReport,
    Render,
    Report,
    WorkerDiedError,
    WorkerProgress,
    WorkerWarning,
)
from warmtalk.errors import GenerationError, WarmtalkError, abbreviate
from warmtalk.media.write.mp4 import stream_to_mp4

MAX_ASSEMBLIES = 3  # of a job whose stored windows keep being damaged


class JobRunner:
    """Each run may have a thread of its own."""

    def __init__(self, queue: JobQueue, estimator: Estimator, metrics: Metrics, closing: threading.Event) -> None:
        self._queue, self._estimator, self._metrics, self._closing = queue, estimator, metrics, closing

    def run(self, run: JobRun, render: Render) -> None:
        try:
            self._complete(run, render, self._queue.folders[run.job.id])
        except WorkerDiedError as cause:
            if not (run.offered or self._closing.is_set()):
                self._queue.record_crash(run.job, f"the worker died ({cause})")
        except WarmtalkError as error:
            self._queue.finish(run.job.id, "failed", str(error))
        except DISK_ERRORS as error:
            self._queue.finish(run.job.id, "failed", describe_disk_error(error))
        finally:
            self._queue.release(run)

    def _complete(self, run: JobRun, render: Render, folder: JobFolder) -> None:
        for _ in range(MAX_ASSEMBLIES):
            _check_inputs(run.job, folder)
            points = folder.intact_points(run.job)
            if (points[-1].windows_done if points else 0) < run.job.windows_done:
                self._rewind(run, points, "its stored windows were damaged")
            try:
                if run.job.windows_done < run.job.windows:
                    render(folder.render_task(run.job), partial(self._on_report, run), run.stop.is_set)
            except GenerationError:
                _check_inputs(run.job, folder)  # the true cause, if the worker could not read one
                raise
            if run.stop.is_set():
                return
            if _assemble(run.job, folder):
                _check_inputs(run.job, folder)  # the worker was reading them all along
                checksums = run.job.checksums | {folder.video.name: file_checksum(folder.video)}
                self._queue.finish(run.job.id, "completed", checksums=checksums)
                return
        raise GenerationError(
            f"The job's stored windows were damaged {MAX_ASSEMBLIES} times: the server's disk may be failing."
        )

    def _rewind(self, run: JobRun, points: list[ResumePoint], cause: str) -> None:
        windows_done, stream_bytes = points[-1][:2] if points else (0, 0)
        notes = [*run.job.notes, f"Started again from window {windows_done + 1}, because {cause}."]
        run.fraction = 0
        self._queue.update(run, resume_points=points, windows_done=windows_done, stream_bytes=stream_bytes, notes=notes)

    def _on_report(self, run: JobRun, report: Report) -> None:
        if run.stop.is_set():
            return
        try:
            if run.offered:
                self._queue.begin(run)
            match report:
                case WorkerProgress(fraction):
                    run.fraction = fraction
                case MemoryReport():
                    self._metrics.record_memory(report)
                case WorkerWarning(text) if text not in run.job.notes:
                    self._queue.update(run, notes=[*run.job.notes, text])
                case ModelReport(model, changes):
                    if changes:
                        self._rewind(run, [], f"the server's model has changed ({abbreviate(changes)})")
                    self._queue.update(run, model=model)
                case EncodedWindow():
                    self._store_window(run, report)
        except DISK_ERRORS as error:
            self._queue.finish(run.job.id, "failed", describe_disk_error(error))

    def _store_window(self, run: JobRun, window: EncodedWindow) -> None:
        job, folder = run.job, self._queue.folders[run.job.id]
        point = folder.write_window(window, job.stream_bytes)
        self._queue.update(
            run,
            resume_points=[*job.resume_points, point],
            windows_done=point.windows_done,
            stream_bytes=point.stream_bytes,
            seconds=job.seconds | {stage: job.seconds.get(stage, 0) + took for stage, took in window.seconds.items()},
            deaths_here=0,
        )
        self._metrics.record_window(window.seconds)
        if window.window_state:
            self._queue.yield_to_session(run)
        if 0 < window.index < job.windows - 1 and not job.dub and folder.request(job).speakers == 1:  # a typical window
            self._estimator.record(job.settings, window.seconds)


def _check_inputs(job: JobRecord, folder: JobFolder) -> None:
    for role, name in job.names.items():
        if not folder.is_intact(job, folder.input(role)):
            raise GenerationError(f"The server's copy of {name} has been damaged or removed: submit the job again.")


def _assemble(job: JobRecord, folder: JobFolder) -> bool:
    """Write the video, unless its windows are damaged. They are checked last, so that no damage can slip in between."""
    try:
        stream_to_mp4(folder.stream, folder.video, *job.video_length, job.subtitles)
    except Exception:
        if folder.intact_points(job) == job.resume_points:
            raise
        return False
    if not (intact := folder.intact_points(job) == job.resume_points):
        folder.video.unlink()
    return intact
