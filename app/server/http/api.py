"""The HTTP API's routes. Their docstrings are part of the OpenAPI schema."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal
from urllib.parse import quote

from anyio import from_thread, to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Query
from fastapi import Request as HttpRequest
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from app.server.http.downloads import DeletableFileResponse, GrowingVideoResponse
from app.server.http.errors import http_param
from app.server.http.models import (
    CancelledVideo,
    DeletedVideo,
    Health,
    JobError,
    Readiness,
    Speech,
    Status,
    Video,
    VideoList,
)
from app.server.http.openapi import CREATE_BODY, ERRORS, REMIX_BODY, sends
from app.server.http.uploads import UploadForm
from app.server.jobs.disk import DISK_ERRORS
from app.server.jobs.estimates import QueueForecast
from app.server.jobs.record import UNFINISHED, JobRecord, JobStatus
from app.server.jobs.remix import other_model_notes, remix
from app.server.jobs.submit import key_in_use
from app.server.service import Service
from warmtalk.config.models import MODELS
from warmtalk.config.settings import parse_settings
from warmtalk.errors import InputError
from warmtalk.media.write.subtitles import format_srt, read_subtitle_track
from warmtalk.request.files import FILES
from warmtalk.request.request import Request
from warmtalk.speech import Voice
from warmtalk.system.machine import is_disk_full

SRT_TYPE = "application/x-subrip"
Download = Literal["video", "thumbnail", "subtitles", *FILES]  # type: ignore[valid-type]
IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="A request that is sent again with the same key is queued once.")
]

WAITS_FOR_SESSION = "It is waiting for a live session to end, since each worker has one."

router = APIRouter(responses=ERRORS, generate_unique_id_function=lambda route: route.name)
_also_head = partial(router.head, include_in_schema=False)


async def _service(request: HttpRequest) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]


def _found(job: JobRecord | None) -> JobRecord:
    if job is None:
        raise HTTPException(404, "There is no such video: it may have been deleted, or have expired.")
    return job


async def _job(service: ServiceDep, video_id: str) -> JobRecord:
    return _found(service.queue.store.get(video_id))


JobDep = Annotated[JobRecord, Depends(_job)]


@router.post("/v1/videos", openapi_extra=CREATE_BODY)
async def create_video(service: ServiceDep, request: HttpRequest, idempotency_key: IdempotencyKey = None) -> Video:
    """Checks the files and queues a job, or one for each take. Answers with the first."""
    return await _submit(service, request, idempotency_key)


@router.get("/v1/videos")
def list_videos(
    service: ServiceDep,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    order: Literal["asc", "desc"] = "desc",
    after: Annotated[str | None, Query(description="The last id of the previous page.")] = None,
    status: Literal[JobStatus, "unfinished"] | None = None,
) -> VideoList:
    """Lists the jobs, by default the newest first."""
    jobs = service.queue.store.all()
    forecasts = service.forecast(jobs)
    wanted = UNFINISHED if status == "unfinished" else (status,)
    jobs = [job for job in (reversed(jobs) if order == "desc" else jobs) if not status or job.status in wanted]
    if after:
        jobs = service.queue.store.after(after, jobs, newest_first=order == "desc")
    data = [_describe(service, job, forecasts.get(job.id)) for job in jobs[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return VideoList(data=data, first_id=first, last_id=last, has_more=len(jobs) > limit)


@router.get("/v1/videos/{video_id}")
def get_video(service: ServiceDep, video_id: str) -> Video:
    """A job's status and progress."""
    jobs = service.queue.store.all()  # one snapshot, so that the job's status and its place agree
    job = _found(next((job for job in reversed(jobs) if job.id == video_id), None))
    return _describe(service, job, None if job.finished else service.forecast(jobs)[job.id])


@_also_head("/v1/videos/{video_id}/content")
@router.get("/v1/videos/{video_id}/content", **sends("video/mp4", "image/jpeg", SRT_TYPE, "application/octet-stream"))
def download_video(service: ServiceDep, job: JobDep, variant: Download = "video") -> Response:
    """The MP4, or as much as a cancelled job had made, with ranges.

    A variant is the thumbnail, the subtitles as SRT, or an input.
    """
    if variant == "subtitles":
        return _subtitles(service, job)
    try:
        path = _intact_file(service, job, variant)
    except DISK_ERRORS as error:
        if is_disk_full(error) and job.is_cut_short and variant == "video":
            return _stored_windows(service, job)
        raise
    if variant in ("video", "thumbnail"):
        name = _stem(job) + ("" if variant == "video" else "-thumbnail") + path.suffix
        return DeletableFileResponse(path, filename=name, content_disposition_type="inline")
    name = "speech.wav" if variant in job.spoken_roles else job.names[variant]
    # Never a type that a browser would render, whatever the user called the file.
    return DeletableFileResponse(path, filename=name, media_type="application/octet-stream")


@router.get("/v1/videos/{video_id}/stream", **sends("video/mp4"))
def stream_video(service: ServiceDep, job: JobDep) -> Response:
    """A fragmented MP4 that grows by a window at a time. For a job that has ended, the same as its content."""
    if not job.finished:
        try:
            file = service.queue.folders[job.id].stream.open("rb", buffering=0)
        except FileNotFoundError:
            job = _found(service.queue.store.get(job.id))
        else:
            return GrowingVideoResponse(service.queue.store, job.id, file)
    return download_video(service, job)


@router.post("/v1/videos/{video_id}/remix", openapi_extra=REMIX_BODY)
async def remix_video(
    service: ServiceDep, video_id: str, request: HttpRequest, idempotency_key: IdempotencyKey = None
) -> Video:
    """Queues the job's request again, with the fields that are sent in place of its own.

    The new video keeps this one up to `at` seconds. With no `at`, it keeps all that a cancelled job had made.
    """
    if not service.submitter.job_of_key(idempotency_key):  # a remix that is sent again outlives the job that it changed
        _found(service.queue.store.get(video_id))
    return await _submit(service, request, idempotency_key, video_id)


@router.post("/v1/videos/{video_id}/cancel")
def cancel_video(service: ServiceDep, job: JobDep) -> Video:
    """Cancels the job, unless it has ended. It keeps the windows that it has made."""
    job = service.queue.cancel(job)
    return _describe(service, job, None)


@router.delete("/v1/videos/{video_id}")
def delete_video(service: ServiceDep, job: JobDep) -> DeletedVideo | CancelledVideo:
    """Removes a job that has ended, with its files. An unfinished one is cancelled."""
    if not job.finished:
        return CancelledVideo(**dict(cancel_video(service, job)))
    service.queue.delete(job)
    return DeletedVideo(id=job.id)


@router.get("/v1/status")
def status(service: ServiceDep) -> Status:
    """What the server is doing, and what it takes."""
    profile, unfinished = service.profile, len(service.queue.store.unfinished())
    return Status(
        **service.status.as_json(),
        model=dict(service.model_record),
        stand_in=profile.uses_stand_ins,
        sizes=[str(size) for size in profile.default_sizes],
        voices=list(service.voice.listed),
        speech=_describe_speech(service.voice),
        limits=vars(profile.limits),
        unfinished=unfinished,
        room=max(0, service.serving.queue - unfinished),
        live_slots=service.live_slots(),
        two_speakers=service.capacity().two_speakers,
        proof_video="v1/proof" if profile.paths.proof_video.is_file() else None,
    )


@_also_head("/v1/proof")
@router.get("/v1/proof", **sends("video/mp4"))
def proof(service: ServiceDep) -> Response:
    """The video that the restore's proof made."""
    if not (video := service.profile.paths.proof_video).is_file():
        raise HTTPException(404, "There is no proof's video: `warmtalk restore` makes it.")
    return DeletableFileResponse(video, filename="proof.mp4", content_disposition_type="inline")


@_also_head("/health")
@router.get("/health", openapi_extra={"security": []})
async def health(service: ServiceDep) -> Health:
    """Answers while the server runs. Needs no token."""
    return Health(phase=service.status.phase)


@_also_head("/ready")
@router.get("/ready", responses={503: {"model": Readiness, "description": "Not ready"}}, openapi_extra={"security": []})
async def ready(service: ServiceDep, response: Response) -> Readiness:
    """Answers 200 while a warm worker takes jobs, and otherwise 503. Needs no token."""
    phase = service.status.phase
    response.status_code = 200 if phase == "ready" else 503
    return Readiness(ready=phase == "ready", phase=phase)


@router.get("/metrics", **sends("text/plain"))
def metrics(service: ServiceDep) -> Response:
    """For Prometheus."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _submit(service: Service, http: HttpRequest, key: str | None, remixed_id: str | None = None) -> Video:
    """With a `remixed_id`, what is sent are changes to that job's request."""
    in_thread = partial(to_thread.run_sync, limiter=http.app.state.submission_threads)
    service.submitter.check_room(key)
    incoming = await in_thread(service.queue.folders.incoming)
    try:
        form = UploadForm(Path(incoming.name), service.profile.limits.upload_gb * 1e9)
        await (form.receive_changes(http) if remixed_id else form.receive(http))
        client_left = partial(from_thread.run, http.is_disconnected)
        job = await in_thread(_queue_form, service, form, key, remixed_id, client_left)
    finally:
        incoming.cleanup()
    return await in_thread(get_video, service, job.id)


def _queue_form(
    service: Service, form: UploadForm, key: str | None, remixed_id: str | None, client_left: Callable[[], bool]
) -> JobRecord:
    # The same form gets its job before any check, since the server or the remixed job may have changed.
    form_hash = form.sha256(remixed_id) if key else None
    if first := service.submitter.job_of_key(key):
        if first.form_hash == form_hash:
            return first
        if remixed_id and first.form_hash and not service.queue.store.get(remixed_id):
            raise key_in_use(first)

    fields = form.fields
    model = str(fields.pop("model", "")).strip().lower()  # OpenAI's clients send one of their own, and `seconds`
    if model in MODELS and model != service.profile.model:
        raise InputError(f"model is {model}, and this server runs {service.profile.model}.", "model")
    notes = ["seconds is not used: the video is as long as its audio."] if fields.pop("seconds", "") else []
    notes += form.notes
    if not isinstance(text := fields.pop("text", None) or "", str):
        raise InputError("text must be a string.", "text")
    request = Request({role: form.folder / role for role in form.names}, text, names=form.names)
    if remixed_id:
        earlier = _found(service.queue.store.get(remixed_id))
        request = remix(earlier, request, fields, form.folder, service.profile, partial(_intact_file, service, earlier))
        notes += other_model_notes(earlier, request, service.profile)
    else:
        request = replace(request, settings=parse_settings(fields))
    return service.submitter.submit(request, form.folder, key or None, notes, client_left, form_hash)


def _describe_speech(voice: Voice) -> Speech:
    if voice.url:
        return Speech(engine="server", voice=voice.voice, voices=list(voice.voices), model=voice.model)
    first, others = voice.voice and Path(voice.voice).name, [Path(name).name for name in voice.voices]
    return Speech(engine="piper", voice=first, voices=others, model=None)


def _subtitles(service: Service, job: JobRecord) -> Response:
    if not job.settings.subtitles:
        raise HTTPException(404, "The job has no subtitles: remix it with subtitles=true.")
    srt = format_srt(read_subtitle_track(_intact_file(service, job, "video")))
    disposition = f"attachment; filename*=utf-8''{quote(_stem(job))}.srt"
    return Response(srt, media_type=f"{SRT_TYPE}; charset=utf-8", headers={"Content-Disposition": disposition})


def _stored_windows(service: Service, job: JobRecord) -> Response:
    """A cancelled job's windows as they are, while the disk has no room to make an ordinary MP4 of them."""
    note = "The disk was full, so its video was sent as a fragmented MP4, in which some players cannot seek."
    if note not in job.notes:
        service.queue.store.update(job.id, ("cancelled",), notes=[*job.notes, note])
    stream = service.queue.folders[job.id].stream.open("rb", buffering=0)
    return GrowingVideoResponse(service.queue.store, job.id, stream)


def _intact_file(service: Service, job: JobRecord, variant: str) -> Path:
    folder = service.queue.folders[job.id]
    if variant == "video":
        job, path = service.with_video(job), folder.video
    elif variant == "thumbnail" or variant in job.names:
        path = folder.thumbnail if variant == "thumbnail" else folder.input(variant)
    else:
        raise HTTPException(404, f"The job has no {variant}.")
    is_intact = folder.is_intact(job, path)
    if not path.exists():
        raise HTTPException(404, "The file is no longer on the server's disk.")
    if not is_intact:
        raise HTTPException(410, f"The job's {path.name} has been damaged on the server's disk: submit it again.")
    return path


def _stem(job: JobRecord) -> str:
    """What a job's downloads are called: its source's name and its number among takes, or a live session's time."""
    if job.live:
        return time.strftime("live-%Y-%m-%d-%H%M%S", time.localtime(job.created_at))
    stem = PurePosixPath(job.names.get("source", "")).stem.strip(". ") or job.id
    roles = {name.lower(): role for role, name in job.names.items()}
    while role := roles.get(f"{stem}.mp4".lower()):  # it must not be offered in the place of the user's own file
        stem += {"source": "-dubbed", "continue_from": "-retake"}.get(role, "-talking")
    return f"{stem}-{job.takes.index(job.id) + 1}" if len(job.takes) > 1 else stem


def _describe(service: Service, job: JobRecord, forecast: QueueForecast | None) -> Video:
    position, seconds_left = forecast or (None, None)
    expires_at = service.expires_at(job)
    error = JobError(code="generation_failed", message=job.error or "", param=http_param(job.error_field))
    return Video(
        id=job.id,
        model=job.model_name or service.profile.model,
        status=job.status,
        progress=100 if job.status == "completed" else min(99, int(100 * service.queue.progress(job))),
        created_at=int(job.created_at),
        completed_at=int(job.finished_at) if job.finished_at else None,
        expires_at=math.ceil(expires_at) if expires_at else None,
        error=error if job.error else None,
        prompt=job.settings.prompt,
        size=job.video_size,
        seconds=f"{job.video_length[1]:g}",
        seconds_estimated=job.needs_speech,
        has_video=job.status == "completed" or job.is_cut_short,
        settings=asdict(job.settings),
        requested_settings=asdict(job.requested) if job.requested else None,
        takes=job.takes or [job.id],
        idempotency_key=job.idempotency_key,
        text=job.text,
        live=job.live,
        files=job.names,
        filename=f"{_stem(job)}.mp4",
        notes=[*job.notes, WAITS_FOR_SESSION] if service.waits_for_session(job) else job.notes,
        windows=job.windows,
        windows_done=job.windows_done,
        queue_position=position,
        seconds_left=seconds_left and round(seconds_left, 1),
        run_seconds=job.finished_at and job.started_at and round(job.run_seconds, 2),
        stage_seconds={stage: round(took, 3) for stage, took in job.seconds.items()},
    )
