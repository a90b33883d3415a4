"""Keeps the workers supplied with jobs, and the server's status true to them."""

import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from app.server.jobs.estimates import Estimator
from app.server.jobs.queue import JobQueue, JobRun
from app.server.jobs.runner import JobRunner
from app.server.metrics import Metrics
from app.server.status import ServerStatus
from app.server.workers.local import LocalWorker
from app.server.workers.messages import (
    MemoryReport,
    Render,
    Report,
    RunSession,
    WorkerDiedError,
    WorkerProgress,
    WorkerWarning,
)
from warmtalk.errors import UnavailableError, WarmtalkError
from warmtalk.system.machine import free_bytes, is_disk_full

log = logging.getLogger(__name__)

MAX_STARTS = 3  # in a row
DISK_RETRY_SECONDS = 5  # between starts of a worker while the disk is full
IDLE_POLL_SECONDS = 0.5  # between checks of an idle worker; a new job does not wait for this


class Dispatcher(ABC):
    def __init__(self, queue: JobQueue, status: ServerStatus, estimator: Estimator, metrics: Metrics) -> None:
        self._queue, self._status, self._estimator, self._metrics = queue, status, estimator, metrics
        self._closing = threading.Event()
        self._runner = JobRunner(queue, estimator, metrics, self._closing)

    def prepare(self) -> None:  # noqa: B027
        """Begin whatever part of the start-up can overlap a restore."""

    @abstractmethod
    def run(self) -> None:
        """Until `close`. Raises a `WarmtalkError` if no worker will start."""

    def close(self) -> None:
        self._closing.set()

    def _run_on_worker(self, run: JobRun, render: Render, run_session: RunSession) -> None:
        if run.session:
            run.session(run_session)
        else:
            self._runner.run(run, render)


class LocalDispatcher(Dispatcher):
    def __init__(
        self, worker: LocalWorker, queue: JobQueue, status: ServerStatus, estimator: Estimator, metrics: Metrics
    ) -> None:
        super().__init__(queue, status, estimator, metrics)
        self._worker = worker
        status.is_stalled = worker.is_stalled

    def prepare(self) -> None:
        with suppress(OSError):  # `run` tries again, and says why it cannot
            self._worker.spawn()

    def run(self) -> None:
        try:
            self._start_worker()
            while not self._closing.is_set():
                if not self._worker.is_alive():
                    log.warning("The worker died. Starting another.")
                    self._metrics.restarts.inc()
                    self._start_worker()
                elif run := self._queue.take(IDLE_POLL_SECONDS):
                    self._run_on_worker(run, self._worker.render, self._worker.run_session)
        finally:
            self._worker.kill()

    def close(self) -> None:
        super().close()
        self._worker.kill()

    def _start_worker(self) -> None:
        """A worker needs a little room on the disk to warm up. Without it, the server still serves what it has."""
        while not self._closing.is_set():
            try:
                self._try_to_start_worker()
                return
            except (WarmtalkError, OSError) as error:
                if not is_disk_full(error) and free_bytes(self._queue.folders.root):  # not every error says so
                    raise
            self._worker.kill()
            self._status.set_starting(WorkerProgress(0, "The disk is full: the worker starts once there is room"))
            self._closing.wait(DISK_RETRY_SECONDS)

    def _try_to_start_worker(self) -> None:
        for attempt in range(1, MAX_STARTS + 1):
            if self._closing.is_set():
                return
            self._status.set_starting(WorkerProgress(0, "Starting the worker"))
            self._status.clear_notes("worker")  # the new one repeats those that still hold
            try:
                ready = self._worker.start(self._on_startup_report)
            except WorkerDiedError as cause:
                if attempt == MAX_STARTS:
                    raise UnavailableError(
                        f"The worker died {attempt} times as it started; at the last, {cause}."
                    ) from cause
            else:
                for settings, seconds in ready.timings:
                    self._estimator.record(settings, seconds)
                self._status.budget = ready.budget
                self._status.set_ready(ready.device)
                return

    def _on_startup_report(self, report: Report) -> None:
        match report:
            case WorkerProgress():
                self._status.set_starting(report)
            case WorkerWarning(text):
                self._status.add_note(text, "worker")
            case MemoryReport():
                self._metrics.record_memory(report)
        if self._closing.is_set():
            self._worker.kill()
