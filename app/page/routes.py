"""The routes under /page/, which only the page's own scripts use. They are no part of the HTTP API."""

import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel, Field, ValidationError

from app.page.form import FORM_ROLES, as_widget_values
from app.page.preview import Preview, preview_request, valid_settings
from app.page.uploads import Key, UploadStore
from app.page.voices import voice_sample
from app.server.http.api import JobDep
from app.server.http.uploads import display_name, read_text
from app.server.jobs.remix import requested_settings
from app.server.service import Service
from warmtalk.config.limits import check_size
from warmtalk.config.script import dialogue_turns
from warmtalk.errors import InputError
from warmtalk.media.read.source import read_source
from warmtalk.request.request import Request
from warmtalk.request.script import MAX_SCRIPT_BYTES, parse_script


class FormFile(BaseModel):
    key: Key
    name: str


class FormBody(BaseModel):
    """The JSON that draft.js sends."""

    files: dict[Literal[*FORM_ROLES], FormFile]  # type: ignore[valid-type]
    text: str | None  # None when the speech is to be a recording
    settings: dict[str, str | bool | None] = Field(max_length=100)
    second_voice: str = ""  # which counts only if the text is a dialogue
    complete: bool = False  # whether a missing picture or speech is a problem
    submission: Key | None = None  # its idempotency key


async def _form_body(request: HttpRequest) -> FormBody:
    try:
        return FormBody.model_validate_json(await read_text(request))
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("form", *each["loc"])} for each in error.errors()]) from error


async def _script_bytes(request: HttpRequest) -> bytes:
    """Of a file that is too large, only enough to tell that it is."""
    data = b""
    async for chunk in request.stream():
        data = (data + chunk)[: MAX_SCRIPT_BYTES + 1]
    return data


def _is_dialogue(text: str | None) -> bool:
    with suppress(InputError):  # `validate` reports it
        return bool(dialogue_turns(text or ""))
    return False


def page_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/page", include_in_schema=False)
    uploads = UploadStore(service.queue.folders.scratch / "page", service.profile.limits)

    @router.get("/login")
    def login(request: HttpRequest) -> dict[str, bool]:
        """Whether there is anything to log out of. A script cannot see the cookie."""
        return {"logged_in": request.scope.get("logged_in", False)}

    @router.put("/uploads/{key}")
    async def upload(key: Key, request: HttpRequest) -> None:
        check_size(int(request.headers.get("content-length", 0)), "The file", service.profile.limits)
        await uploads.receive(key, request.stream())

    @router.delete("/uploads/{key}")
    def discard(key: Key) -> None:
        uploads.path(key).unlink(missing_ok=True)

    @router.post("/script")
    def script(name: str, data: Annotated[bytes, Depends(_script_bytes)]) -> dict[str, Any]:
        notes: list[str] = []
        return {"text": parse_script(data, display_name(name) or "The script", notes.append), "notes": notes}

    @router.get("/voice")
    def voice(name: str) -> Response:
        return Response(voice_sample(service.voice.choose(name)[0]), media_type="audio/wav")

    @router.post("/form")
    def check_or_submit(form: Annotated[FormBody, Depends(_form_body)]) -> dict[str, Any]:
        """Previews the form, and queues it if it is a submission with no problem."""
        files: dict[str, Path] = {role: uploads.path(file.key) for role, file in form.files.items()}
        if missing := [role for role, path in files.items() if not path.exists()]:
            return {"missing": missing}
        names: dict[str, str] = {role: display_name(file.name) or role for role, file in form.files.items()}
        preview, job_id = Preview(dialogue=_is_dialogue(form.text)), None
        if preview.dialogue and len(voices := list(service.voice.listed)) > 1:
            form.settings["voice"] = f"{form.settings.get('voice') or voices[0]},{form.second_voice or voices[1]}"
        settings = valid_settings(form.settings, service.profile, preview)
        request = Request(files, (form.text or "").strip(), settings, names)
        preview_request(service, request, preview)
        for problem in request.missing_inputs() if form.complete or form.submission else ():
            if problem.field == "audio" and form.text is not None:  # show it in the tab that is open
                problem.field = "text"
            preview.add_problem(problem)

        if form.submission and not preview.problems:
            service.submitter.check_room(form.submission)
            try:
                with service.queue.folders.incoming() as folder:
                    copies = {role: shutil.copyfile(path, Path(folder, role)) for role, path in files.items()}
                    job_id = service.submitter.submit(replace(request, files=copies), Path(folder), form.submission).id
            except InputError as error:
                preview.add_problem(error)
        return asdict(preview) | {"missing": [], "job": job_id}

    @router.get("/jobs/{video_id}/form")
    def form_of(job: JobDep) -> dict[str, Any]:
        """The form that would ask for this job again."""
        values = as_widget_values(replace(requested_settings(job, service.profile), at=None))
        files = {role: name for role, name in job.names.items() if role in FORM_ROLES and role not in job.spoken_roles}
        source = read_source(service.queue.folders[job.id].input("source"), service.profile.limits, job.names["source"])
        if job.settings.region == "face" or not source.still:
            values |= {"mode": "dub", "region": job.settings.region}
        if names := str(values.get("voice", "")):
            values |= zip(("voice", "second_voice"), map(str.strip, names.split(",")), strict=False)
        return {"values": values | {"speech": "text" if job.text else "audio", "text": job.text}, "files": files}

    return router
