"""One run of a job: its order goes to a worker, and what comes back is kept."""

import sqlite3
import threading
from functools import partial

import av

from app.server.jobs.estimates import Estimator
from app.server.jobs.queue import RUNNING, JobQueue, Run
from app.server.metrics import Metrics
from app.server.workers.messages import EncodedWindow, Make, Memory, Notice, Report, WorkerDiedError, WorkerProgress
from warmtalk.errors import WarmtalkError
from warmtalk.media.write.mp4 import stream_to_mp4

DISK_ERRORS = (OSError, sqlite3.Error, av.FFmpegError)


class Runner:
    """Safe to use from a thread for each run."""

    def __init__(self, queue: JobQueue, speed: Estimator, metrics: Metrics, closing: threading.Event) -> None:
        self._queue, self._speed, self._metrics, self._closing = queue, speed, metrics, closing

    def run(self, run: Run, make: Make) -> None:
        folder = self._queue.folder(run.job.id)
        try:
            if run.job.windows_done < run.job.windows:
                make(folder.order(run.job), partial(self._hear, run), run.stop.is_set)
            if not run.stop.is_set():
                stream_to_mp4(folder.stream, folder.video, run.job.frames)
                self._queue.finish(run.job.id, "completed")
        except WorkerDiedError as why:
            if not (run.offered or self._closing.is_set()):
                self._queue.interrupted(run.job, f"the worker died ({why})")
        except WarmtalkError as error:
            self._queue.finish(run.job.id, "failed", str(error))
        except DISK_ERRORS as error:
            self._queue.finish(run.job.id, "failed", describe_disk_error(error))
        finally:
            self._queue.release(run)

    def _hear(self, run: Run, report: Report) -> None:
        if run.stop.is_set():
            return
        try:
            if run.offered:
                self._queue.begin(run)
            match report:
                case WorkerProgress(fraction):
                    run.fraction = fraction
                case Memory():
                    self._metrics.memory(report)
                case Notice(text) if text not in run.job.notes:
                    run.job = self._queue.store.update(run.job.id, RUNNING, notes=[*run.job.notes, text]) or run.job
                case EncodedWindow(index):
                    run.job = self._queue.keep(run.job, report) or run.job
                    self._metrics.window(report.seconds)
                    if 0 < index < run.job.windows - 1 and "second_audio" not in run.job.names:  # a typical window
                        self._speed.measured(run.job.settings, report.seconds)
        except DISK_ERRORS as error:
            self._queue.finish(run.job.id, "failed", describe_disk_error(error))


def describe_disk_error(error: Exception) -> str:
    return f"The server's disk could not take the job's files: {getattr(error, 'strerror', None) or error}."
