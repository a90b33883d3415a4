"""Jobs' folders: the files in one, and how they are added and removed. No name here comes from a user."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from app.server.jobs.disk import file_checksum
from app.server.jobs.record import JobRecord, ResumePoint
from app.server.workers.messages import EncodedWindow, RenderTask
from warmtalk.config.workspace import Workspace
from warmtalk.dubbing.track import FaceTrack
from warmtalk.errors import GenerationError
from warmtalk.media.write.mp4 import cut_stream_to_mp4
from warmtalk.request.request import Request
from warmtalk.system.atomic import fsync, write_atomically
from warmtalk.system.private import make_private


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.thumbnail = path / "thumbnail.jpg"
        self.stream = path / "stream.mp4"  # the windows so far, until they are made into the video
        self.session_video = path / "recording.mp4"  # a live session's windows so far. It has no `stream`
        self.video = path / "video.mp4"
        self.track = path / "track.npz"  # a dub's shots and faces, as they were found when it was queued

    def input(self, role: str) -> Path:
        return self.path / role

    def window_state(self, windows_done: int) -> Path:
        return self.path / f"carry-{windows_done}.safetensors"

    def write_record(self, job: JobRecord) -> None:
        """A copy of the job as it was submitted or as it ended, from which a lost database is rebuilt."""
        try:
            write_atomically(self.path / "job.json", job.to_json())
        finally:
            make_private(self.path)  # the inputs are there by now, and at the end the video

    def read_record(self) -> JobRecord | None:
        with suppress(FileNotFoundError):
            return JobRecord.from_json((self.path / "job.json").read_bytes())
        return None

    def is_intact(self, job: JobRecord, file: Path) -> bool:
        """For an input or the video. A job from format 1 has no checksums."""
        return file.name not in job.checksums or file_checksum(file) == job.checksums[file.name]

    def request(self, job: JobRecord) -> Request:
        files = {role: self.input(role) for role in job.names}
        request = Request(files, job.text or "", job.requested or job.settings, job.names, spoken=not job.needs_speech)
        if not job.dub:
            return request
        if not self.is_intact(job, self.track):
            raise GenerationError("The job's face track has been damaged or removed: submit the job again.")
        return replace(request, track=FaceTrack.from_bytes(self.track.read_bytes()))

    def render_task(self, job: JobRecord) -> RenderTask:
        if not job.windows_done:
            return RenderTask(self.request(job), job.settings, job.hashes)
        window_state = self.window_state(job.windows_done).read_bytes()
        return RenderTask(self.request(job), job.settings, job.hashes, window_state, job.model)

    def write_window(self, window: EncodedWindow, offset: int) -> ResumePoint:
        """Touches nothing before `offset`, so the job's earlier points survive a crash in here."""
        with self.stream.open("ab") as stream:
            stream.truncate(offset)
            stream.write(window.fragment)
        if window.window_state:
            self.window_state(window.index + 1).touch(0o600)
            self.window_state(window.index + 1).write_bytes(window.window_state)
            fsync(self.window_state(window.index + 1), self.path)
        fsync(self.stream)
        window_state_checksum = zlib.crc32(window.window_state) if window.window_state else None
        stream_bytes = offset + len(window.fragment)
        return ResumePoint(window.index + 1, stream_bytes, zlib.crc32(window.fragment), window_state_checksum)

    def intact_points(self, job: JobRecord) -> list[ResumePoint]:
        """The job's resume points, up to the last one from which it can continue."""
        points: list[ResumePoint] = []
        with suppress(FileNotFoundError), self.stream.open("rb") as stream:
            while len(points) < len(job.resume_points) and read_fragment(stream, job, len(points)):
                points.append(job.resume_points[len(points)])
        while points and file_checksum(self.window_state(points[-1].windows_done)) != points[-1].window_state_checksum:
            points.pop()
        return points

    def write_cut_video(self, job: JobRecord) -> int:
        """The video of a job that was cut short, up to its first damaged window. Returns how many windows that is."""
        if not self.stream.exists():
            return 0
        windows = 0
        with self.stream.open("rb") as stream, tempfile.NamedTemporaryFile(dir=self.path) as intact:
            for index, point in enumerate(job.resume_points):
                if not (fragment := read_fragment(stream, job, index)):
                    break
                intact.write(fragment)
                windows = point.windows_done
            intact.flush()
            if windows:
                cut_stream_to_mp4(Path(intact.name), self.video, job.subtitles)
        return windows

    def remove_partial_files(self, job: JobRecord) -> None:
        """Whoever has the stream open can still read it to its end."""
        for path in (self.session_video, *self.path.glob("carry-*")):
            path.unlink(missing_ok=True)
        if not job.is_cut_short or self.video.name in job.checksums:
            self.stream.unlink(missing_ok=True)


class JobFolders:
    """A crash leaves all of a request's jobs, or none."""

    def __init__(self, paths: Workspace) -> None:
        """Only for the server that holds the database's lock."""
        self.root = paths.jobs.absolute()
        self.scratch = paths.job_scratch.absolute()  # uploads on their way in, and deleted jobs on their way out
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(0o700, exist_ok=True)
        for arriving in self.root.glob("arriving-*"):
            self._unpack(arriving)

    def __getitem__(self, job_id: str) -> JobFolder:
        return JobFolder(self.root / job_id)

    def incoming(self) -> tempfile.TemporaryDirectory[str]:
        """A folder in which to gather a job's files. It is removed unless they are added."""
        return tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True)

    def add(self, folders: Mapping[str, Path]) -> None:
        """By job. One rename takes them all out of `scratch`, and after it the next start would do the rest."""
        with self.incoming() as request:
            for job_id, files in folders.items():
                files.rename(Path(request, job_id))
            fsync(Path(request))
            arriving = Path(request).rename(self.root / f"arriving-{min(folders)}")
        try:
            fsync(self.root)
            self._unpack(arriving)
        except OSError:
            shutil.rmtree(arriving, ignore_errors=True)
            raise

    def remove(self, job_id: str) -> None:
        """Raises if any of its files stays."""
        with suppress(OSError):  # moved to where no late window can be written into it
            self[job_id].path.rename(self.scratch / job_id)
        for folder in (self[job_id].path, self.scratch / job_id):
            shutil.rmtree(folder, ignore_errors=True)  # another thread may be removing files too
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def _unpack(self, arriving: Path) -> None:
        for folder in list(arriving.iterdir()):
            folder.rename(self.root / folder.name)
        arriving.rmdir()


def read_fragment(stream: BinaryIO, job: JobRecord, index: int) -> bytes | None:
    """The bytes that lead to the job's resume point `index`, or None if they are damaged."""
    start, point = job.resume_points[index - 1].stream_bytes if index else 0, job.resume_points[index]
    fragment = os.pread(stream.fileno(), point.stream_bytes - start, start)
    return fragment if zlib.crc32(fragment) == point.stream_checksum else None
