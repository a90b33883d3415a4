"""The jobs' part of a backup. It reads the jobs folder as docs/reference/jobs.md describes it, in any format."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from warmtalk.config.workspace import Workspace
from warmtalk.errors import UnavailableError
from warmtalk.system.digests import crc32_of

StoredJob = dict[str, Any]  # a record, as JSON


class DamagedDatabaseError(UnavailableError):
    pass


def job_folders(paths: Workspace) -> list[Path]:
    return sorted(path for path in paths.jobs.glob("*") if path.is_dir() and path != paths.job_scratch)


@contextmanager
def exclusive_job_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Takes the lock that a server takes, so that no job changes meanwhile."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA user_version").fetchone()
            yield database
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise UnavailableError(f"A server is using {path.parent}: stop it before copying jobs.") from error
        raise _unusable(path, error) from error


def copy_database(database: sqlite3.Connection, path: Path, copy: Path) -> dict[str, StoredJob]:
    """Copy the rows alone, since free pages may hold a deleted job's words. Returns the readable records, by id."""
    database.text_factory = bytes  # a damaged row need not be UTF-8
    try:
        database.execute("VACUUM INTO ?", [str(copy)])
        rows = database.execute("SELECT job FROM jobs").fetchall()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise _unusable(path, error) from error
    return {job["id"]: job for (text,) in rows if (job := _parse(text))}


def damaged_files(folders: list[Path], rows: dict[str, StoredJob]) -> list[str]:
    """Each as ID/NAME. A job without a row is checked against its folder's copy of the record."""
    damaged = [f"{job_id}/" for job_id in rows.keys() - {folder.name for folder in folders}]
    for folder in folders:
        copy = folder / "job.json"
        job = rows.get(folder.name) or (_parse(copy.read_bytes()) if copy.is_file() else {})
        damaged += [f"{folder.name}/{name}" for name in _damaged_in(folder, job)]
    return sorted(damaged)


def _damaged_in(folder: Path, job: StoredJob) -> Iterator[str]:
    checksums, video, stream = job.get("checksums", {}), folder / "video.mp4", folder / "stream.mp4"
    yield from (name for name, checksum in checksums.items() if crc32_of(folder / name) != checksum)
    if video.name in checksums:
        return
    if job.get("status") == "completed" or video.exists():  # format 1 has no checksums
        if not _decodes(video):
            yield video.name
    elif job.get("status") != "failed":
        start = 0
        for _, end, checksum, _ in job.get("resume_points", []):
            if crc32_of(stream, start, end) != checksum:
                yield stream.name
                return
            start = end


def _decodes(video: Path) -> bool:
    import av  # not at the top, so that a restore with nothing to do stays quick

    with suppress(av.FFmpegError, IndexError), av.open(f"file:{video}") as container:
        stream = container.streams.video[0]
        return sum(not frame.is_corrupt for frame in container.decode(stream)) >= max(1, stream.frames)
    return False


def _parse(text: bytes | None) -> StoredJob:
    with suppress(ValueError):
        if isinstance(job := json.loads(text or b""), dict) and "id" in job:
            return job
    return {}


def _unusable(path: Path, error: Exception) -> UnavailableError:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    is_damage = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    kind = DamagedDatabaseError if is_damage else UnavailableError
    return kind(f"The jobs' database {path} cannot be used: {error}.")
