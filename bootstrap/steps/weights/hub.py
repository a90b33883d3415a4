"""What huggingface_hub lacks: progress, a retry after a cut, a stall or a 429, and a download that can be stopped.

The library finds the files and moves the bytes, by Xet where the hub offers it. So HF_ENDPOINT, HF_TOKEN and its
other variables mean what they always do.
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeVar

import httpx

from warmtalk.errors import WeightsError
from warmtalk.system.digests import sha256_of
from warmtalk.system.machine import bytes_under, is_disk_full
from warmtalk.system.process import Child, ChildError, Parent
from warmtalk.weights.manifest import PublishedFile

FILES_AT_ONCE = 4  # Xet buffers some 3 GB for each
MAX_FAILURES = 5  # in a row, with no new bytes between them
XET_TRIES = 2  # then plain HTTP, which can resume, and passes firewalls that Xet does not
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 300.0  # seconds; the hub counts requests over five minutes
REQUEST_SECONDS = 20.0
STALL_SECONDS = 60.0  # with no new bytes on disk; the library writes 10 MiB or more at a time

T = TypeVar("T")


class Listing(NamedTuple):
    """A file's metadata on the hub."""

    size: int
    etag: str  # a large file's SHA-256, or a small one's git blob id
    use_xet: bool


class HubError(WeightsError):
    def __init__(self, message: str, transient: bool = False, status: int | None = None, retry_after: int = 0) -> None:
        super().__init__(message)
        self.transient = transient  # True if trying again may help
        self.status, self.retry_after = status, retry_after


class HubClient:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._cancelled = threading.Event()

    def map(self, work: Callable[[PublishedFile], T], files: Iterable[PublishedFile]) -> dict[PublishedFile, T]:
        """Several files at once. The first failure stops the others."""
        with ThreadPool(FILES_AT_ONCE) as pool:  # of daemon threads, so that Ctrl-C waits for no request
            try:
                return dict(pool.imap_unordered(lambda file: (file, work(file)), files))
            except BaseException:
                self._cancelled.set()
                raise

    def listing(self, file: PublishedFile) -> Listing:
        from huggingface_hub import constants, get_hf_file_metadata

        for failures in count(1):
            try:
                with _as_hub_errors(file):
                    found = get_hf_file_metadata(_url(file), timeout=REQUEST_SECONDS, endpoint=_endpoint())
                break
            except HubError as error:
                if error.status is None:  # no answer at all, which the library has retried already
                    raise
                self._pause_or_give_up(error, failures)
        if found.size is None or not found.etag or not found.commit_hash:
            raise HubError(f"{_endpoint()} does not answer like a Hugging Face hub for {file.name}.")
        return Listing(found.size, found.etag, use_xet=bool(found.xet_file_data) and not constants.HF_HUB_DISABLE_XET)

    def read_range(self, file: PublishedFile, start: int, length: int) -> bytes:
        """Part of a file, in one request. Empty if that fails."""
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        request = httpx.stream("GET", _url(file), headers=headers, follow_redirects=True, timeout=REQUEST_SECONDS)
        with suppress(httpx.HTTPError), request as response:
            if start == 0 or response.status_code == httpx.codes.PARTIAL_CONTENT:  # a mirror may ignore the range
                return next(response.raise_for_status().iter_bytes(length), b"")
        return b""

    def download(
        self, file: PublishedFile, listing: Listing, folder: Path, on_bytes: Callable[[int], None], force: bool
    ) -> str:
        """Fetch a file to its repository path under `folder`, and return its SHA-256. `force` ignores the HF cache."""
        tries = failures = most_bytes = 0

        def on_progress(done: int) -> None:
            nonlocal failures, most_bytes
            if done > most_bytes:
                failures, most_bytes = 0, done
            on_bytes(min(done, listing.size))

        while True:
            for partial in folder.rglob("*.incomplete"):
                if not partial.name.endswith(f".{listing.etag}.incomplete"):  # the library would never resume it
                    partial.unlink()
            use_xet = listing.use_xet and tries < XET_TRIES
            if listing.use_xet and tries == XET_TRIES:
                self._warn(f"Continuing {file.name} over plain HTTP, without Xet.")
            try:
                return self._try_download(file, folder, on_progress, force, use_xet)
            except HubError as error:
                if use_xet and error.status:  # a mirror may offer Xet, and refuse its requests
                    error.transient = True
                tries, failures = tries + 1, failures + 1
                self._pause_or_give_up(error, failures)
                if error.status == httpx.codes.FORBIDDEN and failures > 2:  # the CDN will not serve the rest alone
                    shutil.rmtree(folder)

    def _try_download(
        self, file: PublishedFile, folder: Path, on_bytes: Callable[[int], None], force: bool, use_xet: bool
    ) -> str:
        """In a child process, because a download in a thread could be stopped neither by Ctrl-C nor after a stall."""
        variables = {} if use_xet else {"HF_HUB_DISABLE_XET": "1"}
        size, last_change = 0, time.monotonic()
        try:
            with Child(f"{__name__}:_download_and_hash", file, folder, force, env=variables) as child:
                while not self._cancelled.is_set():
                    with suppress(TimeoutError):
                        return child.receive(0.2)
                    is_being_hashed = (folder / file.path_in_repository).exists()
                    if size != (size := bytes_under(folder)) or is_being_hashed:
                        last_change = time.monotonic()
                    on_bytes(size)
                    if time.monotonic() - last_change > STALL_SECONDS:
                        raise HubError(f"The download of {file.name} stalled for {STALL_SECONDS:g} s.", transient=True)
        except ChildError as error:
            raise HubError(f"The download of {file.name} failed ({error}).", transient=True) from error
        finally:
            on_bytes(bytes_under(folder))
        raise InterruptedError

    def _pause_or_give_up(self, error: HubError, failures: int) -> None:
        if not error.transient:
            raise error
        if failures >= MAX_FAILURES:
            raise HubError(f"{error} Gave up after {failures} tries: run the restore again later.") from error
        pause = min(max(error.retry_after, FIRST_PAUSE * 2**failures), LONGEST_PAUSE)
        self._warn(f"{error} Trying again in {pause:.0f} s.")
        if self._cancelled.wait(pause):
            raise InterruptedError from error


def _download_and_hash(parent: Parent, file: PublishedFile, folder: Path, force: bool) -> None:
    from huggingface_hub import hf_hub_download

    name, commit = file.repository.name, file.repository.commit
    with _as_hub_errors(file):
        path = hf_hub_download(name, file.path_in_repository, revision=commit, local_dir=folder, force_download=force)
    parent.send(sha256_of(Path(path)))


@contextmanager
def _as_hub_errors(file: PublishedFile) -> Iterator[None]:
    """What the library raises depends on its version and its transport, so this looks for an HTTP response."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) or isinstance(error, PermissionError):
            raise HubError(f"{file.name} cannot be written: {error}") from error
        if (response := getattr(error.__cause__, "response", getattr(error, "response", None))) is None:
            cause = type(error.__cause__ or error).__name__  # not its text, which may hold a signed address
            message = f"The connection to {_endpoint()} failed for {file.name} ({cause})."
            raise HubError(message, transient=True) from error
        status, url = response.status_code, str(response.url)
        waits = re.findall(r"^\d+$", response.headers.get("Retry-After", ""))
        if status == httpx.codes.TOO_MANY_REQUESTS:  # RateLimit: "resolvers";r=0;t=240
            waits += re.findall(r";\s*t=(\d+)", response.headers.get("RateLimit", ""))
        message = f"{httpx.URL(url).host} answered {status} for {file.path_in_repository} of {file.repository.name}"
        # The hub's 403 is about the token. The CDN's is about a signed address, which the next try gets afresh.
        if status in (401, 403) and url == _url(file):
            raise HubError(f"{message}: check HF_TOKEN.", status=status) from error
        transient = status in (403, 408, 429) or status >= 500
        raise HubError(f"{message}.", transient, status, max(map(int, waits), default=0)) from error


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _url(file: PublishedFile) -> str:
    from huggingface_hub import hf_hub_url

    repository = file.repository
    return hf_hub_url(repository.name, file.path_in_repository, revision=repository.commit, endpoint=_endpoint())
