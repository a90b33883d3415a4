"""The server without its HTTP: the queue, and the threads that restore the machine and then run the jobs."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from app.server.config import ServerConfig
from app.server.jobs import new_job
from app.server.jobs.disk import DISK_ERRORS, file_checksum, is_disk_full
from app.server.jobs.dispatch import Dispatcher, LocalDispatcher
from app.server.jobs.estimates import Estimator, QueueForecast, forecast_queue
from app.server.jobs.record import JobRecord, JobStatus
from app.server.jobs.recovery import open_queue
from app.server.jobs.replan import replan
from app.server.jobs.submit import ConflictError, Submitter
from app.server.jobs.tts_threads import SPEECH_THREADS, speak_queued_texts
from app.server.metrics import Metrics
from app.server.status import ServerStatus
from app.server.webhook import Webhook
from app.server.workers.local import LocalWorker
from bootstrap.restore.step import Event
from warmtalk import speech
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.request.checked import Capacity
from warmtalk.request.model_record import model_record

if TYPE_CHECKING:
    from app.server.workers.cluster.fleet import Fleet

log = logging.getLogger(__name__)

Restore = Callable[[Callable[[Event], None]], None]  # raises a WarmtalkError if it fails

HOUSEKEEPING_SECONDS = 1
READY_POLL_SECONDS = 0.1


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
        self.model_record = model_record(profile)  # now, since a file that is replaced later is not loaded
        self.status = ServerStatus("restoring" if restore else "starting")
        webhooks = [Webhook(serving.webhook, self.status)] if serving.webhook else []
        self.estimator, self.metrics = Estimator(), Metrics()
        self.queue = open_queue(profile.paths, serving, self._on_finish, self.status.add_note)
        self.submitter = Submitter(self.queue, profile, voice, self.capacity)
        self._cutting = threading.Lock()  # the video of a job that was cut short
        self.failed = threading.Event()  # the server cannot go on, and its status says why
        self.metrics.ready.set_function(lambda: self.status.phase == "ready")
        self.metrics.workers.set_function(lambda: self.status.workers)
        self.metrics.queued.set_function(lambda: self._count("queued"))
        self.metrics.running.set_function(lambda: self._count("in_progress"))
        self.metrics.live_slots.set_function(self.live_slots)
        self.metrics.running_sessions.set_function(lambda: len(self.queue.sessions()))
        self._dispatcher = self._create_dispatcher()
        self._closed = threading.Event()
        speak = partial(speak_queued_texts, self.queue, profile, voice, self._closed, set())
        loops = [self._restore_and_dispatch, self._replan_when_ready, self._keep_house, *[speak] * SPEECH_THREADS]
        loops += [partial(webhook.run, self.queue.store, self._closed) for webhook in webhooks]
        self._threads = [threading.Thread(target=self._run_or_fail, args=[loop], daemon=True) for loop in loops]

    def start(self) -> None:
        self.queue.held = {job.id for job in self.queue.store.unfinished()}  # until they have been replanned
        for thread in self._threads:
            thread.start()

    def drain(self) -> None:
        """Take no more live sessions, and give those that run their time to end."""
        seconds = self.serving.live_drain_seconds
        self.queue.takes_sessions, self.status.stops_at = False, time.monotonic() + seconds
        if sessions := len(self.queue.sessions()):
            log.info(f"Waiting up to {seconds:g} s for live sessions to end ({sessions}). Signal again to stop now.")
            self.queue.wait_for_sessions(seconds)

    def close(self) -> None:
        """Running jobs go back to the queue, and a restore is abandoned: both resume at the next start."""
        self._closed.set()
        self._dispatcher.close()
        self.queue.wake_all()
        if self.status.phase != "restoring":
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(20)
            self.queue.wait_for_sessions(20)
            self.queue.store.close()

    def with_video(self, job: JobRecord) -> JobRecord:
        """The job, once its video is a file. That of a job that was cut short is written when it is first wanted."""
        if job.status == "completed":
            return job
        if not job.is_cut_short:
            raise ConflictError(f"There is no video to download: the job is {job.status}. {job.error or ''}".strip())
        with self._cutting:
            job = self.queue.store.get(job.id) or job
            folder = self.queue.folders[job.id]
            if folder.video.name not in job.checksums and (windows := folder.write_cut_video(job)):
                checksums = job.checksums | {folder.video.name: file_checksum(folder.video)}
                damage = f"Only {windows} of its windows are kept, because the next was damaged on the server's disk."
                notes = [*job.notes, damage] if windows < job.windows_done else job.notes
                changes = {"checksums": checksums, "notes": notes}
                job = self.queue.store.update(job.id, ("cancelled",), windows_done=windows, **changes) or job
                with suppress(OSError):  # the video may have taken the last of the disk
                    folder.write_record(job)
                    folder.remove_partial_files(job)
        return job

    def capacity(self) -> Capacity:
        profile = self.profile
        if self._fleet:
            two_speakers = self._fleet.may_have_two_speakers
        else:
            two_speakers = profile.has_two_speakers or (profile.two_speakers and self.status.phase == "restoring")
        memory, max_takes = self.status.budget, self.serving.queue
        return Capacity.of(profile, voice=self.voice, two_speakers=two_speakers, memory=memory, max_takes=max_takes)

    def live_slots(self) -> int:
        """How many more live sessions could start now."""
        return max(0, self.status.workers - len(self.queue.sessions())) if self.queue.takes_sessions else 0

    def waits_for_session(self, job: JobRecord) -> bool:
        return job.status == "queued" and not job.live and 0 < self.status.workers <= len(self.queue.sessions())

    def forecast(self, jobs: list[JobRecord]) -> dict[str, QueueForecast]:
        """By id, for each unfinished job of a `queue.store.all()`."""
        sessions = sum(job.live and not job.finished for job in jobs)  # each holds a worker for no known time
        return forecast_queue(jobs, self.queue.progress, self.estimator, max(0, self.status.workers - sessions))

    def retry_after(self) -> int:
        """Seconds until the queue should have room."""
        waits = (each.seconds_left for each in self.forecast(self.queue.store.all()).values())
        return max(1, math.ceil(min((30 if seconds is None else seconds for seconds in waits), default=0)))

    def expires_at(self, job: JobRecord) -> float | None:
        days = self.serving.keep_days
        return job.finished_at + 86400 * days if job.finished_at and days else None

    def delete_expired(self) -> None:
        for job in self.queue.store.all():
            if (expires_at := self.expires_at(job)) and expires_at < time.time():
                with suppress(OSError):  # it stays listed, and is tried again
                    self.queue.delete(job)

    def flush_store(self) -> None:
        """Write the changes that the disk has refused so far, and say so for as long as it refuses."""
        try:
            self.queue.store.flush()
        except DISK_ERRORS as error:
            cause = "the disk is full" if is_disk_full(error) else error
            note = f"The queue's database cannot be written ({cause}). Its changes wait in memory until it can."
            self.status.add_note(note, "database")
        else:
            self.status.clear_notes("database")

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

    def _replan_when_ready(self) -> None:
        """Not before a worker has loaded: a server that was started with the wrong model by mistake changes no job."""
        while not self.status.workers:
            if self._closed.wait(READY_POLL_SECONDS):
                return
        for job in self.queue.store.all():
            if job.id in self.queue.held and not self._closed.is_set():
                if not job.finished:
                    replan(job, self.queue, self.profile, self.capacity())
                self.queue.unhold(job.id)

    def _keep_house(self) -> None:
        with suppress(InputError, *DISK_ERRORS):
            new_job.warm_up(self.queue.folders.scratch, self.profile)
        while not self._closed.wait(HOUSEKEEPING_SECONDS):
            self.delete_expired()
            self.flush_store()

    def _on_finish(self, job: JobRecord) -> None:
        waited, settings = (job.started_at or time.time()) - job.created_at, job.settings
        self.metrics.finished.labels(job.status).inc()
        if job.status == "completed":
            self.metrics.video_seconds.inc(job.frames / FPS)
            self.metrics.wait_seconds.observe(waited)
            self.metrics.run_seconds.observe(job.run_seconds)
        line = (
            f"{job.id} {job.status}: {job.frames / FPS:.1f} s at {settings.size}, {settings.preset}, "
            f"seed {settings.seed}, {job.windows_done} of {job.windows} windows, "
            f"waited {waited:.1f} s, ran {job.run_seconds:.1f} s"
        )
        if job.error_field == "text":  # that error may quote the user's words, and a log outlives its job
            line += ". Its text could not be spoken: the job's error says why."
        elif job.error:
            line += f". {' '.join(job.error.split())}"
        log.info(line)
