"""A live session as a job: it is checked, takes a worker, passes its windows on, and leaves a recording."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.server.jobs.commands import CommandQueue
from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.new_job import create_job
from app.server.jobs.queue import JobRun
from app.server.jobs.record import JobRecord
from app.server.jobs.session_video import finish_session
from app.server.service import Service
from app.server.workers.messages import Report, RunSession, SessionReady, SessionRequest, SessionWindow, WorkerDiedError
from warmtalk.config.settings import FPS, Settings
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.request.request import Request

PICTURE_NAME = "the picture"


@dataclass(frozen=True)
class SessionError:
    code: str
    message: str
    field: str | None = None  # of a refused request


@dataclass(frozen=True)
class SessionEnded:
    job_id: str | None  # None if there is no recording


SessionEvent = SessionReady | SessionWindow | SessionError | SessionEnded


class Session:
    """`deliver` is called from several threads and must not block. Its last event is a `SessionEnded`."""

    def __init__(self, service: Service, deliver: Callable[[SessionEvent], None]) -> None:
        self._service, self._queue, self._deliver = service, service.queue, deliver
        self._error: SessionError | None = None

    def open(self, picture: bytes, settings: Settings, sample_rate: int, idle: bool) -> None:
        """Raises `InputError`, or `NoWorkerError` if every worker has a session."""
        service, workers = self._service, self._service.status.workers
        self._queue.check_worker_for_session(workers)
        with self._queue.folders.incoming() as files:
            (source := Path(files, "source")).write_bytes(picture)
            request = Request({"source": source}, settings=settings, names={"source": PICTURE_NAME}, live=True)
            self.job = job = create_job(request, Path(files), service.profile, service.capacity())
            self.window_seconds = job.settings.new_frames / FPS
            self._request = SessionRequest(job.settings, picture, sample_rate, idle)
            self.commands = CommandQueue(
                service.voice.choose(settings.voice)[0],
                sample_rate,
                self.window_seconds,
                service.profile.limits.audio_minutes,
                lambda error: self._deliver(SessionError("text_failed", str(error))),
            )
            self._run = JobRun(job, session=self._run_on)
            self._queue.add_session(self._run, Path(files), workers)

    @property
    def is_stopping(self) -> bool:
        """Also once its job has been cancelled."""
        return self._run.stop.is_set()

    def stop(self, error: SessionError | None = None) -> None:
        """End it now, and keep what has been recorded. The client is told of the first `error`."""
        self._error = self._error or error
        self._run.stop.set()
        if self._queue.withdraw_session(self._run):
            self._finish()

    def _run_on(self, run_session: RunSession) -> None:
        recorder = ThreadPoolExecutor(1, "warmtalk-recorder")  # so that no window waits for the disk

        def on_report(report: Report) -> None:
            if isinstance(report, SessionReady | SessionWindow):
                self._deliver(report)
                recorder.submit(self._record, report)

        try:
            with recorder:
                run_session(self._request, on_report, self._run.stop.is_set, self.commands)
        except WorkerDiedError as cause:
            self._error = self._error or SessionError("worker_died", f"The worker died: {cause}.")
        except WarmtalkError as error:
            code = "invalid_input" if isinstance(error, InputError) else "generation_failed"
            self._error = self._error or SessionError(code, str(error))
        finally:
            self._finish()

    def _record(self, report: SessionReady | SessionWindow) -> None:
        if self._error and self._error.code == "disk_error":  # a recording must have no gap
            return None
        try:
            if isinstance(report, SessionReady):
                return self._queue.begin(self._run)
            with self._queue.folders[self.job.id].session_video.open("ab") as session_video:
                session_video.write(report.fragment)
            if report.frames:
                self._service.metrics.record_window(report.seconds)
                self._queue.update(self._run, **_after_window(self._run.job, report))
        except DISK_ERRORS as error:
            self._error = SessionError("disk_error", describe_disk_error(error))
            self.stop()

    def _finish(self) -> None:
        error = self._error or (SessionError("cancelled", "Its job was cancelled.") if self.is_stopping else None)
        self._run.stop.set()  # its worker is as good as free
        with suppress(*DISK_ERRORS):  # the next start of the server then finishes it
            finish_session(self._queue, self.job.id, error.message if error else None)
        with suppress(*DISK_ERRORS):
            self._queue.release(self._run)
        if error:
            self._deliver(error)
        job = self._queue.store.get(self.job.id)
        self._deliver(SessionEnded(job.id if job and job.status == "completed" else None))


def _after_window(job: JobRecord, window: SessionWindow) -> dict[str, Any]:
    return {
        "frames": window.frames + (job.frames if job.windows_done else 0),
        "windows": job.windows_done + 1,
        "windows_done": job.windows_done + 1,
        "seconds": {stage: job.seconds.get(stage, 0) + took for stage, took in window.seconds.items()},
    }
