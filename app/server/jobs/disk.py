"""Checksums of a job's files, and what to tell a user when the disk fails."""

import errno
import sqlite3
import zlib
from functools import lru_cache
from pathlib import Path

import av

DISK_ERRORS = (OSError, sqlite3.Error, av.FFmpegError)


def file_checksum(path: Path) -> int | None:
    """CRC-32, or None if the file is missing. A file is read again only after it has changed."""
    try:
        stat = path.stat()
        return _file_checksum(path, stat.st_size, stat.st_ctime_ns)
    except FileNotFoundError:
        return None


@lru_cache(1024)
def _file_checksum(path: Path, *_cache_key: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def is_disk_full(error: BaseException) -> bool:
    in_sqlite = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return in_sqlite or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def describe_disk_error(error: BaseException) -> str:
    """A sentence for a client, and so without any path."""
    if is_disk_full(error):
        return "The server's disk could not take the job's files: the disk is full."
    return f"The server could not read or write the job's files: {getattr(error, 'strerror', None) or error}."
