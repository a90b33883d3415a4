"""One job on a warmtalk server, from its upload to its MP4."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import requests

log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:7860"
THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
POLL_SECONDS = 0.25
RESTART_SECONDS = 120  # jobs survive a restart of the server, so one is waited for
TIMEOUT = (5, 30)  # to connect, and for an answer
SUBMIT_TIMEOUT = (30, 600)  # the server reads the files through before it answers

Upload = tuple[str, IO[bytes]]  # a file's name and contents


class WarmtalkError(Exception):
    """Its message is what ComfyUI shows."""


class ServerAwayError(WarmtalkError):
    """The server, or the way to it, is down for now."""


class Client:
    """The address, like the token, comes from the environment: a shared workflow must not choose who gets the token."""

    def __init__(self) -> None:
        url = os.environ.get("WARMTALK_SERVER", "").strip() or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._token = os.environ.get("WARMTALK_TOKEN", "").strip()
        if not self._token.isprintable():  # requests would put it in its error, which people share
            raise WarmtalkError("WARMTALK_TOKEN has a line break or another control character in it.")

    def make_video(
        self, files: Mapping[str, Upload], settings: Mapping[str, object], on_progress: Callable[[int], None], to: Path
    ) -> None:
        """If `on_progress` raises, as it does on Cancel, the job is cancelled."""
        job = self._job("POST", "/v1/videos", files=files, data=settings, timeout=SUBMIT_TIMEOUT)
        try:
            job = self._wait(job, on_progress)
        except BaseException:
            self._cancel(job["id"])
            raise
        for note in job["notes"]:
            log.warning("warmtalk: %s", note)
        if job["status"] != "completed":
            raise WarmtalkError(job["error"]["message"] if job["error"] else "The job was cancelled on the server.")
        content = self._request("GET", f"/v1/videos/{job['id']}/content", stream=True)
        try:
            with content, to.open("wb") as file:
                file.writelines(content.iter_content(2**20))
        except requests.RequestException as error:
            raise ServerAwayError(f"The download of {job['id']} was cut. It is in the server's history.") from error

    def _wait(self, job: dict[str, Any], on_progress: Callable[[int], None]) -> dict[str, Any]:
        last_answer = time.monotonic()
        while job["completed_at"] is None:
            on_progress(job["progress"])
            time.sleep(POLL_SECONDS)
            try:
                job = self._job("GET", f"/v1/videos/{job['id']}")
                last_answer = time.monotonic()
            except ServerAwayError:
                if time.monotonic() - last_answer > RESTART_SECONDS:
                    raise
        on_progress(job["progress"])
        return job

    def _cancel(self, job_id: str) -> None:
        try:
            self._request("POST", f"/v1/videos/{job_id}/cancel")
        except WarmtalkError as error:
            log.warning("warmtalk: %s could not be cancelled, and may still run. %s", job_id, error)

    def _job(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        response = self._request(method, path, **options)
        with suppress(ValueError):
            if isinstance(job := response.json(), dict) and "id" in job:
                return job
        raise WarmtalkError(f"{self.url} did not answer with a job. Is it a warmtalk server, and is that its address?")

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As a plain header, the token would give way to a login in ~/.netrc."""
        request.headers["Authorization"] = f"Bearer {self._token}".encode()
        return request

    def _request(self, method: str, path: str, timeout: tuple[int, int] = TIMEOUT, **options: Any) -> requests.Response:
        auth = self._authorise if self._token else None
        # A proxy that is set for downloading models must not get this machine's own requests.
        proxies = dict.fromkeys(("http", "https", "all"), "") if urlsplit(self.url).hostname in THIS_MACHINE else None
        try:
            response = requests.request(method, self.url + path, auth=auth, proxies=proxies, timeout=timeout, **options)
        except requests.exceptions.SSLError as error:
            raise WarmtalkError(f"No secure connection to {self.url} could be made: {error}") from error
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise ServerAwayError(
                f"No warmtalk server answers at {self.url}. Start one, or set WARMTALK_SERVER and restart ComfyUI."
            ) from error
        if response.ok:
            return response
        try:
            message = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):  # a proxy's page, or another program's
            message = f"{self.url} answered {response.status_code} {response.reason}. Is it a warmtalk server?"
        if response.status_code == 401:
            message += " Set WARMTALK_TOKEN in ComfyUI's environment, and restart ComfyUI."
        if response.status_code == 404 and path == "/v1/videos":
            message += f" Check WARMTALK_SERVER, which gives {self.url}{path}."
        raise (ServerAwayError if response.status_code >= 500 else WarmtalkError)(message)
