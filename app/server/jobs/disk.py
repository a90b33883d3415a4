"""A job's files: their checksums, and what to tell a user when the disk fails."""

import sqlite3

import av

from warmtalk.system.digests import cached_crc32
from warmtalk.system.machine import is_disk_full

DISK_ERRORS = (OSError, sqlite3.Error, av.FFmpegError)

file_checksum = cached_crc32  # as a job's record stores it


def describe_disk_error(error: BaseException) -> str:
    """A sentence for a client, and so without any path."""
    if is_disk_full(error):
        return "The server's disk could not take the job's files: the disk is full."
    return f"The server could not read or write the job's files: {getattr(error, 'strerror', None) or error}."
