"""The jobs' records: read from memory, and written through to SQLite.

A new job is on the disk when `add` returns, or else is refused. Any other change holds even if the disk refuses it,
and is written by a later change or by `flush`. So a full disk never keeps a job from failing, or from being deleted.
"""

import math
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from app.server.jobs.record import JobRecord
from warmtalk.config.workspace import Workspace
from warmtalk.errors import InputError, UnavailableError
from warmtalk.system.machine import is_disk_full
from warmtalk.system.private import make_private

FORMAT = 3  # of the whole jobs folder
RESERVE_BYTES = 2**21  # released when the disk fills, so that the jobs' failures can usually still be written
REMEMBERED_DELETIONS = 10_000  # a listing can continue after any of these
VACUUM_DELAY_SECONDS = 60  # after a deletion, so that one rewrite of the file serves many

_WRITE_ERRORS = (OSError, sqlite3.Error)
_SCHEMA = (
    "CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE, status TEXT, finished_at REAL, job TEXT)",
    f"PRAGMA user_version = {FORMAT}",
)
_UPSERT = (
    "INSERT INTO jobs (id, status, finished_at, job) VALUES (?1, ?2, ?3, ?4) "
    "ON CONFLICT (id) DO UPDATE SET status = ?2, finished_at = ?3, job = ?4"
)
_PRAGMAS = (
    "locking_mode = EXCLUSIVE",  # keeps a second server out, and needs no shared memory, which network disks lack
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    "temp_store = MEMORY",  # or VACUUM would copy the jobs to a file outside the workspace
)

Changes = Mapping[str, JobRecord | None]  # by id; None for a deleted job


class JobStore:
    """Thread-safe, and a read never waits for the disk. A damaged database is set aside, and a new one written."""

    def __init__(self, paths: Workspace, on_note: Callable[[str], None] = lambda _: None) -> None:
        self.path, self._reserve, self._on_note = paths.job_database.absolute(), paths.job_reserve.absolute(), on_note
        self.format = FORMAT  # in which the folder was found
        self._damaged_copy = self.path.with_name(f"{self.path.name}.damaged")
        self._lock = threading.Lock()
        self._jobs: dict[str, JobRecord] = {}  # in order of submission
        self._deleted: deque[str] = deque()
        self._counter = count()
        # What the disk has yet to take.
        self._unsaved: dict[str, JobRecord | None] = {}
        self._needs_rewrite = False
        self._vacuum_at = 0.0  # a monotonic time. At once, since an older release may have left deleted rows' bytes
        try:
            self._damaged = not self._load()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            self._damaged = True
            if not _is_damage(error):
                raise self._unusable(error) from error
        self._positions = {job_id: next(self._counter) for job_id in self._jobs}

    def close(self) -> None:
        with self._lock:
            if self._unsaved:
                with suppress(*_WRITE_ERRORS):
                    self._save({})
            self._database.close()

    def get(self, job_id: str) -> JobRecord | None:
        return self._jobs.get(job_id)

    def all(self) -> list[JobRecord]:
        """A snapshot, in order of submission."""
        return list(self._jobs.values())

    def unfinished(self) -> list[JobRecord]:
        return [job for job in self.all() if not job.finished]

    def after(self, job_id: str, jobs: list[JobRecord], newest_first: bool) -> list[JobRecord]:
        """Those of `jobs` that a listing shows after this one, which may have been deleted since."""
        if (position := self._positions.get(job_id)) is None:
            raise InputError("after names a job that the server does not know: list from the start again.", "after")
        direction = -1 if newest_first else 1
        return [job for job in jobs if direction * (self._positions.get(job.id, position) - position) > 0]

    def add(self, job: JobRecord) -> None:
        with self._lock:
            if not self._reserve.exists() or self._reserve.stat().st_size < RESERVE_BYTES:
                self._reserve.touch(0o600)
                self._reserve.write_bytes(bytes(RESERVE_BYTES))
            self._save({job.id: job})
            self._positions[job.id], self._jobs[job.id] = next(self._counter), job

    def update(self, job_id: str, only_if: tuple[str, ...], **changes: Any) -> JobRecord | None:
        """The changed job, or None if it is gone or its status is not one of `only_if`."""
        with self._lock:
            job = self.get(job_id)
            if job is None or job.status not in only_if:
                return None
            self._unsaved[job_id] = job = replace(job, **changes)
            with suppress(*_WRITE_ERRORS):
                self._save({})
            self._jobs[job_id] = job
            return job

    def remove(self, job_id: str) -> None:
        """Its prompts and texts are erased from all of the database's files."""
        with self._lock:
            if self._jobs.pop(job_id, None):
                self._deleted.append(job_id)
            if len(self._deleted) > REMEMBERED_DELETIONS:
                del self._positions[self._deleted.popleft()]
            self._unsaved[job_id] = None
            self._vacuum_at = min(self._vacuum_at, time.monotonic() + VACUUM_DELAY_SECONDS)
            with suppress(*_WRITE_ERRORS):
                self._save({})
            for copy in self.path.parent.glob(f"{self._damaged_copy.name}*"):  # no row can be taken out of these
                copy.unlink(missing_ok=True)

    def flush(self) -> None:
        """Write whatever the disk refused earlier. Raises if it refuses again."""
        with self._lock:
            self._save({})
            if self._vacuum_at <= time.monotonic():
                self._vacuum()

    def repair(self, jobs: list[JobRecord]) -> None:
        """At start-up: make these the jobs, in a database that is intact and in the current format."""
        if jobs != self.all() or self._damaged:
            self._jobs = {job.id: job for job in sorted(jobs, key=lambda job: (job.created_at, job.settings.seed))}
            self._positions = {job_id: next(self._counter) for job_id in self._jobs}
            self._needs_rewrite = True
        try:
            self.flush()
        except _WRITE_ERRORS as error:
            if not is_disk_full(error):  # on a full disk, the finished videos are still served
                raise self._unusable(error) from error

    def _connect(self) -> None:
        if not self.path.exists():
            self.path.touch(0o600)
        make_private(self.path)  # SQLite gives its log the same permissions
        self._database = sqlite3.connect(self.path, timeout=2, isolation_level=None, check_same_thread=False)
        self._database.text_factory = bytes  # a damaged row need not be UTF-8
        for pragma in _PRAGMAS:
            self._database.execute(f"PRAGMA {pragma}")

    def _load(self) -> bool:
        """Read every row that can be read. Returns whether the database is intact."""
        self._connect()
        (self.format,) = self._database.execute("PRAGMA user_version").fetchone()
        if not 0 <= self.format <= FORMAT:
            self._database.close()
            raise UnavailableError(
                f"{self.path} is in format {self.format}, and this release reads up to format {FORMAT}: "
                "use a newer release, or another --workspace. If no newer release wrote it, it is damaged: "
                "move it away, and the server rebuilds it from the jobs' folders."
            )
        self._needs_rewrite = self.format != FORMAT
        if self.format == 0:  # a new or emptied file
            return True
        intact = True
        for (text,) in self._database.execute("SELECT job FROM jobs ORDER BY number"):
            if job := JobRecord.from_json(text):
                self._jobs[job.id] = job
            else:
                intact = False
        self._database.execute("DELETE FROM jobs WHERE 0")  # raises if the file is read-only
        return intact and self._database.execute("PRAGMA integrity_check").fetchall() == [(b"ok",)]

    def _save(self, added: Changes) -> None:
        """Write all that is unsaved, and these new jobs, or else none of it."""
        changes = {**self._unsaved, **added}
        try:
            self._write(changes)
        except _WRITE_ERRORS as error:
            if _is_damage(error):
                self._damaged = True
            else:
                self._reserve.unlink(missing_ok=True)
                with suppress(sqlite3.Error):
                    self._database.execute("PRAGMA wal_checkpoint(RESTART)")  # the log then overwrites itself
            self._write(changes)
        self._unsaved.clear()

    def _write(self, changes: Changes) -> None:
        if self._damaged:
            self._replace_database()
        if not (changes or self._needs_rewrite):
            return
        with self._database:
            self._database.execute("BEGIN")
            if self._needs_rewrite:
                for statement in ("DROP TABLE IF EXISTS jobs", *_SCHEMA):
                    self._database.execute(statement)
                changes = {**self._jobs, **changes}
            for job_id, job in changes.items():
                if job:
                    self._database.execute(_UPSERT, (job_id, job.status, job.finished_at, job.to_json()))
                else:
                    self._database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
        self._needs_rewrite = False
        if None in changes.values():  # `secure_delete` has zeroed the row, but the log has its earlier versions
            self._empty_log()

    def _vacuum(self) -> None:
        """Rewrite the file from its rows, so that no stray bytes of a deleted one are left in a page's unused part."""
        self._vacuum_at = time.monotonic() + VACUUM_DELAY_SECONDS  # the next try, if there is no room now
        with suppress(sqlite3.Error):
            try:
                self._database.execute("VACUUM")
            finally:
                self._empty_log()
            self._vacuum_at = math.inf

    def _empty_log(self) -> None:
        self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _replace_database(self) -> None:
        self._database.close()
        for suffix in ("-wal", ""):
            with suppress(FileNotFoundError):
                if (damaged := Path(f"{self.path}{suffix}")).stat().st_size:  # else an earlier try has moved it
                    damaged.replace(f"{self._damaged_copy}{suffix}")
        self._connect()
        self._damaged, self._needs_rewrite = False, True
        self._on_note(
            f"{self.path} was damaged, and has been rebuilt with all {len(self._jobs)} jobs that were found. "
            f"Check the disk. The damaged file is kept as {self._damaged_copy.name} until a job is deleted."
        )

    def _unusable(self, error: Exception) -> UnavailableError:
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_BUSY:
            return UnavailableError(f"Another server is using {self.path.parent}: stop it, or use that one.")
        if code in (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK, sqlite3.SQLITE_IOERR_UNLOCK):
            return UnavailableError(
                f"{self.path} is on a volume without file locks, which the queue needs: mount it with locks, "
                f"or make {self.path.parent} a link to a folder on a local disk."
            )
        return UnavailableError(
            f"{self.path} cannot be used ({error}): check the disk's free space and permissions. "
            "If the file is moved away, the server rebuilds it from the jobs' folders."
        )


def _is_damage(error: Exception) -> bool:
    """Our statements are valid, so SQLite's generic error (no such table, unknown file format) is damage too."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return code in damage or isinstance(error, UnicodeDecodeError)
