"""Runs a job on a warm server, through its HTTP API."""

import logging
import os
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from warmtalk.config.limits import Limits, check_size
from warmtalk.config.settings import Settings, format_settings
from warmtalk.errors import GenerationError, InputError, UnavailableError
from warmtalk.system.atomic import AtomicFile
from warmtalk.system.server_token import token_from_hint

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
RECONNECT_SECONDS = 300  # a server that comes back within this time resumes the job


def generate_on_server(
    url: str,
    source: Path | str,
    audio: Path | str,
    settings: Settings,
    output: Path | str,
    *,
    second_audio: Path | str | None = None,
    soundtrack: Path | str | None = None,
    continue_from: Path | str | None = None,
    on_progress: Callable[[float, str], None] = lambda fraction, label: None,
) -> None:
    """Submit, wait and download. `output` appears only when it is whole, and Ctrl-C cancels the job."""
    others = {"second_audio": second_audio, "soundtrack": soundtrack, "continue_from": continue_from}
    given = {"input_reference": source, "audio": audio} | {field: path for field, path in others.items() if path}
    with _connect(url) as server:
        with ExitStack() as stack:
            files = {field: stack.enter_context(_open_upload(Path(path))) for field, path in given.items()}
            on_progress(0, "Uploading")
            job = _submit(server, files, settings)
        try:
            job = _wait(server, job, on_progress)
        except (KeyboardInterrupt, SystemExit):
            with suppress(httpx.HTTPError):
                server.post(f"v1/videos/{job['id']}/cancel", timeout=5)
            raise
        if job["status"] != "completed":
            raise GenerationError(job["error"]["message"] if job["error"] else "The job was cancelled on the server.")
        on_progress(1, "Downloading")
        _download(server, job["id"], Path(output))


class _LocalServerToken(httpx.Auth):
    """Answers a 401 with the token that a server on this machine keeps in its workspace."""

    _token: str | None = None

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        if self._token is None:
            response = yield request
            self._token = token_from_hint(response.headers, request.url.host, request.url.port or 80)
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
            yield request


def _connect(url: str) -> httpx.Client:
    token = os.environ.get("WARMTALK_TOKEN", "").strip()
    headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
    try:
        base_url = url if "://" in url else f"http://{url}"
        return httpx.Client(base_url=base_url, headers=headers, auth=None if token else _LocalServerToken(), timeout=60)
    except httpx.InvalidURL as error:
        raise InputError(f"{url} is not a server's address, such as http://localhost:7860.") from error


def _open_upload(path: Path) -> BinaryIO:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device, which cannot be uploaded: save it as a file first.")
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _submit(server: httpx.Client, files: dict[str, BinaryIO], settings: Settings) -> Any:
    try:
        # First, so that a wrong token or address, or a file that is too large, shows before the upload.
        limits = _limits(server)
        for file in files.values():
            check_size(os.fstat(file.fileno()).st_size, Path(file.name).name, limits)
        return _raise_for_error(
            server.post("v1/videos", data=format_settings(settings), files=files, timeout=600)
        ).json()
    except httpx.TransportError as error:
        raise UnavailableError(
            f"No server answers at {server.base_url} ({error}): start one with ./start_server.sh."
        ) from error


def _limits(server: httpx.Client) -> Limits:
    answer = _raise_for_error(server.get("v1/status"))
    try:
        return Limits(upload_gb=answer.json()["limits"]["upload_gb"])
    except (ValueError, LookupError, TypeError) as error:
        raise UnavailableError(f"{server.base_url} answers, but not as a warmtalk server does.") from error


def _wait(server: httpx.Client, job: Any, on_progress: Callable[[float, str], None]) -> Any:
    logged: set[str] = set()
    last_answer = time.monotonic()
    while True:
        for note in job["notes"]:
            if note not in logged:
                logged.add(note)
                log.warning(note)
        if job["status"] not in ("queued", "in_progress"):
            return job
        if job["status"] == "queued":
            label = f"Number {job['queue_position']} in the queue{_startup_clause(server)}"
        else:
            label = f"Window {min(job['windows_done'] + 1, job['windows'])} of {job['windows']}"
        on_progress(job["progress"] / 100, label)
        time.sleep(POLL_SECONDS)
        with suppress(httpx.TransportError):
            response = server.get(f"v1/videos/{job['id']}")
            if not response.is_server_error:  # which is how a proxy says that the server is away
                job, last_answer = _raise_for_error(response).json(), time.monotonic()
        if time.monotonic() - last_answer > RECONNECT_SECONDS:
            raise GenerationError(f"The server stopped answering. When it is back, it will resume {job['id']}.")


def _startup_clause(server: httpx.Client) -> str:
    """What the server must finish before it runs any job, as the end of a sentence."""
    with suppress(httpx.HTTPError):
        status = server.get("v1/status").raise_for_status().json()
        if status["phase"] in ("restoring", "starting"):
            return f", while the server is {(status['detail'] or status['phase']).lower()}"
    return ""


def _download(server: httpx.Client, job_id: str, output: Path) -> None:
    try:
        with (
            server.stream("GET", f"v1/videos/{job_id}/content") as response,
            AtomicFile(output.resolve()) as path,
            path.open("wb") as file,
        ):
            file.writelines(_raise_for_error(response).iter_bytes())
    except (OSError, httpx.TransportError) as error:
        raise GenerationError(f"{output} could not be written ({error}). The server keeps it as {job_id}.") from error


def _raise_for_error(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}, unlike a warmtalk server."
    raise (InputError if response.status_code in (400, 413) else UnavailableError)(message)
