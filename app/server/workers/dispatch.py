"""Keeps one worker alive and busy."""

import logging
import threading

from app.server.jobs.estimates import Estimator
from app.server.jobs.queue import JobQueue
from app.server.jobs.runner import Runner
from app.server.metrics import Metrics
from app.server.status import Status
from app.server.workers.messages import Memory, Notice, Report, Worker, WorkerDiedError, WorkerProgress
from warmtalk.errors import UnavailableError

log = logging.getLogger(__name__)

STARTS = 3  # tries in a row
IDLE_SECONDS = 0.5  # between looks at an idle worker; a new job does not wait for this


class Dispatcher:
    def __init__(self, worker: Worker, queue: JobQueue, status: Status, speed: Estimator, metrics: Metrics) -> None:
        self._worker, self._queue, self._status, self._speed, self._metrics = worker, queue, status, speed, metrics
        self._closing = threading.Event()
        self._runner = Runner(queue, speed, metrics, self._closing)

    def run(self) -> None:
        """Until `close`. Raises a `WarmtalkError` if no worker will start."""
        try:
            self._start()
            while not self._closing.is_set():
                if not self._worker.alive():
                    log.warning("The worker died. Starting another.")
                    self._metrics.restarts.inc()
                    self._start()
                elif run := self._queue.take(IDLE_SECONDS):
                    self._runner.run(run, self._worker.make)
        finally:
            self._worker.kill()

    def close(self) -> None:
        self._closing.set()
        self._worker.kill()

    def _start(self) -> None:
        for tries in range(1, STARTS + 1):
            if self._closing.is_set():
                return
            self._status.starting(WorkerProgress(0, "Starting the worker"))
            try:
                ready = self._worker.start(self._hear_start)
            except WorkerDiedError as why:
                if tries == STARTS:
                    raise UnavailableError(f"The worker died {tries} times as it started; at the last, {why}.") from why
            else:
                for settings, seconds in ready.timings:
                    self._speed.measured(settings, seconds)
                self._status.ready(ready.device)
                return

    def _hear_start(self, report: Report) -> None:
        match report:
            case WorkerProgress():
                self._status.starting(report)
            case Notice(text):
                self._status.note(text)
            case Memory():
                self._metrics.memory(report)
        if self._closing.is_set():
            self._worker.kill()
