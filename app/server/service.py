"""The server without its HTTP: the queue, and the threads that restore the machine and then run the jobs."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from app.server.config import ServerConfig
from app.server.jobs import intake
from app.server.jobs.disk import DISK_ERRORS
from app.server.jobs.dispatch import Dispatcher, LocalDispatcher
from app.server.jobs.estimates import Estimator, QueueForecast, forecast_queue
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import JobRecord, JobStatus
from app.server.jobs.speech import SPEECH_THREADS, speak_queued_texts
from app.server.metrics import Metrics
from app.server.status import ServerStatus
from app.server.workers.local import LocalWorker
from bootstrap.restore.step import Event
from warmtalk import speech
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, Settings
from warmtalk.errors import InputError, WarmtalkError

if TYPE_CHECKING:
    from app.server.workers.cluster.fleet import Fleet

log = logging.getLogger(__name__)

Restore = Callable[[Callable[[Event], None]], None]  # raises a WarmtalkError if it fails

EXPIRY_POLL_SECONDS = 1


class Service:
    def __init__(
        self,
        profile: Profile,
        serving: ServerConfig,
        voice: speech.Voice,
        restore: Restore | None = None,
        fleet: "Fleet | None" = None,
    ) -> None:
        """With no `fleet`, the one worker is a process on this machine."""
        self.profile, self.serving, self.voice, self._restore, self._fleet = profile, serving, voice, restore, fleet
        self.status = ServerStatus("restoring" if restore else "starting")
        self.estimator, self.metrics = Estimator(), Metrics()
        self.queue = JobQueue(profile.paths, serving, self._on_finish, self.status.add_note)
        self.failed = threading.Event()  # the server cannot go on, and its status says why
        self.metrics.ready.set_function(lambda: self.status.phase == "ready")
        self.metrics.workers.set_function(lambda: self.status.workers)
        self.metrics.queued.set_function(lambda: self._count("queued"))
        self.metrics.running.set_function(lambda: self._count("in_progress"))
        self._dispatcher = self._create_dispatcher()
        self._closed = threading.Event()
        speak = partial(speak_queued_texts, self.queue, profile, voice, self._closed)
        loops = [self._restore_and_dispatch, self._expire_jobs, *[speak] * SPEECH_THREADS]
        self._threads = [threading.Thread(target=self._run_or_fail, args=[loop], daemon=True) for loop in loops]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Running jobs go back to the queue, and a restore is abandoned: both resume at the next start."""
        self._closed.set()
        self._dispatcher.close()
        self.queue.wake_all()
        if self.status.phase != "restoring":
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(20)
            self.queue.store.close()

    def submit(
        self,
        files: Path,
        names: dict[str, str],
        settings: Settings,
        text: str = "",
        notes: tuple[str, ...] = (),
        client_left: Callable[[], bool] = lambda: False,
    ) -> JobRecord:
        """Check and queue a job whose files are in a `queue.incoming()` folder, each named after its role.

        A text is spoken later, as part of the job. Raises `CancelledError` if the client has left by the end.
        """
        if "source" not in names:
            raise InputError("input_reference is missing: send a picture, or a video to dub.", "source")
        if "audio" in names and text:
            raise InputError("Send audio or text, not both.", "text")
        if "audio" not in names and not text:
            raise InputError("audio is missing: send a recording, or text.", "audio")
        self.check_speakers(names)
        if text:
            speech.check_text(text, self.voice)
        job = intake.create_job(files, names, settings, text, self.profile, notes)
        if client_left():
            raise CancelledError
        self.queue.add(job, files)
        return job

    def check_speakers(self, roles: Collection[str]) -> None:
        if "second_audio" in roles and not self.takes_two_speakers():
            raise InputError(
                "A second speaker needs an adapter that `warmtalk up --two-speakers` restores.", "second_audio"
            )

    def takes_two_speakers(self) -> bool:
        if self._fleet:
            return self._fleet.may_have_two_speakers
        return self.profile.has_two_speakers or (self.profile.two_speakers and self.status.phase == "restoring")

    def forecast(self, jobs: list[JobRecord]) -> dict[str, QueueForecast]:
        """By id, for each unfinished job of a `queue.store.all()`."""
        return forecast_queue(jobs, self.queue.progress, self.estimator, self.status.workers)

    def retry_after(self) -> int:
        """Seconds until the queue should have room."""
        waits = (each.seconds_left for each in self.forecast(self.queue.store.all()).values())
        return max(1, math.ceil(min((30 if seconds is None else seconds for seconds in waits), default=0)))

    def _create_dispatcher(self) -> Dispatcher:
        parts = self.queue, self.status, self.estimator, self.metrics
        if self._fleet is None:
            return LocalDispatcher(LocalWorker(self.profile, self.serving), *parts)
        from app.server.jobs.fleet_dispatch import FleetDispatcher

        return FleetDispatcher(self._fleet, *parts)

    def _count(self, status: JobStatus) -> int:
        return sum(job.status == status for job in self.queue.store.all())

    def _run_or_fail(self, loop: Callable[[], None]) -> None:
        """A server that takes jobs and never runs them is worse than one that exits."""
        try:
            loop()
        except Exception as error:
            if not isinstance(error, WarmtalkError):
                log.exception("The queue has stopped.")
            self.status.set_failed(str(error))
            self.failed.set()

    def _restore_and_dispatch(self) -> None:
        if self._restore:
            self._dispatcher.prepare()
            self._restore(self.status.on_restore_event)
        self._dispatcher.run()

    def _expire_jobs(self) -> None:
        with suppress(InputError, *DISK_ERRORS):
            intake.warm_up(self.queue.scratch, self.profile)
        while not self._closed.wait(EXPIRY_POLL_SECONDS):
            with suppress(*DISK_ERRORS):
                self.queue.expire()

    def _on_finish(self, job: JobRecord) -> None:
        waited, settings = (job.started_at or time.time()) - job.created_at, job.settings
        self.metrics.finished.labels(job.status).inc()
        if job.status == "completed":
            self.metrics.video_seconds.inc(job.frames / FPS)
            self.metrics.wait_seconds.observe(waited)
            self.metrics.run_seconds.observe(job.run_seconds)
        log.info(
            f"{job.id} {job.status}: {job.frames / FPS:.1f} s at {settings.size}, {settings.preset}, "
            f"seed {settings.seed}, {job.windows_done} of {job.windows} windows, "
            f"waited {waited:.1f} s, ran {job.run_seconds:.1f} s"
            + (f". {' '.join(job.error.split())}" if job.error else "")
        )
