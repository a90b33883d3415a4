"""The jobs' rows in SQLite. A change is on the disk when its call returns."""

import json
import sqlite3
import threading
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from warmtalk.config.settings import ResolvedSettings
from warmtalk.errors import UnavailableError

FORMAT = 1  # of the whole jobs folder

JobStatus = Literal["queued", "in_progress", "completed", "failed", "cancelled"]
UNFINISHED = ("queued", "in_progress")

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE, status TEXT, finished_at REAL, job TEXT);
CREATE INDEX by_status ON jobs (status);
CREATE INDEX by_age ON jobs (finished_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: str
    settings: ResolvedSettings
    names: dict[str, str]  # the user's own, for each input file
    frames: int
    windows: int
    notes: list[str]
    created_at: float
    status: JobStatus = "queued"
    started_at: float | None = None
    finished_at: float | None = None
    error: str | None = None
    windows_done: int = 0
    stream_bytes: int = 0  # what those windows take; whatever follows in the file was cut short
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    deaths: int = 0  # of a worker or the server while it ran
    deaths_here: int = 0  # since its last finished window

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class JobStore:
    """Safe to use from any thread."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()
        self._reserve = path.with_name("reserve")
        try:
            self._database = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
            # Exclusive: a second server is kept out, and the log needs no shared memory, which network disks lack.
            for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
                self._database.execute(f"PRAGMA {pragma}")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UnavailableError(f"Another server is using {path.parent}: stop it, or use that one.") from error
            raise UnavailableError(f"The queue's database {path} cannot be used: {error}.") from error
        if version not in (0, FORMAT):
            self._database.close()
            raise UnavailableError(f"{path.parent} is in format {version}, and this release reads format {FORMAT}.")

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def snapshot(self) -> AbstractContextManager[object]:
        """Within it no other thread changes a job, so that several reads agree."""
        return self._lock

    def add(self, job: JobRecord) -> None:
        with self._lock:
            # Room that is given up when the disk fills, so that jobs can still be failed, cancelled and deleted.
            if not self._reserve.exists() or self._reserve.stat().st_size < 2**21:
                self._reserve.write_bytes(bytes(2**21))
            self._database.execute("INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?)", (job.id, *_columns(job)))

    def update(self, job_id: str, only_if: tuple[str, ...], **changes: Any) -> JobRecord | None:
        """The job as changed, or None if it is gone or its status is not one of those."""
        with self._lock:
            job = self.get(job_id)
            if job is None or job.status not in only_if:
                return None
            job = replace(job, **changes)
            self._write("UPDATE jobs SET status = ?, finished_at = ?, job = ? WHERE id = ?", *_columns(job), job_id)
            return job

    def remove(self, job_id: str) -> None:
        self._write("DELETE FROM jobs WHERE id = ?", job_id)

    def get(self, job_id: str) -> JobRecord | None:
        return next(iter(self._select("id = ?", job_id)), None)

    def unfinished(self) -> list[JobRecord]:
        """In the order in which they run."""
        return self._select("status IN (?, ?) ORDER BY number", *UNFINISHED)

    def finished_before(self, time: float) -> list[JobRecord]:
        return self._select("finished_at < ?", time)

    def page(self, limit: int, after: str | None, newest_first: bool) -> list[JobRecord]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        where = f"? IS NULL OR number {beyond} (SELECT number FROM jobs WHERE id = ?)"
        return self._select(f"{where} ORDER BY number {order} LIMIT ?", after, after, limit)

    def _select(self, where: str, *values: object) -> list[JobRecord]:
        with self._lock:
            rows = self._database.execute(f"SELECT job FROM jobs WHERE {where}", values).fetchall()
        records = (json.loads(text) for (text,) in rows)
        return [JobRecord(**record | {"settings": ResolvedSettings(**record["settings"])}) for record in records]

    def _write(self, statement: str, *values: object) -> None:
        with self._lock:
            try:
                self._database.execute(statement, values)
            except sqlite3.OperationalError:
                self._reserve.unlink(missing_ok=True)
                self._database.execute("PRAGMA wal_checkpoint(RESTART)")  # the log then writes over itself
                self._database.execute(statement, values)


def _columns(job: JobRecord) -> tuple[str, float | None, str]:
    return job.status, job.finished_at, json.dumps(asdict(job))
