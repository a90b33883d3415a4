"""A job's state transitions: queued, in progress, and then completed, failed or cancelled. Thread-safe."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from app.server.config import ServerConfig
from app.server.jobs.folder import JobFolder, JobFolders
from app.server.jobs.record import UNFINISHED, JobRecord, JobStatus
from app.server.jobs.store import JobStore
from app.server.workers.messages import RunSession
from warmtalk.errors import QueueFullError, UnavailableError
from warmtalk.system.atomic import fsync

MAX_CRASHES_AT_A_WINDOW = 3
MAX_CRASHES = 8
SESSION_END_SECONDS = 10  # for which a cancellation waits for a live session to end
RUNNING = ("in_progress",)


class NoWorkerError(UnavailableError):
    pass


@dataclass(eq=False)
class JobRun:
    """One attempt at a job, with the state that changes too often to be stored."""

    job: JobRecord
    fraction: float = 0
    stop: threading.Event = field(default_factory=threading.Event)
    counted_until: float = 0  # the monotonic time up to which `job.run_seconds` counts
    session: Callable[[RunSession], None] | None = None  # runs a live session on a worker, and releases the run
    session_key: str | None = None
    replaced: bool = False  # by a newer session with its key

    @property
    def offered(self) -> bool:
        """No worker has accepted it yet."""
        return self.job.status == "queued"

    def run_seconds(self) -> float:
        return self.job.run_seconds + (0 if self.offered else time.monotonic() - self.counted_until)


class JobQueue:
    def __init__(
        self, store: JobStore, folders: JobFolders, serving: ServerConfig, on_finish: Callable[[JobRecord], None]
    ) -> None:
        self.store, self.folders, self._serving, self._on_finish = store, folders, serving, on_finish
        self.changed = threading.Condition()
        self._runs: dict[str, JobRun] = {}
        self._waiting_sessions: list[JobRun] = []  # in `_runs`, and not yet handed out
        self.held: set[str] = set()  # jobs that keep their place, but are neither spoken nor run until `unhold`
        self.takes_sessions = True  # until the server is told to stop
        self._workers = 0  # when the last session was added

    def progress(self, job: JobRecord) -> float:
        run = self._runs.get(job.id)
        return max(run.fraction if run else 0, job.windows_done / job.windows)

    def check_room(self, jobs: int = 1) -> None:
        if (unfinished := len(self.store.unfinished())) + jobs > self._serving.queue:
            full = "is full" if jobs == 1 else f"has no room for {jobs} takes"
            raise QueueFullError(f"The queue {full}, with {unfinished} jobs: try again when one has ended.")

    def add(self, jobs: list[JobRecord], folders: list[Path]) -> None:
        """The takes of one request, each with its folder from `JobFolders.incoming`: all of them, or none."""
        for job, files in zip(jobs, folders, strict=True):
            JobFolder(files).stream.touch()
            fsync(*files.iterdir())
            JobFolder(files).write_record(job)
        with self.changed:
            self.check_room(len(jobs))
            self._store(jobs, folders)

    def _store(self, jobs: list[JobRecord], folders: list[Path]) -> None:
        with ExitStack() as undo:
            for job in jobs:
                undo.callback(self.delete, job)
            self.folders.add({job.id: files for job, files in zip(jobs, folders, strict=True)})
            for job in jobs:
                self.store.add(job)
            undo.pop_all()
        self.changed.notify_all()

    def sessions(self) -> list[JobRun]:
        """Those that hold a worker, or are about to."""
        return [run for run in self._active_runs() if run.job.live]

    def check_worker_for_session(self, workers: int, key: str | None) -> None:
        """A session may take a worker from a job, but from another session only if that has the same `key`."""
        if not self.takes_sessions:
            raise NoWorkerError("The server is stopping: use another, or try again when it has started.")
        if not workers:
            raise NoWorkerError("No worker is ready: try again when /ready answers 200.")
        if sum(not key or run.session_key != key for run in self.sessions()) >= workers:
            raise NoWorkerError(f"Every worker has a live session ({workers}): try again when one has ended.")

    def add_session(self, run: JobRun, files: Path, workers: int) -> None:
        """It goes before every job, however full the queue is."""
        JobFolder(files).session_video.touch()
        JobFolder(files).write_record(run.job)
        with self.changed:
            self.check_worker_for_session(workers, run.session_key)
            self._store([run.job], [files])
            for earlier in self.sessions():
                if run.session_key and earlier.session_key == run.session_key:
                    earlier.replaced = True
                    earlier.stop.set()
            self._withdraw_offers()
            self._runs[run.job.id], self._workers = run, workers
            self._waiting_sessions.append(run)

    def wait_for_sessions(self, timeout: float) -> None:
        """Until each has ended, and its recording is stored."""
        with self.changed:
            self.changed.wait_for(lambda: not any(run.job.live for run in self._runs.values()), timeout)

    def withdraw_session(self, run: JobRun) -> bool:
        """False if it has been handed out, or withdrawn, already."""
        with self.changed:
            if waiting := run in self._waiting_sessions:
                self._waiting_sessions.remove(run)
            return waiting

    def yield_to_session(self, run: JobRun) -> None:
        """Between a job's windows: stop it, if a session waits and no other worker is free or about to be."""
        with self.changed:
            runs = self._active_runs()
            if any(each.job.live and each.offered for each in runs) and len(runs) > self._workers:
                run.stop.set()

    def _active_runs(self) -> list[JobRun]:
        with self.changed:
            return [run for run in self._runs.values() if not run.stop.is_set()]

    def _withdraw_offers(self) -> None:
        for run in self._runs.values():
            if run.offered and not run.job.live:
                run.stop.set()

    def unhold(self, job_id: str) -> None:
        with self.changed:
            self.held.discard(job_id)
            self.changed.notify_all()

    def wake_all(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def take(self, timeout: float) -> JobRun | None:
        """The next job, for a worker that is free now. Hand it to `release` afterwards."""
        with self.changed:
            if (run := self.offer(timeout)) and not run.session:  # which begins once it is ready
                self.begin(run)
            return run

    def offer(self, timeout: float) -> JobRun | None:
        """The next job, for whichever worker is free first. Until `begin` it stays queued, and no other is offered."""
        with self.changed:
            self.changed.wait_for(lambda: self._waiting_sessions or self._next(), timeout)
            if self._waiting_sessions:
                return self._waiting_sessions.pop(0)
            if job := self._next():
                self._runs[job.id] = JobRun(job)
                return self._runs[job.id]
            return None

    def _next(self) -> JobRecord | None:
        """A job that has no audio yet keeps its place, but does not make the GPU wait."""
        queued = (job for job in self.store.all() if job.status == "queued")
        first = next((job for job in queued if not (job.needs_speech or job.live)), None)
        if first is None or first.id in self._runs or first.id in self.held:
            return None
        return None if any(run.offered for run in self._runs.values()) else first

    def begin(self, run: JobRun) -> None:
        """A worker has accepted the job."""
        with self.changed:
            self.update(run, status="in_progress", started_at=run.job.started_at or time.time())
            self.changed.notify_all()

    def update(self, run: JobRun, **changes: Any) -> None:
        """Change a run's job, unless it has finished meanwhile."""
        run_seconds, run.counted_until = run.run_seconds(), time.monotonic()
        run.job = self.store.update(run.job.id, UNFINISHED, run_seconds=run_seconds, **changes) or run.job

    def release(self, run: JobRun) -> None:
        """An unfinished job returns to its place in the queue, which is ahead of any job on offer."""
        with self.changed:
            del self._runs[run.job.id]
            self.changed.notify_all()
            job = self.store.update(run.job.id, RUNNING, status="queued") or self.store.get(run.job.id)
            if job and not job.finished:
                self._withdraw_offers()
        if job and job.finished:
            with suppress(OSError):  # a window may have arrived just after a cancellation
                self.folders[job.id].remove_partial_files(job)

    def stop_runs(self) -> None:
        with self.changed:
            for run in self._runs.values():
                run.stop.set()

    def record_crash(self, job: JobRecord, cause: str) -> None:
        """Put a job back in the queue, unless it seems to be what causes the crashes."""
        if job.deaths_here + 1 >= MAX_CRASHES_AT_A_WINDOW or job.deaths + 1 >= MAX_CRASHES:
            self.finish(job.id, "failed", f"The job was given up after {job.deaths + 1} crashes; at the last, {cause}.")
        else:
            notes = [*job.notes, f"Resumed at window {min(job.windows_done + 1, job.windows)}, after {cause}."]
            counts = {"deaths": job.deaths + 1, "deaths_here": job.deaths_here + 1}
            self.store.update(job.id, RUNNING, status="queued", notes=notes, **counts)

    def finish(self, job_id: str, status: JobStatus, error: str | None = None, **changes: Any) -> None:
        """Does nothing to a job that has finished already. A cancelled session ends, and keeps its video."""
        with self.changed:
            if run := self._runs.get(job_id):
                if run.session and status == "cancelled":
                    run.stop.set()
                    return
                changes["run_seconds"] = run.run_seconds()
            changes["webhook_due"] = bool(self._serving.webhook)
            job = self.store.update(job_id, UNFINISHED, status=status, error=error, finished_at=time.time(), **changes)
            if job is None:
                return
            if run:
                run.stop.set()
        folder = self.folders[job_id]
        with suppress(OSError):  # the disk may be full, or the job deleted already
            folder.remove_partial_files(job)
            folder.write_record(job)
        self._on_finish(job)

    def cancel(self, job: JobRecord) -> JobRecord:
        """The job afterwards. A live session takes a moment to end, and one that recorded nothing is then gone."""
        self.finish(job.id, "cancelled")
        with self.changed:
            self.changed.wait_for(lambda: not (job.live and job.id in self._runs), SESSION_END_SECONDS)
        return self.store.get(job.id) or replace(job, status="cancelled", finished_at=time.time())

    def delete(self, job: JobRecord) -> None:
        """The folder goes first, or a crash in here would leave it to be recovered as a lost job."""
        self.folders.remove(job.id)
        self.store.remove(job.id)
