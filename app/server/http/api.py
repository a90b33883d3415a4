"""The HTTP API, in the shape of OpenAI's Videos API."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from anyio import from_thread, to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from app.server.http.downloads import DeletableFileResponse, GrowingVideoResponse
from app.server.http.errors import http_param
from app.server.http.uploads import UploadForm
from app.server.jobs.estimates import QueueForecast
from app.server.jobs.intake import SPOKEN_TEXT
from app.server.jobs.record import UNFINISHED, JobRecord, JobStatus
from app.server.service import Service
from warmtalk.config.settings import FPS, parse_settings

Variant = Literal["video", "thumbnail", "source", "audio", "second_audio"]

router = APIRouter()


async def _service(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]


def _found(job: JobRecord | None) -> JobRecord:
    if job is None:
        raise HTTPException(404, "There is no such video: it may have been deleted, or have expired.")
    return job


async def _job(service: ServiceDep, video_id: str) -> JobRecord:
    return _found(service.queue.store.get(video_id))


JobDep = Annotated[JobRecord, Depends(_job)]


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(service: ServiceDep) -> dict[str, str]:
    return {"status": "ok", "phase": service.status.phase}


@router.api_route("/ready", methods=["GET", "HEAD"])
async def ready(service: ServiceDep) -> Response:
    phase = service.status.phase
    return JSONResponse({"ready": phase == "ready", "phase": phase}, 200 if phase == "ready" else 503)


@router.get("/metrics")
def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status")
def status(service: ServiceDep) -> dict[str, Any]:
    profile = service.profile
    return service.status.as_json() | {
        "stand_in": profile.tiny or profile.stand_in,
        "sizes": [str(size) for size in profile.default_sizes],
        "limits": vars(profile.limits),
        "unfinished": len(service.queue.store.unfinished()),
        "two_speakers": service.takes_two_speakers(),
        "proof_video": "v1/proof" if profile.paths.proof_video.is_file() else None,
    }


@router.api_route("/v1/proof", methods=["GET", "HEAD"])
def proof(service: ServiceDep) -> Response:
    if not (video := service.profile.paths.proof_video).is_file():
        raise HTTPException(404, "There is no proof's video: `warmtalk restore` makes it.")
    return DeletableFileResponse(video, filename="proof.mp4", content_disposition_type="inline")


@router.post("/v1/videos")
async def create(service: ServiceDep, request: Request) -> dict[str, Any]:
    in_thread = partial(to_thread.run_sync, limiter=request.app.state.submission_threads)
    incoming = await in_thread(service.queue.incoming)
    try:
        form = UploadForm(Path(incoming.name), service.profile.limits.upload_gb * 1e9)
        await form.receive(request)
        fields = form.fields
        fields.pop("model", None)  # OpenAI's clients send this and `seconds`
        notes = ("seconds is not used: the video is as long as its audio.",) if fields.pop("seconds", "") else ()
        text, client_left = fields.pop("text", ""), partial(from_thread.run, request.is_disconnected)
        job = await in_thread(service.submit, form.folder, form.names, parse_settings(fields), text, notes, client_left)
    finally:
        incoming.cleanup()
    return await in_thread(retrieve, service, job.id)


@router.get("/v1/videos")
def list_videos(
    service: ServiceDep,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
    status: Literal[JobStatus, "unfinished"] | None = None,
) -> dict[str, Any]:
    jobs = service.queue.store.all()
    forecasts = service.forecast(jobs)
    wanted = UNFINISHED if status == "unfinished" else (status,)
    jobs = [job for job in (reversed(jobs) if order == "desc" else jobs) if not status or job.status in wanted]
    if after:
        jobs = service.queue.store.after(after, jobs, newest_first=order == "desc")
    data = [_video_json(service, job, forecasts.get(job.id)) for job in jobs[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(jobs) > limit}


@router.get("/v1/videos/{video_id}")
def retrieve(service: ServiceDep, video_id: str) -> dict[str, Any]:
    jobs = service.queue.store.all()  # one snapshot, so that the job's status and its place agree
    job = _found(next((job for job in reversed(jobs) if job.id == video_id), None))
    return _video_json(service, job, None if job.finished else service.forecast(jobs)[job.id])


@router.post("/v1/videos/{video_id}/cancel")
def cancel(service: ServiceDep, job: JobDep) -> dict[str, Any]:
    service.queue.finish(job.id, "cancelled")
    return retrieve(service, job.id)


@router.delete("/v1/videos/{video_id}")
def delete(service: ServiceDep, job: JobDep) -> dict[str, Any]:
    """Cancels an unfinished job, and removes a finished one."""
    if not job.finished:
        return cancel(service, job) | {"deleted": False}
    service.queue.delete(job)
    return {"id": job.id, "object": "video.deleted", "deleted": True}


@router.api_route("/v1/videos/{video_id}/content", methods=["GET", "HEAD"])
def content(service: ServiceDep, job: JobDep, variant: Variant = "video") -> Response:
    folder = service.queue.folder(job.id)
    if variant == "video" and job.status != "completed":
        raise HTTPException(409, f"There is no video to download: the job is {job.status}. {job.error or ''}".strip())
    if variant in ("video", "thumbnail"):
        path = folder.video if variant == "video" else folder.thumbnail
        response = DeletableFileResponse(path, filename=_stem(job) + path.suffix, content_disposition_type="inline")
    elif name := job.names.get(variant):
        path, name = folder.input(variant), "speech.wav" if name == SPOKEN_TEXT else name
        # Never a type that a browser would render, whatever the user called the file.
        response = DeletableFileResponse(path, filename=name, media_type="application/octet-stream")
    else:
        raise HTTPException(404, f"The job has no {variant}.")
    if not folder.is_intact(job, path) and path.exists():
        raise HTTPException(410, f"The job's {path.name} has been damaged on the server's disk: submit it again.")
    return response


@router.get("/v1/videos/{video_id}/stream")
def stream(service: ServiceDep, job: JobDep) -> Response:
    """A fragmented MP4 that grows by a window at a time. For a completed job, the whole file."""
    try:
        file = service.queue.folder(job.id).stream.open("rb", buffering=0)
    except FileNotFoundError:
        return content(service, _found(service.queue.store.get(job.id)))
    return GrowingVideoResponse(service.queue.store, job.id, file)


def _stem(job: JobRecord) -> str:
    """What a job's downloads are called: its picture's name."""
    return PurePosixPath(job.names.get("source", "")).stem.strip(". ") or job.id


def _video_json(service: Service, job: JobRecord, forecast: QueueForecast | None) -> dict[str, Any]:
    position, seconds_left = forecast or (None, None)
    expires_at = service.queue.expires_at(job)
    return {
        "id": job.id,
        "object": "video",
        "model": "infinitetalk",
        "status": job.status,
        "progress": 100 if job.status == "completed" else min(99, int(100 * service.queue.progress(job))),
        "created_at": int(job.created_at),
        "completed_at": job.finished_at and int(job.finished_at),
        "expires_at": expires_at and math.ceil(expires_at),
        "error": job.error
        and {"code": "generation_failed", "message": job.error, "param": http_param(job.error_field)},
        "prompt": job.settings.prompt,
        "size": job.settings.size,
        "seconds": f"{job.frames / FPS:g}",
        # The rest extends OpenAI's object.
        "seconds_estimated": job.needs_speech,
        "settings": asdict(job.settings),
        "requested_settings": job.requested and asdict(job.requested),
        "text": job.text,
        "files": job.names,
        "filename": f"{_stem(job)}.mp4",
        "notes": job.notes,
        "windows": job.windows,
        "windows_done": job.windows_done,
        "queue_position": position,
        "seconds_left": seconds_left and round(seconds_left, 1),
        "run_seconds": job.finished_at and job.started_at and round(job.run_seconds, 2),
        "stage_seconds": {stage: round(took, 3) for stage, took in job.seconds.items()},
    }
