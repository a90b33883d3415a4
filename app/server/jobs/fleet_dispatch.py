"""The dispatcher for a Ray cluster: offers each job in turn to whichever replica is free first."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait

from app.server.jobs.dispatch import IDLE_POLL_SECONDS, Dispatcher
from app.server.jobs.estimates import Estimator
from app.server.jobs.queue import JobQueue
from app.server.metrics import Metrics
from app.server.status import ServerStatus
from app.server.workers.cluster.fleet import Fleet
from app.server.workers.cluster.placement import MAX_REPLICAS
from app.server.workers.cluster.replica import StartupReport
from app.server.workers.messages import MemoryReport, WorkerDiedError, WorkerProgress, WorkerReady, WorkerWarning
from warmtalk.errors import UnavailableError, WarmtalkError

log = logging.getLogger(__name__)

WAITING = WorkerProgress(0, "Waiting for Ray to start a replica")


class FleetDispatcher(Dispatcher):
    def __init__(
        self, fleet: Fleet, queue: JobQueue, status: ServerStatus, estimator: Estimator, metrics: Metrics
    ) -> None:
        super().__init__(queue, status, estimator, metrics)
        self._fleet = fleet
        self._loading: dict[str, WorkerProgress] = {}  # by replica
        self._devices: set[str] = set()
        self._last_failure: str | None = None  # of a replica that could not start

    def run(self) -> None:
        self._status.set_starting(WAITING)
        runs: set[Future[None]] = set()
        with self._fleet.deployed(), ThreadPoolExecutor(MAX_REPLICAS + 1, "warmtalk-job") as threads:
            try:
                while not self._closing.is_set():
                    if not self._refresh_status():
                        self._closing.wait(IDLE_POLL_SECONDS)
                    elif run := self._queue.offer(IDLE_POLL_SECONDS):
                        runs.add(threads.submit(self._run_on_worker, run, self._fleet.render, self._fleet.run_session))
                    ended, runs = wait(runs, timeout=0)
                    for each in ended:
                        each.result()
            finally:
                self._closing.set()
                self._queue.stop_runs()

    def _refresh_status(self) -> int:
        """Returns how many replicas are warm."""
        warm, reports, deploy_error = self._fleet.poll()
        for report in reports:
            self._on_startup_report(report)
        if deploy_error:
            raise UnavailableError(self._last_failure or f"No replica could start: {deploy_error}")
        if (lost := self._status.workers - warm) > 0:
            log.warning(f"Lost {lost} of {self._status.workers} replicas. Ray starts others where it has room.")
            self._metrics.restarts.inc(lost)
        if warm:
            self._loading.clear()
            self._status.set_ready(" or ".join(sorted(self._devices)), warm)
        else:
            self._status.set_starting(next(reversed(self._loading.values()), WAITING))  # show the newest replica's
        return warm

    def _on_startup_report(self, report: StartupReport) -> None:
        match report.message:
            case WorkerProgress() as progress:
                self._loading[report.replica] = progress
            case WorkerWarning(text):
                self._status.add_note(f"On {report.host}: {text}")
            case MemoryReport() as memory:
                self._metrics.record_memory(memory)
            case WorkerReady(device, timings, budget):
                self._devices.add(device)
                self._status.clear_notes(f"replica on {report.host}")
                budgets = filter(None, (self._status.budget, budget))  # a job may land on any replica
                self._status.budget = min(budgets, key=lambda each: each.gpu, default=None)
                for settings, seconds in timings:
                    self._estimator.record(settings, seconds)
            case WarmtalkError() | WorkerDiedError() as cause:
                self._loading.pop(report.replica, None)
                self._last_failure = f"A replica could not start on {report.host}: {str(cause).removesuffix('.')}."
                self._status.add_note(self._last_failure, topic=f"replica on {report.host}")
