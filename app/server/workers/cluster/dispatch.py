"""Offers each job in turn to the fleet, and keeps the server's status true to it."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

from app.server.jobs.estimates import Estimator
from app.server.jobs.queue import JobQueue
from app.server.jobs.runner import Runner
from app.server.metrics import Metrics
from app.server.status import Status
from app.server.workers.cluster.fleet import Fleet
from app.server.workers.cluster.placement import MOST_REPLICAS
from app.server.workers.cluster.replica import Letter
from app.server.workers.dispatch import IDLE_SECONDS
from app.server.workers.messages import Memory, Notice, Ready, WorkerDiedError, WorkerProgress
from warmtalk.errors import UnavailableError, WarmtalkError

log = logging.getLogger(__name__)

WAITING = WorkerProgress(0, "Waiting for Ray to start a replica")


class FleetDispatcher:
    def __init__(self, fleet: Fleet, queue: JobQueue, status: Status, speed: Estimator, metrics: Metrics) -> None:
        self._fleet, self._queue, self._status, self._speed, self._metrics = fleet, queue, status, speed, metrics
        self._closing = threading.Event()
        self._runner = Runner(queue, speed, metrics, self._closing)
        self._loading: dict[str, WorkerProgress] = {}  # by replica
        self._devices: set[str] = set()
        self._failure: str | None = None  # the latest, of a replica that could not start

    def run(self) -> None:
        """Until `close`. Raises a `WarmtalkError` if no replica will start, or the cluster fails."""
        self._status.starting(WAITING)
        runs: set[Future[None]] = set()
        with self._fleet.deployed(), ThreadPoolExecutor(MOST_REPLICAS + 1, "warmtalk-job") as threads:
            try:
                while not self._closing.is_set():
                    if not self._look():
                        self._closing.wait(IDLE_SECONDS)
                    elif run := self._queue.offer(IDLE_SECONDS):
                        runs.add(threads.submit(self._runner.run, run, self._fleet.make))
                    ended, runs = wait(runs, timeout=0)
                    for each in ended:
                        each.result()
            finally:
                self._closing.set()
                self._queue.stop_runs()

    def close(self) -> None:
        self._closing.set()

    def _look(self) -> int:
        """How many replicas are warm."""
        warm, letters, given_up = self._fleet.census()
        for letter in letters:
            self._read(letter)
        if given_up:
            raise UnavailableError(self._failure or f"No replica could start: {given_up}")
        if (lost := self._status.workers - warm) > 0:
            log.warning(f"Lost {lost} of {self._status.workers} replicas. Ray starts others where it has room.")
            self._metrics.restarts.inc(lost)
        if warm:
            self._loading.clear()
            self._status.ready(" or ".join(sorted(self._devices)), warm)
        else:
            self._status.starting(next(reversed(self._loading.values()), WAITING))  # the newest speaks for all
        return warm

    def _read(self, letter: Letter) -> None:
        match letter.news:
            case WorkerProgress() as at:
                self._loading[letter.replica] = at
            case Notice(text):
                self._status.note(f"On {letter.host}: {text}")
            case Memory() as memory:
                self._metrics.memory(memory)
            case Ready(device, timings):
                self._devices.add(device)
                for settings, seconds in timings:
                    self._speed.measured(settings, seconds)
            case WarmtalkError() | WorkerDiedError() as why:
                self._loading.pop(letter.replica, None)
                self._failure = f"A replica could not start on {letter.host}: {str(why).removesuffix('.')}."
                self._status.note(self._failure)
