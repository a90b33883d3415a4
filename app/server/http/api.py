"""The HTTP API, in the shape of OpenAI's Videos API."""

import asyncio
import math
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from app.server.http.uploads import Form
from app.server.jobs.store import JobRecord
from app.server.service import Outlook, Service
from warmtalk.config.settings import FPS, parse_settings

STREAM_SECONDS = 0.1  # between looks for a new window

router = APIRouter()


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


def _job(service: TheService, video_id: str) -> JobRecord:
    if (job := service.queue.store.get(video_id)) is None:
        raise HTTPException(404, "There is no such video: it may have been deleted, or have expired.")
    return job


TheJob = Annotated[JobRecord, Depends(_job)]


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(service: TheService) -> dict[str, str]:
    return {"status": "ok", "phase": service.status.phase}


@router.api_route("/ready", methods=["GET", "HEAD"])
async def ready(service: TheService) -> Response:
    phase = service.status.phase
    return JSONResponse({"ready": phase == "ready", "phase": phase}, 200 if phase == "ready" else 503)


@router.get("/metrics")
def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status")
def status(service: TheService) -> dict[str, Any]:
    profile = service.profile
    return service.status.as_json() | {
        "stand_in": profile.tiny or profile.stand_in,
        "sizes": [str(size) for size in profile.default_sizes],
        "limits": vars(profile.limits),
        "unfinished": len(service.queue.store.unfinished()),
    }


@router.post("/v1/videos")
async def create(service: TheService, request: Request) -> dict[str, Any]:
    with await run_in_threadpool(service.queue.incoming) as folder:
        form = Form(Path(folder), service.profile.limits.upload_gb * 1e9)
        await form.receive(request)
        fields = form.fields
        fields.pop("model", None)  # OpenAI's clients send this and the next
        notes = ("seconds is not used: the video is as long as its audio.",) if fields.pop("seconds", "") else ()
        text = fields.pop("text", "")
        job = await run_in_threadpool(service.submit, Path(folder), form.names, parse_settings(fields), text, notes)
    return await run_in_threadpool(retrieve, service, job.id)


@router.get("/v1/videos")
def list_videos(
    service: TheService,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> dict[str, Any]:
    with service.queue.store.snapshot():
        jobs, outlook = service.queue.store.page(limit + 1, after, order == "desc"), service.outlook()
    data = [_video(service, job, outlook) for job in jobs[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(jobs) > limit}


@router.get("/v1/videos/{video_id}")
def retrieve(service: TheService, video_id: str) -> dict[str, Any]:
    with service.queue.store.snapshot():
        job = _job(service, video_id)
        outlook = {} if job.finished else service.outlook()
    return _video(service, job, outlook)


@router.post("/v1/videos/{video_id}/cancel")
def cancel(service: TheService, job: TheJob) -> dict[str, Any]:
    service.queue.finish(job.id, "cancelled")
    return retrieve(service, job.id)


@router.delete("/v1/videos/{video_id}")
def delete(service: TheService, job: TheJob) -> dict[str, Any]:
    """Cancels a job that has not finished, and removes one that has."""
    if not job.finished:
        return cancel(service, job) | {"deleted": False}
    service.queue.delete(job)
    return {"id": job.id, "object": "video.deleted", "deleted": True}


@router.api_route("/v1/videos/{video_id}/content", methods=["GET", "HEAD"])
def content(service: TheService, job: TheJob, variant: Literal["video", "thumbnail"] = "video") -> Response:
    folder = service.queue.folder(job.id)
    if variant == "video" and job.status != "completed":
        raise HTTPException(409, f"There is no video to download: the job is {job.status}. {job.error or ''}".strip())
    path = folder.video if variant == "video" else folder.thumbnail
    if not path.is_file():
        raise HTTPException(404, f"The job's {path.name} is no longer on the server's disk.")
    return FileResponse(path, filename=job.id + path.suffix, content_disposition_type="inline")


@router.get("/v1/videos/{video_id}/stream")
def stream(service: TheService, job: TheJob) -> Response:
    """A fragmented MP4 that grows by a window at a time. For a completed job, the whole file."""
    try:
        file = service.queue.folder(job.id).stream.open("rb", buffering=0)
    except FileNotFoundError:
        return content(service, _job(service, job.id))
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # or nginx would hold windows back
    return StreamingResponse(_growing(service, job.id, file), media_type="video/mp4", headers=headers)


async def _growing(service: Service, job_id: str, file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while job := await run_in_threadpool(service.queue.store.get, job_id):
            while chunk := await run_in_threadpool(file.read, min(job.stream_bytes - file.tell(), 2**20)):
                yield chunk
            if job.finished:
                return
            await asyncio.sleep(STREAM_SECONDS)


def _video(service: Service, job: JobRecord, outlook: Outlook) -> dict[str, Any]:
    place, seconds_left = (None, None) if job.finished else outlook[job.id]
    expires_at = service.queue.expires_at(job)
    return {
        "id": job.id,
        "object": "video",
        "model": "infinitetalk",
        "status": job.status,
        "progress": 100 if job.status == "completed" else min(99, int(100 * service.fraction(job))),
        "created_at": int(job.created_at),
        "completed_at": job.finished_at and int(job.finished_at),
        "expires_at": expires_at and math.ceil(expires_at),
        "error": job.error and {"code": "generation_failed", "message": job.error},
        "prompt": job.settings.prompt,
        "size": job.settings.size,
        "seconds": f"{job.frames / FPS:g}",
        # The rest is ours.
        "settings": asdict(job.settings),
        "files": job.names,
        "notes": job.notes,
        "windows": job.windows,
        "windows_done": job.windows_done,
        "queue_position": place,
        "seconds_left": seconds_left and round(seconds_left, 1),
        "run_seconds": job.finished_at and job.started_at and round(job.finished_at - job.started_at, 2),
        "stage_seconds": {stage: round(took, 3) for stage, took in job.seconds.items()},
    }
