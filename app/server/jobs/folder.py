"""One job's files. We choose every name here; none comes from a user."""

import os
from dataclasses import dataclass
from pathlib import Path

from app.server.jobs.store import JobRecord
from app.server.workers.messages import EncodedWindow, WorkRequest


@dataclass(frozen=True)
class JobFolder:
    """Beside these, each input lies under its role: source, audio, second_audio."""

    path: Path

    @property
    def thumbnail(self) -> Path:
        return self.path / "thumbnail.jpg"

    @property
    def stream(self) -> Path:
        """The windows so far, until the job has finished."""
        return self.path / "stream.mp4"

    @property
    def video(self) -> Path:
        return self.path / "video.mp4"

    def order(self, job: JobRecord) -> WorkRequest:
        carry = self._carry(job.windows_done).read_bytes() if job.windows_done else None
        return WorkRequest(job.settings, {role: self.path / role for role in job.names}, job.names, carry)

    def keep(self, piece: EncodedWindow, at: int) -> None:
        """Put a window on the disk, without harm to what the job's row vouches for until it is updated."""
        with self.stream.open("r+b") as stream:
            stream.truncate(at)
            stream.seek(at)
            stream.write(piece.fragment)
        if piece.carry:
            self._carry(piece.index + 1).write_bytes(piece.carry)
            sync(self._carry(piece.index + 1), self.path)
        sync(self.stream)
        self._carry(piece.index - 1).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove what only an unfinished job needs. Whoever is reading the stream can read on."""
        for path in (self.stream, *self.path.glob("carry-*")):
            path.unlink(missing_ok=True)

    def _carry(self, windows_done: int) -> Path:
        return self.path / f"carry-{windows_done}.safetensors"


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # not every file system can sync a folder
                raise
        finally:
            os.close(descriptor)
