"""Hashes of large files, read once and then trusted for as long as size, mtime and ctime stay the same."""

import hashlib
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from warmtalk.system.records import read_record, write_record

FORMAT = 1
CHUNK = 16 * 2**20
CLOCK_TICK = 0.02  # seconds; two writes closer than this may leave the same timestamps

OnProgress = Callable[[Path, int, int], None]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def crc32_of(path: Path, start: int = 0, end: int = 2**63) -> int | None:
    """Of that range of the file, or None if the file is missing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        checksum = 0
        while chunk := file.read(min(2**20, end - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
        return checksum
    return None


def cached_digest(digest: Callable[[Path], Any], path: Path) -> Any:
    """Read once in this process, for as long as the file stays the same."""
    return _digest_at(digest, path.absolute(), *_stamp(path))


def cached_sha256(path: Path) -> str | None:
    """None if it cannot be read."""
    with suppress(OSError):
        return cached_digest(sha256_of, path) if path.is_file() else None
    return None


@lru_cache(1024)
def _digest_at(digest: Callable[[Path], Any], path: Path, *_stamp: int) -> Any:
    return digest(path)


def sampled_hash(path: Path) -> str | None:
    """Tells one set of weights from another in a few MB of reading, though they differ in only one tensor.

    A safetensors file is sampled in each tensor. A .pth file is a zip, whose end lists each tensor's CRC-32.
    None if the file cannot be read.
    """
    try:
        if (size := path.stat().st_size) <= CHUNK:
            return sha256_of(path)[:16]
        with path.open("rb") as file:
            offsets = [*(size * index // 256 for index in range(256)), *_tensor_middles(file, size)]
            samples = [os.pread(file.fileno(), 4096, offset) for offset in offsets]
            end = os.pread(file.fileno(), 2**20, size - 2**20)
    except OSError:
        return None
    return hashlib.sha256(b"".join([str(size).encode(), *samples, end])).hexdigest()[:16]


def _tensor_middles(file: BinaryIO, size: int) -> list[int]:
    """Empty unless it is a safetensors file."""
    length = int.from_bytes(file.read(8), "little")
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        if length <= CHUNK:
            tensors = (each for name, each in json.loads(file.read(length)).items() if name != "__metadata__")
            middles = (8 + length + int(sum(each["data_offsets"])) // 2 for each in tensors)
            return sorted(middle for middle in middles if 0 <= middle < size)
    return []


class Digests:
    """The hashes known in one workspace. With `remember` off, nothing is written."""

    def __init__(self, home: Path, *, remember: bool) -> None:
        self._home = home.resolve()
        self._record = home / "digests.json"
        self._remember = remember
        self._known = read_record(self._record, FORMAT).get("files", {})
        self._lock = threading.Lock()

    def of(self, paths: Sequence[Path], on_progress: OnProgress) -> list[str | None]:
        cancelled = threading.Event()

        def report(path: Path, done: int, total: int) -> None:
            if cancelled.is_set():  # so that Ctrl-C does not wait for gigabytes to be read
                raise InterruptedError
            if total > CHUNK:
                on_progress(path, done, total)

        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            try:
                return list(pool.map(lambda path: self._digest(path, report), paths))
            finally:
                cancelled.set()

    def known(self, path: Path) -> str | None:
        """The hash of a file that has not changed since it was hashed. Nothing is read."""
        entry = self._known.get(self._key(path))
        return entry["sha256"] if entry and entry["stamp"] == _stamp(path) else None

    def record(self, hashes: Mapping[Path, str]) -> None:
        """Store the hashes of files that were hashed while we wrote them, so that they are not read back."""
        self._store({path: (_stamp(path), sha256) for path, sha256 in hashes.items()})

    def moved(self, source: Path, target: Path) -> None:
        """Keep a hash across a rename that we made ourselves."""
        with self._lock:
            entry = self._known.pop(self._key(source), None)
        if entry:
            self.record({target: entry["sha256"]})

    def _digest(self, path: Path, on_progress: OnProgress) -> str | None:
        if not path.is_file():
            return None
        stamp = _stamp(path)
        if known := self.known(path):
            return known

        if time.time() - path.stat().st_ctime < CLOCK_TICK:
            time.sleep(CLOCK_TICK)
        digest, done = hashlib.sha256(), 0
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                done += len(chunk)
                on_progress(path, done, stamp[0])
        # Under the earlier stamp, so that a file that changed meanwhile is read again.
        self._store({path: (stamp, digest.hexdigest())})
        return digest.hexdigest()

    def _store(self, entries: Mapping[Path, tuple[list[int], str]]) -> None:
        with self._lock:
            for path, (stamp, sha256) in entries.items():
                self._known[self._key(path)] = {"stamp": stamp, "sha256": sha256}
            if self._remember:
                write_record(self._record, FORMAT, {"files": self._known})

    def _key(self, path: Path) -> str:
        """Relative inside the workspace, since the next machine may mount the volume somewhere else."""
        path = path.resolve()
        return str(path.relative_to(self._home) if path.is_relative_to(self._home) else path)


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
