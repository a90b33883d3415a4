"""Downloading one file over several connections, and hashing it as it arrives. This runs in a child process.

Each connection fetches one segment at a time into memory, and the segments are appended in order. So the disk sees
large sequential writes, nothing is read back, and the partial file's size is all the state that resuming needs.
"""

import hashlib
import logging
import re
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx

from warmtalk.errors import WeightsError
from warmtalk.system.process import Parent

log = logging.getLogger(__name__)

MIB = 2**20


@dataclass(frozen=True)
class DownloadPolicy:
    connections: int = 8  # for each file
    smallest_segment: int = MIB
    largest_segment: int = 16 * MIB
    attempts: int = 5  # in a row that gain nothing
    first_pause: float = 1.0  # seconds, doubling
    longest_pause: float = 300.0  # the hub counts requests over five minutes
    stall_seconds: float = 20.0  # with no new bytes
    slow_seconds: float = 3.0  # after which a request is compared with the others
    slow_ratio: float = 0.25  # of their median speed


class HubError(WeightsError):
    def __init__(self, message: str, transient: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        self.transient = transient  # whether trying again may help
        self.retry_after = retry_after


class RemoteFile(NamedTuple):
    name: str
    url: str  # on the hub, which redirects to its CDN for a large file
    headers: dict[str, str]  # for the hub alone: they carry the token
    size: int


class _RangesUnsupportedError(Exception):
    pass


def download(parent: Parent, remote: RemoteFile, partial: Path, policy: DownloadPolicy) -> None:
    """Complete `partial`. Sends the number of bytes so far as it goes, and the SHA-256 at the end."""
    digest, lock, received = hashlib.sha256(), threading.Lock(), 0

    def count(length: int) -> None:
        nonlocal received
        with lock:
            received += length
            if received // MIB != (received - length) // MIB or length == 0:
                parent.send(received)

    def append(chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            file.write(chunk)
            file.flush()
            digest.update(chunk)

    with partial.open("a+b") as file:
        if (on_disk := file.tell()) > remote.size:
            on_disk = file.truncate(0)
        file.seek(0)
        while chunk := file.read(min(policy.largest_segment, on_disk - received)):
            digest.update(chunk)
            count(len(chunk))
        reader = _RangeReader(remote, policy, count)
        try:
            append(reader.in_parallel(received))
        except _RangesUnsupportedError:
            log.warning("The server does not serve ranges, so %s comes over one connection.", remote.name)
            append(reader.stream(file.tell(), remote.size, require_ranges=False))
    parent.send(digest.hexdigest())


class _RangeReader:
    def __init__(self, remote: RemoteFile, policy: DownloadPolicy, on_bytes: Callable[[int], None]) -> None:
        self._remote, self._policy, self._on_bytes = remote, policy, on_bytes
        self._client = httpx.Client(follow_redirects=True, timeout=policy.stall_seconds)
        self._location: httpx.URL | None = None  # where the hub last sent us; reusing it spares the hub's rate limit
        self._speeds: deque[float] = deque(maxlen=2 * policy.connections)  # of the latest requests

    def in_parallel(self, start: int) -> Iterator[bytes]:
        """The file from `start` on, in order. At most two segments for each connection are in memory."""
        policy, size = self._policy, self._remote.size
        length = min(max(-(-(size - start) // policy.connections), policy.smallest_segment), policy.largest_segment)
        if size - start <= length:
            yield from self.stream(start, size, require_ranges=False)
            return
        pool = ThreadPoolExecutor(policy.connections)
        pending: deque[Future[list[bytes]]] = deque()
        try:
            for offset in range(start, size, length):
                pending.append(pool.submit(list, self.stream(offset, min(offset + length, size))))
                if len(pending) == 2 * policy.connections:
                    yield b"".join(pending.popleft().result())
            while pending:
                yield b"".join(pending.popleft().result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # on an error, the parent kills what is still running

    def stream(self, start: int, end: int, require_ranges: bool = True) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, over as many requests in turn as it takes."""
        failures = 0
        while start < end:
            before = start
            try:
                for chunk in self._request(start, end, require_ranges):
                    start += len(chunk)
                    self._on_bytes(len(chunk))
                    yield chunk
            except HubError as error:
                self._location = None
                failures = 0 if start > before else failures + 1
                self._on_bytes(0)
                time.sleep(pause_before_retry(error, failures, self._policy, log.warning))

    def _request(self, start: int, end: int, require_ranges: bool) -> Iterator[bytes]:
        """Ends early, with no error, when a new request would do better."""
        remote, location = self._remote, self._location
        hub = httpx.URL(remote.url)
        url = location or hub
        headers = remote.headers if (url.scheme, url.netloc) == (hub.scheme, hub.netloc) else {}
        headers = headers | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with self._client.stream("GET", url, headers=headers) as response:
                if location and response.status_code == httpx.codes.FORBIDDEN:  # its signature has expired
                    self._location = None
                    return
                if not response.is_success:
                    raise status_error(response, remote.name, from_cdn=response.url != hub)
                if response.history:
                    self._location = response.url
                ranged = response.status_code == httpx.codes.PARTIAL_CONTENT
                if require_ranges and not ranged:
                    raise _RangesUnsupportedError
                yield from self._read_body(response, start, end, ranged)
        except httpx.TimeoutException as error:
            seconds = self._policy.stall_seconds
            raise HubError(f"The download of {remote.name} stalled for {seconds:.0f} s.", transient=True) from error
        except httpx.HTTPError as error:
            message = f"The connection to {url.host} failed for {remote.name} ({type(error).__name__})."
            raise HubError(message, transient=True) from error

    def _read_body(self, response: httpx.Response, start: int, end: int, ranged: bool) -> Iterator[bytes]:
        policy, position, started, speed = self._policy, start if ranged else 0, time.monotonic(), 0.0
        for chunk in response.iter_bytes():
            if wanted := chunk[max(start - position, 0) : max(end - position, 0)]:
                yield wanted
            position += len(chunk)
            seconds = time.monotonic() - started
            speed = (position - start) / seconds
            if ranged and position < end and seconds > policy.slow_seconds and self._is_slow(speed):
                log.warning("A slow connection for %s is being replaced.", self._remote.name)
                break
        else:
            if position < end:
                raise HubError(f"The server sent too little of {self._remote.name}.", transient=True)
        self._speeds.append(speed)  # a slow one too, in case the whole line has slowed down

    def _is_slow(self, speed: float) -> bool:
        return bool(self._speeds) and speed < self._policy.slow_ratio * statistics.median(self._speeds.copy())


def status_error(response: httpx.Response, name: str, *, from_cdn: bool) -> HubError:
    """The hub's 403 is about the token. The CDN's is about a signed address, which the next try gets afresh."""
    status, headers = response.status_code, response.headers
    transient = status in (408, 429) or status >= 500 or (from_cdn and status == 403)
    advice = ": check HF_TOKEN" if status in (401, 403) and not from_cdn else ""
    waits = re.findall(r"^\d+$", headers.get("Retry-After", ""))
    if status == 429:  # RateLimit: "resolvers";r=0;t=240
        waits += re.findall(r";\s*t=(\d+)", headers.get("RateLimit", ""))
    message = f"{httpx.URL(str(response.url)).host} answered {status} for {name}{advice}."
    return HubError(message, transient, max(map(float, waits), default=0))


def pause_before_retry(error: HubError, failures: int, policy: DownloadPolicy, warn: Callable[[str], None]) -> float:
    """Seconds to wait after `failures` tries in a row that gained nothing. Raises if it is time to give up."""
    if not error.transient:
        raise error
    if failures >= policy.attempts:
        raise HubError(f"{error} Gave up after {failures} tries; the next restore resumes.") from error
    pause = min(max(error.retry_after, policy.first_pause * 2**failures), policy.longest_pause)
    warn(f"{error} Trying again in {pause:.0f} s.")
    return pause
