"""A live session's recording: its stream as it was sent, and at the end an ordinary video."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import av

from app.server.jobs.disk import DISK_ERRORS, describe_disk_error, file_checksum
from app.server.jobs.folder import JobFolder
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import JobRecord
from warmtalk.errors import GenerationError
from warmtalk.media.write.mp4 import cut_stream_to_mp4


def finish_session(queue: JobQueue, job_id: str, cause: str | None) -> None:
    """Its recording becomes the job's video. With none, the job is removed. `cause` is why it ended early."""
    if not (job := queue.store.get(job_id)) or job.finished:
        return
    notes = [*job.notes, f"The session ended early. {cause}"] if cause else job.notes
    try:
        recorded = assemble_recording(replace(job, notes=notes), queue.folders[job_id])
    except DISK_ERRORS as error:
        queue.finish(job_id, "failed", describe_disk_error(error))
        return
    if recorded:
        queue.finish(job_id, "completed", **recorded)
    else:
        with suppress(OSError):  # the next start of the server tries again
            queue.delete(job)


def assemble_recording(job: JobRecord, folder: JobFolder) -> dict[str, Any] | None:
    """Write the video, and return the fields of the record that follow from it. None if there is no whole window."""
    if not (folder.session_video.exists() and _trim_to_whole_fragments(folder.session_video)):
        return None
    notes = job.notes
    try:
        cut_stream_to_mp4(folder.session_video, folder.video)
    except (GenerationError, *DISK_ERRORS) as error:  # such as no room for a copy
        cause = error if isinstance(error, GenerationError) else describe_disk_error(error)
        notes = [*notes, f"The recording is kept as a fragmented MP4, in which some players cannot seek. {cause}"]
        folder.session_video.replace(folder.video)
    with av.open(f"file:{folder.video}") as container:
        frames = sum(bool(packet.size) for packet in container.demux(video=0))
    windows = -(-frames // job.settings.new_frames)
    checksums = job.checksums | {folder.video.name: file_checksum(folder.video)}
    return {"frames": frames, "windows": windows, "windows_done": windows, "checksums": checksums, "notes": notes}


def _trim_to_whole_fragments(path: Path) -> int:
    """A crash or a full disk may have cut the last one short. Returns the bytes that are left."""
    whole, position, size = 0, 0, path.stat().st_size
    with path.open("r+b") as file:
        while header := os.pread(file.fileno(), 8, position):
            length, kind = int.from_bytes(header[:4]), header[4:]
            if length < 8 or (position := position + length) > size:
                break
            if kind == b"mdat":
                whole = position
        return file.truncate(whole)
