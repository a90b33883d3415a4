"""Responses with a job's files, which may be deleted, damaged or regenerated while they are being sent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import BinaryIO

from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from app.server.http.errors import error_response
from app.server.jobs.folder import read_fragment
from app.server.jobs.record import ResumePoint
from app.server.jobs.store import JobStore

STREAM_POLL_SECONDS = 0.1


class DeletableFileResponse(FileResponse):
    """Starlette opens the file before it sends anything, so a deletion means either 404 or the whole file."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except RuntimeError as error:
            if not isinstance(error.__context__, FileNotFoundError):
                raise
            await error_response(404, "The file is no longer on the server's disk.")(scope, receive, send)


class _StreamInvalidError(Exception):
    pass


class GrowingVideoResponse(StreamingResponse):
    """A job's fragmented MP4. Each window is sent once it is stored, and only if its checksum is right."""

    def __init__(self, store: JobStore, job_id: str, file: BinaryIO) -> None:
        self._store, self._job_id, self._file = store, job_id, file
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # or nginx would hold windows back
        super().__init__(self._fragments(), media_type="video/mp4", headers=headers)

    async def stream_response(self, send: Send) -> None:
        # Without its last chunk the connection is cut, so no client can take what it has for the job's video.
        with self._file, suppress(_StreamInvalidError):
            await super().stream_response(send)

    async def _fragments(self) -> AsyncIterator[bytes]:
        sent: list[ResumePoint] = []
        while job := self._store.get(self._job_id):
            points = job.resume_points
            if points[: len(sent)] != sent[: len(points)]:  # the job has started again, with another model
                raise _StreamInvalidError
            if len(sent) < len(points) and (data := await run_in_threadpool(read_fragment, self._file, job, len(sent))):
                sent.append(points[len(sent)])
                yield data
            elif not job.finished:
                await asyncio.sleep(STREAM_POLL_SECONDS)
            elif job.status == "failed" or (job.status == "completed" and sent != points):
                raise _StreamInvalidError
            else:
                return
