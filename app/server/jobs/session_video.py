"""A live session's recording: its stream as it was sent, and at the end an ordinary video."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import av

from app.server.jobs.disk import DISK_ERRORS, describe_disk_error, file_checksum
from app.server.jobs.folder import JobFolder
from app.server.jobs.queue import JobQueue, JobRun
from app.server.jobs.record import JobRecord
from app.server.workers.messages import Report, SessionFrame, SessionReady, SessionWindow, WindowTimes
from warmtalk.config.settings import FPS
from warmtalk.errors import GenerationError
from warmtalk.media.write.frames import EncodedFrame, FrameRecorder
from warmtalk.media.write.mp4 import cut_stream_to_mp4


class SessionRecorder:
    """Keeps a running session's job up to date and, if it is to `record`, appends the video that was sent."""

    def __init__(self, queue: JobQueue, run: JobRun, sample_rate: int, comment: str, record: bool) -> None:
        self._queue, self._run, self._record = queue, run, record
        self._muxer = FrameRecorder(run.job.settings.video_size, sample_rate, comment)
        self._unwritten: list[EncodedFrame] = []
        self._frames, self._seconds = 0, dict[str, float]()

    def add(self, report: Report) -> None:
        match report:
            case SessionReady():
                self._queue.begin(self._run)
            case WindowTimes(seconds):
                self._seconds |= {stage: self._seconds.get(stage, 0) + took for stage, took in seconds.items()}
            case SessionWindow(fragment, frames):
                self._append(fragment, frames)
            case SessionFrame(encoded=frame):
                self._unwritten.append(frame)
                if len(self._unwritten) == FPS:  # so a server that is killed loses at most a second
                    self._write_frames(last=False)

    def close(self) -> None:
        self._write_frames(last=True)

    def _write_frames(self, last: bool) -> None:
        frames, self._unwritten = self._unwritten, []
        self._append(self._muxer.record(frames, last) if self._record else b"", len(frames))

    def _append(self, fragment: bytes, frames: int) -> None:
        if self._record and fragment:
            with self._queue.folders[self._run.job.id].session_video.open("ab") as session_video:
                session_video.write(fragment)
        if frames:
            self._frames += frames
            windows = math.ceil(self._frames / self._run.job.settings.new_frames)
            counts = {"frames": self._frames, "windows": windows, "windows_done": windows}
            self._queue.update(self._run, **counts, seconds=dict(self._seconds))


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
    windows = math.ceil(frames / job.settings.new_frames)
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
