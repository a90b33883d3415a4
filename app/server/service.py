"""The server without its HTTP: a queue, and a thread that restores and then keeps the workers busy."""

import heapq
import logging
import math
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from app.server.config import ServerConfig
from app.server.jobs.estimates import Estimator
from app.server.jobs.intake import check_job
from app.server.jobs.queue import JobQueue
from app.server.jobs.runner import DISK_ERRORS
from app.server.jobs.store import JobRecord, JobStatus
from app.server.metrics import Metrics
from app.server.status import Status
from app.server.workers.dispatch import Dispatcher
from app.server.workers.local import LocalWorker
from app.server.workers.samples import write_sample
from bootstrap.restore.step import Event
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, Settings, Size
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.media.read.source import read_source
from warmtalk.speech import Voice, speak

if TYPE_CHECKING:
    from app.server.workers.cluster.dispatch import FleetDispatcher
    from app.server.workers.cluster.fleet import Fleet

log = logging.getLogger(__name__)

Restore = Callable[[Callable[[Event], None]], None]  # raises a WarmtalkError if it fails
Outlook = dict[str, tuple[int | None, float | None]]

EXPIRY_SECONDS = 1  # between looks for jobs that are past their age
SUBMISSIONS = 4  # that are read at once: an hour of audio takes a core and some hundreds of MB


class Service:
    def __init__(
        self,
        profile: Profile,
        serving: ServerConfig,
        voice: Voice,
        restore: Restore | None = None,
        fleet: "Fleet | None" = None,
    ) -> None:
        """With no `fleet`, the one worker is a process on this machine."""
        self.profile, self.serving, self._voice, self._restore, self._fleet = profile, serving, voice, restore, fleet
        self.status, self.speed, self.metrics = Status("restoring" if restore else "starting"), Estimator(), Metrics()
        self.queue = JobQueue(profile.paths.jobs, serving, self._finished)
        self.failed = threading.Event()  # the server cannot go on, and its status says why
        self.metrics.ready.set_function(lambda: self.status.phase == "ready")
        self.metrics.workers.set_function(lambda: self.status.workers)
        self.metrics.queued.set_function(lambda: self._count("queued"))
        self.metrics.running.set_function(lambda: self._count("in_progress"))
        self._dispatcher = self._make_dispatcher()
        self._reading = threading.Semaphore(SUBMISSIONS)
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._serve, self._keep_house)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Jobs in progress go back to the queue, and a restore is simply left: both resume at the next start."""
        self._closed.set()
        self._dispatcher.close()
        if self.status.phase != "restoring":
            for thread in self._threads:
                thread.join(20)
            self.queue.store.close()

    def submit(
        self, files: Path, names: dict[str, str], settings: Settings, text: str = "", notes: tuple[str, ...] = ()
    ) -> JobRecord:
        """Check and queue a job whose files lie in a `queue.incoming()` folder, each under its role."""
        if "source" not in names:
            raise InputError("input_reference is missing: send a picture, or a video to dub.")
        if ("audio" in names) == bool(text):
            raise InputError(
                "Send audio or text, not both." if text else "audio is missing: send a recording, or text."
            )
        if "second_audio" in names and not self._takes_two_speakers():
            raise InputError("A second speaker needs an adapter that `warmtalk up --two-speakers` restores.")
        with self._reading:
            if text:
                read_source(files / "source", self.profile.limits, names["source"])  # first, as speaking is slow
                speak(text, files / "audio", self._voice)
                names = names | {"audio": "the spoken text"}
            job = check_job(files, names, settings, self.profile, list(notes))
        self.queue.add(job, files)
        return job

    def fraction(self, job: JobRecord) -> float:
        run = self.queue.runs.get(job.id)
        return max(run.fraction if run else 0, job.windows_done / job.windows)

    def outlook(self) -> Outlook:
        """For each unfinished job: its place among those that wait, and the seconds until it will be done."""
        found: Outlook = {}
        place, workers = 0, self.status.workers
        free_in = [0.0] * max(1, workers)  # a heap: the seconds until each worker is free
        for job in sorted(self.queue.store.unfinished(), key=lambda job: job.status == "queued"):
            seconds = self.speed.estimate(job.settings, job.frames) if workers else None
            done_in = free_in[0] + (seconds or 0) * (1 - self.fraction(job))
            heapq.heapreplace(free_in, done_in)
            place += job.status == "queued"
            found[job.id] = place if job.status == "queued" else None, None if seconds is None else done_in
        return found

    def retry_after(self) -> int:
        """Seconds until the queue should have room."""
        soonest = min((30 if seconds is None else seconds for _, seconds in self.outlook().values()), default=0)
        return max(1, math.ceil(soonest))

    def _make_dispatcher(self) -> "Dispatcher | FleetDispatcher":
        parts = self.queue, self.status, self.speed, self.metrics
        if self._fleet is None:
            return Dispatcher(LocalWorker(self.profile), *parts)
        from app.server.workers.cluster.dispatch import FleetDispatcher

        return FleetDispatcher(self._fleet, *parts)

    def _takes_two_speakers(self) -> bool:
        if self._fleet:
            return self._fleet.may_have_two_speakers
        return self.profile.has_two_speakers or (self.profile.two_speakers and self.status.phase == "restoring")

    def _count(self, status: JobStatus) -> int:
        return sum(job.status == status for job in self.queue.store.unfinished())

    def _serve(self) -> None:
        try:
            if self._restore:
                self._restore(self.status.restoring)
            self._dispatcher.run()
        except Exception as error:  # a server that takes jobs and never runs them is worse than one that exits
            if not isinstance(error, WarmtalkError):
                log.exception("The queue has stopped.")
            self.status.failed(str(error))
            self.failed.set()

    def _keep_house(self) -> None:
        # A first submission would otherwise spend a second or two on imports.
        with suppress(InputError, *DISK_ERRORS), tempfile.TemporaryDirectory(dir=self.queue.scratch) as folder:
            files = write_sample(Path(folder), Size(32, 32), FPS)
            names = {role: path.rename(path.with_name(role)).name for role, path in files.items()}
            check_job(Path(folder), names, Settings(), self.profile, [])
        while not self._closed.wait(EXPIRY_SECONDS):
            with suppress(*DISK_ERRORS):
                self.queue.expire()

    def _finished(self, job: JobRecord) -> None:
        self.metrics.finished(job)
        now, settings = time.time(), job.settings
        started = job.started_at or now
        log.info(
            f"{job.id} {job.status}: {job.frames / FPS:.1f} s at {settings.size}, {settings.preset}, "
            f"seed {settings.seed}, {job.windows_done} of {job.windows} windows, "
            f"waited {started - job.created_at:.1f} s, ran {now - started:.1f} s"
            + (f". {' '.join(job.error.split())}" if job.error else "")
        )
