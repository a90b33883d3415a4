"""At start-up: bring a jobs folder to the current format, and recover the jobs that a crash or damage has hit."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import safetensors

from app.server.config import ServerConfig
from app.server.jobs.folder import JobFolder, JobFolders
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import JobRecord, ResumePoint
from app.server.jobs.session_video import finish_session
from app.server.jobs.store import JobStore
from bootstrap.restore.privacy import protect_workspace
from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings
from warmtalk.config.workspace import Workspace
from warmtalk.errors import UnavailableError
from warmtalk.request.files import FILES


def open_queue(
    paths: Workspace, serving: ServerConfig, on_finish: Callable[[JobRecord], None], on_note: Callable[[str], None]
) -> JobQueue:
    try:
        paths.jobs.mkdir(0o700, parents=True, exist_ok=True)
        for warning in protect_workspace(paths.root):
            on_note(warning)
        queue = JobQueue(JobStore(paths, on_note), JobFolders(paths), serving, on_finish)
        _recover(queue.store, queue.folders.root, on_note)
    except OSError as error:
        raise UnavailableError(
            f"{paths.jobs} cannot be written ({error.strerror}): choose another place with --workspace."
        ) from error
    for job in queue.store.unfinished():
        if job.live:
            finish_session(queue, job.id, "The server was killed.")
        elif job.status == "in_progress":
            queue.record_crash(job, "the server was killed")
    return queue


def _recover(store: JobStore, root: Path, on_note: Callable[[str], None]) -> None:
    folders = {path.name: JobFolder(path) for path in root.glob("video_*") if path.is_dir()}
    if store.format == 1:
        jobs = {job.id: _from_format_1(job, JobFolder(root / job.id)) for job in store.all()}
    else:  # a row without a folder is a deletion that was cut short
        jobs = {job.id: job for job in store.all() if job.id in folders}
    lost = {name: job for name, folder in folders.items() if (job := _lost_job(jobs.get(name), folder))}
    store.repair(list((jobs | lost).values()))
    if lost:
        on_note(
            f"{store.path} had lost {len(lost)} of its jobs. They have been recovered from their folders, "
            "and any that were unfinished start again."
        )


def _from_format_1(job: JobRecord, folder: JobFolder) -> JobRecord:
    """Format 1 has no checksums, so the windows that are on the disk now are taken on trust if they look whole."""
    ran = job.finished_at - job.started_at if job.finished_at and job.started_at else sum(job.seconds.values())
    job = replace(job, run_seconds=ran)
    if folder.path.is_dir():
        folder.write_record(job if job.finished else replace(job, windows_done=0, stream_bytes=0))
    if job.finished or not job.windows_done:
        return job
    with suppress(FileNotFoundError, safetensors.SafetensorError), folder.stream.open("rb") as stream:
        windows, window_state_checksum = stream.read(job.stream_bytes), None
        if job.windows_done < job.windows:
            safetensors.deserialize(window_state := folder.window_state(job.windows_done).read_bytes())
            window_state_checksum = zlib.crc32(window_state)
        if len(windows) == job.stream_bytes:
            point = ResumePoint(job.windows_done, job.stream_bytes, zlib.crc32(windows), window_state_checksum)
            return replace(job, resume_points=[point])
    return job


def _lost_job(row: JobRecord | None, folder: JobFolder) -> JobRecord | None:
    """The folder's own record, if the database has no row for it, or a row from before it ended."""
    if row and row.finished:
        return None
    if copy := folder.read_record():
        return replace(copy, id=folder.path.name) if row is None or copy.finished else None
    return None if row else _from_files_alone(folder)


def _from_files_alone(folder: JobFolder) -> JobRecord:
    """Enough of a record to list, download and delete a job."""
    size, frames = Size(16, 16), 0
    with suppress(av.FFmpegError, IndexError), av.open(str(folder.video)) as container:
        video = container.streams.video[0]
        size, frames = Size(video.width, video.height), video.frames
    modified = folder.path.stat().st_mtime
    job = JobRecord(
        id=folder.path.name,
        settings=Settings(size=str(size)).resolved(Profile(), size),
        names={role: role for role in FILES if folder.input(role).exists()},
        frames=frames,
        windows=1,
        windows_done=int(frames > 0),
        notes=["The job's record was lost with the queue's database, so the settings shown are not its own."],
        created_at=modified,
        finished_at=modified,
        status="completed" if frames else "failed",
        error=None if frames else "The job's record was lost with the queue's database: submit it again.",
    )
    with suppress(OSError):  # on a full disk, the video is served all the same
        folder.write_record(job)
    return job
