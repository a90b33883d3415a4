"""Asking the Hugging Face hub about a file, and fetching it, on a network that may fail in any way.

huggingface_hub finds the file and the token, so HF_ENDPOINT and HF_TOKEN mean what they always do. The bytes are
fetched by download.py: the client's plain transfer has one connection and checks no hash, and its Xet transfer cannot
resume a file or go through a mirror.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import TypeVar

import httpx

from bootstrap.steps.weights import download
from bootstrap.steps.weights.download import DownloadPolicy, HubError, RemoteFile, pause_before_retry, status_error
from warmtalk.system.process import Child, ChildError
from warmtalk.weights.manifest import PublishedFile

POLICY = DownloadPolicy()
FILES_AT_ONCE = 5
SILENCE_SECONDS = 15 * 60  # longer than any pause between tries; then the child is taken to hang

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    """A file's metadata on the hub."""

    size: int
    etag: str  # a large file's SHA-256, or a small one's git blob id


class HubClient:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._cancelled = threading.Event()

    def map(self, work: Callable[[PublishedFile], T], files: Iterable[PublishedFile]) -> dict[PublishedFile, T]:
        """Several files at once. The first failure stops the others, which keep what they have for the next restore."""
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            futures = {pool.submit(work, file): file for file in files}
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._cancelled.set()
                pool.shutdown(cancel_futures=True)
                raise
        return {file: future.result() for future, file in futures.items()}

    def listing(self, file: PublishedFile) -> Listing:
        failures = count(1)
        while True:
            try:
                return _listing(file)
            except HubError as error:
                if self._cancelled.wait(pause_before_retry(error, next(failures), POLICY, self._warn)):
                    raise InterruptedError from error

    def read_range(self, file: PublishedFile, start: int, length: int) -> bytes:
        """Part of a file, or nothing if the hub will not serve it apart from the rest."""
        headers = _headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        timeout = POLICY.stall_seconds
        try:
            with httpx.stream("GET", _url(file), headers=headers, follow_redirects=True, timeout=timeout) as response:
                return response.read() if response.status_code == httpx.codes.PARTIAL_CONTENT else b""
        except httpx.HTTPError:
            return b""

    def download(self, file: PublishedFile, size: int, partial: Path, on_bytes: Callable[[int], None]) -> str:
        """Fetch a file into `partial`, resuming from whatever is there. Returns its SHA-256."""
        remote = RemoteFile(file.name, _url(file), _headers(), size)
        warn_once = cache(self._warn)  # the connections of one file tend to fail together
        try:
            with Child(f"{download.__name__}:download", remote, partial, POLICY, on_warning=warn_once) as child:
                last_message = time.monotonic()
                while not self._cancelled.is_set():
                    try:
                        message = child.receive(0.2)
                    except TimeoutError:
                        if time.monotonic() - last_message > SILENCE_SECONDS:
                            raise ChildError("it hung") from None
                        continue
                    if isinstance(message, str):
                        return message
                    on_bytes(message)
                    last_message = time.monotonic()
        except ChildError as error:
            raise HubError(f"The download of {file.name} failed ({error}); the next restore resumes.") from error
        raise InterruptedError


def _listing(file: PublishedFile) -> Listing:
    from huggingface_hub import get_hf_file_metadata

    try:
        metadata = get_hf_file_metadata(_url(file), timeout=POLICY.stall_seconds)
    except Exception as error:  # which ones depends on the client's version, and on its HTTP library
        if (response := getattr(error, "response", None)) is not None:
            name = f"{file.path_in_repository} of {file.repository.name}"
            raise status_error(response, name, from_cdn=False) from error
        # With no response at all, the client has already tried several times.
        raise HubError(f"The connection to {_endpoint()} failed for {file.name} ({type(error).__name__}).") from error
    if metadata.size is None or not metadata.etag or not metadata.commit_hash:
        raise HubError(f"{_endpoint()} does not answer like a Hugging Face hub for {file.name}.")
    return Listing(metadata.size, metadata.etag)


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _url(file: PublishedFile) -> str:
    from huggingface_hub import hf_hub_url

    repository = file.repository
    return hf_hub_url(repository.name, file.path_in_repository, revision=repository.commit, endpoint=_endpoint())


def _headers() -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers

    return build_hf_headers()
