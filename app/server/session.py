"""A live session as a job: it is checked, takes a worker, passes its video on, and leaves a recording."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from app.server.jobs.commands import CommandQueue
from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.new_job import create_job
from app.server.jobs.queue import JobRun
from app.server.jobs.session_video import SessionRecorder, finish_session
from app.server.service import Service
from app.server.workers.messages import (
    MemoryReport,
    Report,
    RunSession,
    SessionFormat,
    SessionFrame,
    SessionReady,
    SessionRequest,
    SessionWindow,
    WindowTimes,
    WorkerDiedError,
)
from warmtalk.config.settings import FPS, Settings
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.media.utterances import SpeechEvent, SpeechStarted
from warmtalk.request.request import Request
from warmtalk.weights.origin import stand_in_notice

log = logging.getLogger(__name__)

PICTURE_NAME = "the picture"


@dataclass(frozen=True)
class SessionOptions:
    sample_rate: int
    idle: bool
    format: SessionFormat
    record: bool
    key: str | None  # a running session with the same one gives up its worker


@dataclass(frozen=True)
class SessionError:
    code: str
    message: str
    field: str | None = None  # of a refused request


@dataclass(frozen=True)
class SessionNote:
    message: str


@dataclass(frozen=True)
class SessionEnded:
    job_id: str | None  # None if there is no recording


SessionOutput = SessionReady | SessionWindow | SessionFrame | SpeechEvent  # the worker's reports that the client gets
SessionEvent = SessionOutput | SessionNote | SessionError | SessionEnded


class Session:
    """`deliver` is called from several threads and must not block. Its last event is a `SessionEnded`."""

    def __init__(self, service: Service, deliver: Callable[[SessionEvent], None]) -> None:
        self._service, self._queue, self._deliver = service, service.queue, deliver
        self._error: SessionError | None = None
        self._recording_error: SessionError | None = None
        self._disk = ThreadPoolExecutor(1, "warmtalk-recorder")  # so that no frame, and no worker, waits for the disk

    def open(self, picture: bytes, settings: Settings, options: SessionOptions) -> None:
        """Raises `InputError`, or `NoWorkerError` if every worker has a session."""
        service, workers = self._service, self._service.status.workers
        self._queue.check_worker_for_session(workers, options.key)
        with self._queue.folders.incoming() as name:
            (source := Path(name, "source")).write_bytes(picture)
            request = Request({"source": source}, settings=settings, names={"source": PICTURE_NAME}, live=True)
            job = create_job(request, source.parent, service.profile, service.capacity())
            if not options.record:
                job = replace(job, names={}, checksums={})
                for path in source.parent.iterdir():
                    path.unlink()
            self.job, self.window_seconds = job, job.settings.new_frames / FPS
            self._request = SessionRequest(job.settings, picture, options.sample_rate, options.idle, options.format)
            self.commands = CommandQueue(
                service.voice.choose(settings.voice)[0],
                options.sample_rate,
                self.window_seconds,
                service.profile.limits.audio_minutes,
                lambda error: self._deliver(SessionError("text_failed", str(error))),
                lambda note: self._deliver(SessionNote(note)),
            )
            self._run = JobRun(job, session=self._run_on, session_key=options.key)
            notice = stand_in_notice(service.profile)
            self._recorder = SessionRecorder(self._queue, self._run, options.sample_rate, notice, options.record)
            self._queue.add_session(self._run, source.parent, workers)

    @property
    def is_stopping(self) -> bool:
        """Also once its job has been cancelled, or a newer session has its key."""
        return self._run.stop.is_set()

    def stop(self, error: SessionError | None = None) -> None:
        """End it now, and keep what has been recorded. The client is told of the first `error`."""
        self._error = self._error or error
        self._run.stop.set()
        if self._queue.withdraw_session(self._run):
            self._finish()

    def _run_on(self, run_session: RunSession) -> None:
        try:
            run_session(self._request, self._on_report, self._run.stop.is_set, self.commands)
        except WorkerDiedError as cause:
            self._error = self._error or SessionError("worker_died", f"The worker died: {cause}.")
        except WarmtalkError as error:
            code = "invalid_input" if isinstance(error, InputError) else "generation_failed"
            self._error = self._error or SessionError(code, str(error))
        finally:
            self._finish()

    def _on_report(self, report: Report) -> None:
        metrics = self._service.metrics
        if isinstance(report, SessionOutput):
            self._deliver(report)
        match report:
            case SessionFrame(late=True) | SessionWindow(late=True):
                metrics.late_frames.inc()
            case SpeechStarted(delay=float(delay)):
                metrics.speech_delay.observe(delay)
            case WindowTimes(seconds):
                metrics.record_window(seconds)
            case MemoryReport():
                metrics.record_memory(report)
        self._disk.submit(self._write, self._recorder.add, report)

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        if self._recording_error:  # a recording must have no gap
            return
        try:
            write(*arguments)
        except DISK_ERRORS as error:
            self._recording_error = SessionError("disk_error", describe_disk_error(error))
        except Exception as error:
            self._recording_error = _recording_failure(error)
        if self._recording_error:
            self._run.stop.set()

    def _finish(self) -> None:
        error = self._error
        if not error and self._run.replaced:
            error = SessionError("replaced", "A newer session with the same key took its place.")
        elif not error and self.is_stopping:
            error = SessionError("cancelled", "Its job was cancelled.")
        self._run.stop.set()  # its worker is free
        self._disk.submit(self._write, self._recorder.close)
        self._disk.submit(self._store, error)
        self._disk.shutdown(wait=False)

    def _store(self, error: SessionError | None) -> None:
        error = self._recording_error or error
        try:
            with suppress(*DISK_ERRORS):  # the next start of the server then finishes it
                finish_session(self._queue, self.job.id, error.message if error else None)
        except Exception as cause:  # nobody waits for this thread, so the client would never hear of the end
            error = _recording_failure(cause)
            self._queue.finish(self.job.id, "failed", error.message)
        job = self._queue.store.get(self.job.id)
        self._service.metrics.sessions.labels(error.code if error else "ended").inc()
        with suppress(*DISK_ERRORS):
            self._queue.release(self._run)
        if error:
            self._deliver(error)
        self._deliver(SessionEnded(job.id if job and job.status == "completed" else None))


def _recording_failure(error: Exception) -> SessionError:
    log.error("A session's recording failed.", exc_info=error)
    return SessionError("generation_failed", f"The recording failed: {error}")
