"""The routes under /page/, which only the page's own scripts use. They are no part of the HTTP API."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from app.page.cache import OnceCache
from app.page.form import as_widget_values
from app.page.preview import Preview, preview_form
from app.page.uploads import Key, UploadStore
from app.server.http.api import JobDep
from app.server.jobs.intake import display_name
from app.server.jobs.record import JobRecord
from app.server.service import Service
from warmtalk.config.geometry import Size
from warmtalk.config.limits import check_size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings

MAX_FORM_BYTES = 2**20


class FormFile(BaseModel):
    key: Key
    name: str


class FormState(BaseModel):
    files: dict[Literal["source", "audio", "second_audio"], FormFile]
    text: str | None  # None when the speech is to be a recording
    settings: dict[str, str | bool | None] = Field(max_length=100)
    complete: bool = False  # whether a missing picture or speech is a problem
    submission: Key | None = None  # the same for a form that is sent again after a lost answer


async def _form_state(request: Request) -> FormState:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            raise HTTPException(413, "The form's text is too large: the limit is 1 MB.")
    try:
        return FormState.model_validate_json(body)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("form", *each["loc"])} for each in error.errors()]) from error


def page_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/page", include_in_schema=False)
    uploads = UploadStore(service.queue.scratch / "page", service.profile.limits)
    submissions = OnceCache(256)

    @router.put("/uploads/{key}")
    async def upload(key: Key, request: Request) -> None:
        check_size(int(request.headers.get("content-length", 0)), "The file", service.profile.limits)
        await uploads.receive(key, request.stream())

    @router.delete("/uploads/{key}")
    def discard(key: Key) -> None:
        uploads.path(key).unlink(missing_ok=True)

    @router.post("/form")
    def check_or_submit(form: Annotated[FormState, Depends(_form_state)]) -> dict[str, Any]:
        """Previews the form, and queues it if it is a submission with no problem."""
        files: dict[str, Path] = {role: uploads.path(file.key) for role, file in form.files.items()}
        if lacking := [role for role, path in files.items() if not path.exists()]:
            return {"lacking": lacking}
        names: dict[str, str] = {role: display_name(file.name) or role for role, file in form.files.items()}
        text = (form.text or "").strip()
        preview, settings = preview_form(service, files, names, text, form.settings)
        if form.complete or form.submission:
            _require_inputs(form, preview)

        def submit() -> str:
            with service.queue.incoming() as folder:
                for role, path in files.items():
                    shutil.copyfile(path, Path(folder, role))
                return service.submit(Path(folder), names, settings, text).id

        job_id = None
        if form.submission and not preview.problems:
            with preview.collecting():
                job_id = submissions.get(form.submission, submit)
        return asdict(preview) | {"lacking": [], "job": job_id}

    @router.get("/jobs/{video_id}/form")
    def form_of(job: JobDep) -> dict[str, Any]:
        """The form that would ask for this job again."""
        values = as_widget_values(job.requested or _guess_requested(job, service.profile))
        files = {role: name for role, name in job.names.items() if not (job.text and role == "audio")}
        return {"values": values | {"speech": "text" if job.text else "audio", "text": job.text}, "files": files}

    return router


def _require_inputs(form: FormState, preview: Preview) -> None:
    if "source" not in form.files:
        preview.problems["source"] = "Add a picture, or a video to dub."
    if form.text is None and "audio" not in form.files:
        preview.problems["audio"] = "Add a recording, or some text to speak."
    if form.text is not None and not form.text.strip():
        preview.problems["text"] = "Type some text to speak, or add a recording."


def _guess_requested(job: JobRecord, profile: Profile) -> Settings:
    """A job of format 1 has only resolved settings. What the server would choose by itself counts as automatic."""
    used = asdict(job.settings)
    automatic = Settings(preset=job.settings.preset)
    resolved = asdict(automatic.resolved(profile, Size.parse(job.settings.size)))
    return replace(automatic, **{name: value for name, value in used.items() if value != resolved[name]})
