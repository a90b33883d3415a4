"""A job's files: their checksums, and what to tell a user when the disk fails."""

import sqlite3
from contextlib import suppress
from pathlib import Path

import av

from warmtalk.system.digests import cached_digest, crc32_of
from warmtalk.system.machine import is_disk_full

DISK_ERRORS = (OSError, sqlite3.Error, av.FFmpegError)


def file_checksum(path: Path) -> int | None:
    """CRC-32, or None if the file is missing."""
    with suppress(FileNotFoundError):
        return cached_digest(crc32_of, path)
    return None


def describe_disk_error(error: BaseException) -> str:
    """A sentence for a client, and so without any path."""
    if is_disk_full(error):
        return "The server's disk could not take the job's files: the disk is full."
    return f"The server could not read or write the job's files: {getattr(error, 'strerror', None) or error}."
