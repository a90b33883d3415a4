"""A client of a warm server's HTTP API. It imports neither torch nor anything of the server's."""

import json
import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import httpx

from warmtalk.config.limits import Limits
from warmtalk.config.settings import FORM_OPTIONS, Settings, format_settings, take_paths
from warmtalk.errors import GenerationError, InputError, QueueFullError, UnavailableError
from warmtalk.request.files import FILE_FIELDS, FILES, StrPath, given_files
from warmtalk.request.request import Request
from warmtalk.request.script import text_to_speak
from warmtalk.system.outputs import check_output, output_file
from warmtalk.system.proxy import DIRECT_TO_LOOPBACK
from warmtalk.system.server_token import token_from_hint

log = logging.getLogger(__name__)

DEFAULT_URL = "http://localhost:7860"
POLL_SECONDS = 0.2
DELETE_SECONDS = 120  # for a cancelled job to end
RECONNECT_SECONDS = 300  # a server that comes back within this time resumes the job

JobJson = dict[str, Any]  # a job, as the HTTP API describes it
OnProgress = Callable[[float, str], None]


class Client:
    """With no `token`, it uses WARMTALK_TOKEN, or the token that a server on this machine has made for itself."""

    def __init__(self, url: str = DEFAULT_URL, token: str | None = None) -> None:
        self.url, self._http = url, _connect(url, token or os.environ.get("WARMTALK_TOKEN", ""))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def status(self) -> dict[str, Any]:
        """The server's phase, voices and limits, and the `room` in its queue."""
        return self._call("GET", "v1/status")

    def submit(
        self,
        source: StrPath,
        audio: StrPath | None = None,
        settings: Settings | None = None,
        *,
        text: str | None = None,
        script: StrPath | None = None,
        idempotency_key: str | None = None,
        **files: StrPath | None,
    ) -> JobJson:
        """Upload the files, any further ones by role, and queue a job. Its `takes` lists all the jobs' ids."""
        paths = given_files({"source": source, "audio": audio} | files)
        return self.submit_request(Request(paths, text_to_speak(text, script), settings or Settings()), idempotency_key)

    def submit_request(self, request: Request, idempotency_key: str | None = None) -> JobJson:
        if missing := request.missing_inputs():
            raise missing[0]
        fields = format_settings(request.settings) | {"text": request.text or None}
        return self._queue("v1/videos", request.files, fields, idempotency_key)

    def remix(self, job_id: str, *, idempotency_key: str | None = None, **changes: Any) -> JobJson:
        """Queue that job's request again. `changes` are settings, or arguments of `submit`; `at` keeps that much."""
        changes["text"] = text_to_speak(changes.get("text"), changes.pop("script", None)) or None
        if unknown := changes.keys() - FORM_OPTIONS.keys() - FILES.keys() - {"text"}:
            raise InputError(f"{min(unknown)!r} is not a setting, a file or text.", min(unknown))
        files = given_files({role: changes.pop(role, None) for role in FILES})
        if "prompt_at" in changes:
            changes["prompt_at"] = list(Settings(prompt_at=changes["prompt_at"]).prompt_at)
        return self._queue(_route(job_id, "/remix"), files, changes, idempotency_key)

    def get(self, job_id: str) -> JobJson:
        return self._call("GET", _route(job_id))

    def list(self, status: str | None = None) -> Iterator[JobJson]:
        """Every job, the newest first. `status` is one of a job's, or "unfinished"."""
        query = {"status": status} if status else {}
        while True:
            page = self._call("GET", "v1/videos", params=query)
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def cancel(self, job_id: str) -> JobJson:
        """The job keeps the windows that it has made."""
        return self._call("POST", _route(job_id, "/cancel"))

    def delete(self, job_id: str) -> None:
        """Remove the job and its files. An unfinished one is cancelled first."""
        is_deleted = self._call("DELETE", _route(job_id))["deleted"]
        deadline = time.monotonic() + DELETE_SECONDS
        while not is_deleted:  # it has been cancelled, and a live session takes a moment to end
            if time.monotonic() > deadline:
                raise UnavailableError(f"{job_id} is not deleted: it is cancelled, but has not ended yet. Try again.")
            is_deleted = self._call("DELETE", _route(job_id), if_not_found={"deleted": True})["deleted"]
            if not is_deleted:
                time.sleep(POLL_SECONDS)

    def wait(self, job_id: str, on_progress: OnProgress = lambda fraction, label: None) -> JobJson:
        """The job once it has completed, even if the server restarts meanwhile. Raises `GenerationError` otherwise."""
        logged: set[str] = set()
        for job in self._poll(job_id):
            for note in [note for note in job["notes"] if note not in logged]:
                logged.add(note)
                log.warning(note)
            if job["status"] == "queued":
                label = f"Number {job['queue_position']} in the queue{self._startup_clause()}"
            elif job["status"] == "in_progress":
                label = f"Window {min(job['windows_done'] + 1, job['windows'])} of {job['windows']}"
            else:
                return _completed(job)
            on_progress(job["progress"] / 100, label)
        raise GenerationError(f"The server stopped answering. When it is back, it will resume {job_id}.")

    def stream(self, job_id: str) -> Iterator[bytes]:
        """A fragmented MP4, as it is made. It ends in `GenerationError` unless it is the whole video."""
        try:
            # With no limit on reading, since the stream is silent while the job waits.
            with self._http.stream("GET", _route(job_id, "/stream"), timeout=httpx.Timeout(60, read=None)) as response:
                if response.status_code != 409:  # a job that ended with no video
                    yield from _raise_for_error(response).iter_bytes()
        except httpx.TransportError as error:
            with suppress(UnavailableError):
                if (job := self.get(job_id))["status"] == "failed":  # which is why the server cut it
                    _completed(job)
            raise GenerationError(f"The stream of {job_id} broke off ({error}): open it again.") from error
        if (job := self.get(job_id))["completed_at"] is None:  # behind a proxy, a cut can look like the end
            raise GenerationError(f"The stream of {job_id} broke off: open it again.")
        _completed(job)

    def download(self, job_id: str, output: StrPath, *, overwrite: bool = False) -> None:
        """The video, or as much as a cancelled job had made. `output` appears only when it is whole.

        Any subtitles are also written beside it, as an .srt file.
        Only with `overwrite` is a file replaced that warmtalk did not make, or that has been edited since.
        """
        from warmtalk.media.write.seal import is_our_video, video_condition  # not at the top: it imports PyAV
        from warmtalk.media.write.subtitles import check_srt_output, srt_beside

        check_output(Path(output), is_our_video, overwrite=overwrite)
        if self.get(job_id)["settings"].get("subtitles"):
            check_srt_output(Path(output), overwrite=overwrite)
        try:
            with (
                srt_beside(Path(output), overwrite=overwrite),
                self._http.stream("GET", _route(job_id, "/content")) as response,
                output_file(Path(output), is_our_video, overwrite=overwrite) as path,
            ):
                with path.open("wb") as file:
                    file.writelines(_raise_for_error(response).iter_bytes())
                if video_condition(path) == "damaged":
                    raise UnavailableError(f"The video of {job_id} arrived damaged: submit it again.")
        except (OSError, httpx.TransportError) as error:
            cause = getattr(error, "strerror", None) or error
            message = f"{output} could not be written ({cause}). The server keeps it as {job_id}."
            raise GenerationError(message) from error

    @contextmanager
    def cancel_on_interrupt(self, job_ids: Iterable[str]) -> Iterator[None]:
        """Ctrl-C within cancels the jobs that `job_ids` then holds."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            with suppress(httpx.HTTPError):
                for job_id in reversed([*job_ids]):  # or each would start as the one before it stops
                    self._http.post(_route(job_id, "/cancel"), timeout=5)
            raise

    def _call(self, method: str, route: str, if_not_found: object = None, **options: Any) -> Any:
        try:
            response = self._http.request(method, route, **options)
            if if_not_found and response.status_code == httpx.codes.NOT_FOUND:
                return if_not_found
            return _raise_for_error(response).json()
        except httpx.TransportError as error:
            message = f"No server answers at {self._http.base_url} ({error}): start one with ./start_server.sh."
            raise UnavailableError(message) from error
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise self._not_warmtalk() from error

    def _queue(self, route: str, paths: Mapping[str, Path], fields: dict[str, Any], key: str | None) -> JobJson:
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise InputError("idempotency_key must be printable ASCII, with no space at either end.")
        fields = {name: value for name, value in fields.items() if value is not None}
        if paths and (emptied := [name for name, value in fields.items() if value in ([], ())]):
            raise InputError(f"{emptied[0]} cannot be emptied in a request that sends a file.", emptied[0])
        limits = self._limits()  # so that a wrong token or address, or a file too large, shows before the upload
        with ExitStack() as stack:
            opened = ((role, _open_upload(role, path, limits)) for role, path in paths.items())
            files = {FILES[role].http_field: stack.enter_context(file) for role, file in opened}
            body = {"data": fields, "files": files} if files else {"json": fields}
            return self._call("POST", route, headers={"Idempotency-Key": key} if key else {}, timeout=600, **body)

    def _limits(self) -> Limits:
        try:
            return Limits(upload_gb=self.status()["limits"]["upload_gb"])
        except (LookupError, TypeError) as error:
            raise self._not_warmtalk() from error

    def _not_warmtalk(self) -> UnavailableError:
        return UnavailableError(f"{self._http.base_url} answers, but not as a warmtalk server does.")

    def _poll(self, job_id: str) -> Iterator[JobJson]:
        """Until the server has been away for `RECONNECT_SECONDS`."""
        last_answer = time.monotonic()
        while time.monotonic() - last_answer < RECONNECT_SECONDS:
            with suppress(httpx.TransportError):
                response = self._http.get(_route(job_id))
                if not response.is_server_error:  # which is how a proxy says that the server is away
                    yield _raise_for_error(response).json()
                    last_answer = time.monotonic()
            time.sleep(POLL_SECONDS)

    def _startup_clause(self) -> str:
        """What the server must finish before it runs any job, as the end of a sentence."""
        with suppress(UnavailableError):
            if (status := self.status())["phase"] in ("restoring", "starting"):
                return f", while the server is {(status['detail'] or status['phase']).lower()}"
        return ""


def generate_on_server(
    url: str,
    source: StrPath,
    audio: StrPath,
    settings: Settings,
    output: StrPath,
    *,
    on_progress: OnProgress = lambda fraction, label: None,
    overwrite: bool = False,
    **files: StrPath | None,
) -> None:
    """Submit, wait and download. `output` appears only when it is whole, and Ctrl-C cancels the job."""
    from warmtalk.media.write.seal import is_our_video
    from warmtalk.media.write.subtitles import check_srt_output

    request = Request(given_files({"source": source, "audio": audio} | files), settings=settings)
    outputs = take_paths(Path(output), settings.takes)
    for path in outputs:
        check_output(path, is_our_video, request.files.values(), overwrite=overwrite)
        if settings.subtitles:
            check_srt_output(path, request.files.values(), overwrite=overwrite)
    with Client(url) as client:
        on_progress(0, "Uploading")
        job_ids = client.submit_request(request)["takes"]
        with client.cancel_on_interrupt(job_ids):
            for job_id, path in zip(job_ids, outputs, strict=True):
                client.wait(job_id, on_progress)
                on_progress(1, "Downloading")
                client.download(job_id, path, overwrite=overwrite)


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


def _connect(url: str, token: str) -> httpx.Client:
    headers = {b"Authorization": f"Bearer {token.strip()}".encode()} if token.strip() else {}
    try:
        base_url = url if "://" in url else f"http://{url}"
        auth = None if headers else _LocalServerToken()
        return httpx.Client(base_url=base_url, headers=headers, auth=auth, timeout=60, mounts=DIRECT_TO_LOOPBACK)
    except httpx.InvalidURL as error:
        raise InputError(f"{url} is not a server's address, such as {DEFAULT_URL}.") from error


def _route(job_id: str, action: str = "") -> str:
    if not job_id.strip("."):
        raise InputError(f"{job_id!r} is not a job's id.")
    return f"v1/videos/{quote(job_id, safe='', errors='replace')}{action}"


def _open_upload(role: str, path: Path, limits: Limits) -> BinaryIO:
    from warmtalk.media.read.files import check_file  # not at the top, since it imports PyAV

    try:
        check_file(path, path.name or str(path), limits)
    except InputError as error:
        raise InputError(str(error), role) from error
    return path.open("rb")


def _completed(job: JobJson) -> JobJson:
    if job["status"] != "completed":
        raise GenerationError(job["error"]["message"] if job["error"] else "The job was cancelled on the server.")
    return job


def _raise_for_error(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        error = response.json()["error"]
        message, field = error["message"], FILE_FIELDS.get(error["param"], error["param"])
    except (ValueError, LookupError, TypeError):
        answer = f"{response.status_code} {response.reason_phrase}"
        raise UnavailableError(f"{response.url} answered {answer}, unlike a warmtalk server.") from None
    if response.status_code in (400, 404, 409, 413):
        raise InputError(message, field)
    raise (QueueFullError if response.status_code == 429 else UnavailableError)(message)
