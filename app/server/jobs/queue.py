"""A job's life: queued, in progress, and then completed, failed or cancelled. Safe to use from any thread."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from app.server.config import ServerConfig
from app.server.jobs.folder import JobFolder, sync
from app.server.jobs.store import UNFINISHED, JobRecord, JobStatus, JobStore
from app.server.workers.messages import EncodedWindow
from warmtalk.errors import UnavailableError, WarmtalkError

MOST_DEATHS_HERE = 3  # at one window
MOST_DEATHS = 8  # in all
RUNNING = ("in_progress",)


class QueueFullError(WarmtalkError):
    pass


@dataclass
class Run:
    """A job in a worker's hands: what changes too fast to be stored."""

    job: JobRecord
    fraction: float
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def offered(self) -> bool:
        """No worker has taken it up yet."""
        return self.job.status == "queued"


class JobQueue:
    def __init__(self, root: Path, serving: ServerConfig, on_finish: Callable[[JobRecord], None]) -> None:
        self._root, self._serving, self._on_finish = root.absolute(), serving, on_finish
        self._changed = threading.Condition()
        self.runs: dict[str, Run] = {}
        self.scratch = self._root / "scratch"  # uploads on their way in, and deleted jobs on their way out
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.store = JobStore(root / "queue.sqlite")
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"{root} cannot be written ({error.strerror}): choose another place with --workspace."
            ) from error
        for job in self.store.unfinished():
            if job.status == "in_progress":
                self.interrupted(job, "the server was killed")

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self._root / job_id)

    def incoming(self) -> tempfile.TemporaryDirectory[str]:
        """Where a job's files are gathered for `add`. Unless they are added, nothing stays."""
        self.check_room()
        return tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True)

    def check_room(self) -> None:
        if len(self.store.unfinished()) >= self._serving.queue:
            raise QueueFullError(f"The queue is full, with {self._serving.queue} jobs: try again when one has ended.")

    def add(self, job: JobRecord, files: Path) -> None:
        JobFolder(files).stream.touch()
        sync(*files.iterdir(), files)
        with self._changed:
            self.check_room()
            folder = files.rename(self.folder(job.id).path)
            try:
                sync(self._root)
                self.store.add(job)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            self._changed.notify()

    def take(self, timeout: float) -> Run | None:
        """The next job, for a worker that is free now. Hand it to `release` afterwards."""
        with self._changed:
            if run := self.offer(timeout):
                self.begin(run)
            return run

    def offer(self, timeout: float) -> Run | None:
        """The next job, for whichever worker is free first. Until `begin` it is queued, and no other is given out."""
        with self._changed:
            if job := self._changed.wait_for(self._next, timeout):
                self.runs[job.id] = Run(job, job.windows_done / job.windows)
                return self.runs[job.id]
            return None

    def _next(self) -> JobRecord | None:
        first = next((job for job in self.store.unfinished() if job.status == "queued"), None)
        busy = first and (first.id in self.runs or any(run.offered for run in self.runs.values()))
        return None if busy else first

    def begin(self, run: Run) -> None:
        """A worker has taken the job up."""
        with self._changed:
            begun = {"status": "in_progress", "started_at": run.job.started_at or time.time()}
            run.job = self.store.update(run.job.id, ("queued",), **begun) or run.job
            self._changed.notify()

    def release(self, run: Run) -> None:
        """A job that has not finished is back in its place, and so ahead of whichever is on offer."""
        with self._changed:
            del self.runs[run.job.id]
            self._changed.notify()
            job = self.store.update(run.job.id, RUNNING, status="queued") or self.store.get(run.job.id)
            for other in self.runs.values():
                if other.offered and job and not job.finished:
                    other.stop.set()
        if job and job.finished:
            self.folder(job.id).tidy()  # a window may have landed just after it was cancelled

    def stop_runs(self) -> None:
        with self._changed:
            for run in self.runs.values():
                run.stop.set()

    def keep(self, job: JobRecord, piece: EncodedWindow) -> JobRecord | None:
        """Store a window, from which the job can then resume."""
        self.folder(job.id).keep(piece, at=job.stream_bytes)
        return self.store.update(
            job.id,
            RUNNING,
            windows_done=piece.index + 1,
            stream_bytes=job.stream_bytes + len(piece.fragment),
            seconds=job.seconds | {stage: job.seconds.get(stage, 0) + took for stage, took in piece.seconds.items()},
            deaths_here=0,
        )

    def interrupted(self, job: JobRecord, why: str) -> None:
        """Put a job back at the head of the queue, unless it seems to be the cause."""
        if job.deaths_here + 1 >= MOST_DEATHS_HERE or job.deaths + 1 >= MOST_DEATHS:
            self.finish(job.id, "failed", f"The job was given up after {job.deaths + 1} crashes; at the last, {why}.")
        else:
            notes = [*job.notes, f"Resumed at window {min(job.windows_done + 1, job.windows)}, after {why}."]
            counts = {"deaths": job.deaths + 1, "deaths_here": job.deaths_here + 1}
            self.store.update(job.id, RUNNING, status="queued", notes=notes, **counts)

    def finish(self, job_id: str, status: JobStatus, error: str | None = None) -> None:
        """The first word counts: a job that has finished already stays as it is."""
        with self._changed:
            job = self.store.update(job_id, UNFINISHED, status=status, error=error, finished_at=time.time())
            if job is None:
                return
            if run := self.runs.get(job_id):
                run.stop.set()
        self.folder(job_id).tidy()
        self._on_finish(job)

    def delete(self, job: JobRecord) -> None:
        self.store.remove(job.id)
        with suppress(FileNotFoundError):  # moved away first, where no late window can land in it
            shutil.rmtree(self.folder(job.id).path.rename(self.scratch / job.id), ignore_errors=True)

    def expires_at(self, job: JobRecord) -> float | None:
        days = self._serving.keep_days
        return job.finished_at + 86400 * days if job.finished_at and days else None

    def expire(self) -> None:
        if self._serving.keep_days:
            for job in self.store.finished_before(time.time() - 86400 * self._serving.keep_days):
                self.delete(job)
