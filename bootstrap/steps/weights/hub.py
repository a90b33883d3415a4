"""Asking the Hugging Face hub about a file, and fetching it, on a network that may fail in any way.

huggingface_hub does the talking, so HF_ENDPOINT and HF_TOKEN mean what they always do. It checks no hash, gives up
on a cut connection and can wait minutes on a silent one. So each download is a subprocess that we watch and restart.
"""

import errno
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bootstrap.process import last_words, python_command
from warmtalk.errors import WeightsError
from warmtalk.system.machine import bytes_under
from warmtalk.weights.layout import Shapes
from warmtalk.weights.manifest import PublishedFile, Repository

ATTEMPTS = 5  # in a row that bring nothing
FIRST_PAUSE = 1.0  # seconds, doubling
LONGEST_PAUSE = 300.0  # the hub counts requests over five minutes
STALL = 60.0  # seconds with no new bytes
CHUNK = 2**19  # bytes written at a time; at the client's 10 MiB, a slow line would look like a stalled one
LARGEST_HEADER = 2**24

T = TypeVar("T")


class HubError(WeightsError):
    def __init__(self, message: str, passing: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        self.passing = passing  # whether trying again may help
        self.retry_after = retry_after


@dataclass(frozen=True)
class Listing:
    """What the hub says of a file."""

    size: int
    etag: str  # a large file's SHA-256, or a small one's git blob id


@dataclass(frozen=True)
class Hub:
    warn: Callable[[str], None]
    stop: threading.Event  # set to abandon everything under way

    def listing(self, file: PublishedFile) -> Listing:
        from huggingface_hub import get_hf_file_metadata

        def ask() -> Listing:
            try:
                found = get_hf_file_metadata(_url(file), timeout=STALL / 4)
            except Exception as error:
                # With no answer at all, the client has already tried several times.
                raise _explained(file, error, retry_silence=False) from error
            if found.size is None or not found.etag or not found.commit_hash:
                raise HubError(f"{_endpoint()} does not answer like a Hugging Face hub for {file.name}.")
            return Listing(found.size, found.etag)

        return self._retrying(ask)

    def shapes(self, file: PublishedFile) -> Shapes | None:
        """The tensors in a safetensors file's header, or None if the hub will not give it apart from the rest."""
        import httpx
        from huggingface_hub.utils import build_hf_headers

        def read(start: int, length: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
            with httpx.stream("GET", _url(file), headers=headers, follow_redirects=True, timeout=STALL / 4) as answer:
                return answer.read() if answer.status_code == httpx.codes.PARTIAL_CONTENT else b""

        try:
            return parse_header(read)
        except httpx.HTTPError:
            return None

    def download(self, file: PublishedFile, staging: Path, on_bytes: Callable[[int], None]) -> Path:
        """Fetch a file into `staging`, going on from whatever is there. Its bytes are yet to be checked."""
        staging.mkdir(parents=True, exist_ok=True)
        self._retrying(lambda: self._watch(file, staging, on_bytes), lambda: bytes_under(staging))
        return staging / file.path_in_repository

    def _watch(self, file: PublishedFile, staging: Path, on_bytes: Callable[[int], None]) -> None:
        repository = file.repository
        command = python_command(__name__, repository.name, repository.commit, file.path, repository.folder, staging)
        # Plain HTTP is the transfer that resumes, and whose progress shows on the disk. The empty cache keeps the
        # client from copying the same damaged file out of the user's own, again and again.
        plain = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0", "HF_HUB_CACHE": str(staging / "none")}
        environment = os.environ | plain | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as worker,
        ):
            assert worker.stdout
            try:
                worker.stdout.readline()  # a slow start is not a stall
                had, quiet, interval = -1, 0.0, 0.2
                while worker.poll() is None:
                    has = bytes_under(staging)
                    had, quiet = has, quiet + interval if has == had else 0.0
                    on_bytes(has)
                    if quiet > STALL:
                        raise HubError(f"The download of {file.name} stalled for {STALL:.0f} s.", passing=True)
                    if self.stop.wait(interval):
                        raise InterruptedError
            finally:
                worker.kill()
            if complaint := worker.stdout.read():
                raise HubError(*json.loads(complaint))
            if worker.returncode:
                log.seek(0)
                why = last_words(worker.returncode, log.read())
                raise HubError(f"The download of {file.name} failed: {why}.", passing=True)

    def _retrying(self, attempt: Callable[[], T], gained: Callable[[], int] = lambda: 0) -> T:
        """Try until it works, or has failed several times without getting further than before."""
        failures, furthest = 0, gained()
        while True:
            try:
                return attempt()
            except HubError as error:
                failures, furthest = (0, now) if (now := gained()) >= furthest + CHUNK else (failures + 1, furthest)
                if not error.passing:
                    raise
                if failures == ATTEMPTS:
                    raise HubError(f"{error} Gave up after {ATTEMPTS} tries; the next restore resumes.") from error
                pause = min(max(error.retry_after, FIRST_PAUSE * 2**failures), LONGEST_PAUSE)
                self.warn(f"{error} Trying again in {pause:.0f} s.")
                if self.stop.wait(pause):
                    raise InterruptedError from error


def parse_header(read: Callable[[int, int], bytes]) -> Shapes | None:
    """A safetensors file begins with the length of a JSON header, in eight bytes. `read` takes a start and a length."""
    length = int.from_bytes(read(0, 8), "little")
    if not 0 < length <= LARGEST_HEADER:
        return None
    try:
        return {name: tuple(it["shape"]) for name, it in json.loads(read(8, length)).items() if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _url(file: PublishedFile) -> str:
    from huggingface_hub import hf_hub_url

    repository = file.repository
    return hf_hub_url(repository.name, file.path_in_repository, revision=repository.commit, endpoint=_endpoint())


def _explained(file: PublishedFile, error: BaseException, *, retry_silence: bool) -> HubError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return HubError(f"The disk filled up during {file.name}: make room, and the next restore resumes.")
        if isinstance(cause, PermissionError):
            return HubError(f"{file.name} cannot be saved: {cause}.")
        if (response := getattr(cause, "response", None)) is not None:
            status, wait = response.status_code, response.headers.get("Retry-After", "")
            advice = ": check HF_TOKEN" if status in (401, 403) else ""
            message = (
                f"{_endpoint()} answered {status} for {file.path_in_repository} of {file.repository.name}{advice}."
            )
            return HubError(message, status in (408, 429) or status >= 500, float(wait) if wait.isdigit() else 0)
        cause = cause.__cause__
    kind = type(error).__name__
    return HubError(f"The connection to {_endpoint()} failed for {file.name} ({kind}).", passing=retry_silence)


def _work(name: str, commit: str, path: str, folder: str, staging: str) -> None:
    """The subprocess. It prints a line when it is ready, and a HubError's arguments if it fails."""
    from huggingface_hub import constants, hf_hub_download

    file = PublishedFile(Repository(name, commit, folder), path)
    constants.DOWNLOAD_CHUNK_SIZE = CHUNK
    print(flush=True)
    try:
        hf_hub_download(name, file.path_in_repository, revision=commit, local_dir=staging)
    except Exception as error:
        explained = _explained(file, error, retry_silence=True)
        print(json.dumps([str(explained), explained.passing, explained.retry_after]))


if __name__ == "__main__":
    _work(*sys.argv[1:])
