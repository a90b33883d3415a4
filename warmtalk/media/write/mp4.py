"""The finished MP4: encoded on a thread of its own, and given its name only when whole and checked."""

from __future__ import annotations

import queue
import stat
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import av
import numpy as np
from numpy.typing import NDArray

from warmtalk.config.settings import FPS, Size
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.read.files import open_media
from warmtalk.media.read.recording import Recording
from warmtalk.media.write.encoder import Encoder
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.system.atomic import AtomicFile

_WAITING_WRITES = 2
_OTHER_FORMATS = (".avi", ".gif", ".mkv", ".webm")


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that a video could not be written to, before any work is spent on the video."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file.")
        with tempfile.TemporaryFile(dir=path.resolve().parent):
            pass
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} cannot be written: the folder {path.parent} does not exist.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is one of the inputs, and would be overwritten.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path} would be an MP4, whatever its name: end it in .mp4.")


class Mp4Writer:
    """A context in which exactly `frames` frames are written. Unless it ends well, the folder is left as it was."""

    def __init__(
        self,
        path: Path,
        size: Size,
        recordings: Sequence[Recording],
        frames: int,
        crf: int = 18,
        in_turn: bool = False,
        comment: str = "",
    ) -> None:
        check_output(path)
        self._path = path.resolve()
        self._size, self._frames, self._crf, self._comment = size, frames, crf, comment
        self._soundtrack = Soundtrack(recordings, frames, in_turn)
        self._written = 0
        self._queue: queue.SimpleQueue[NDArray[np.uint8] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_WAITING_WRITES)  # bounds the queue, yet the closing None never waits
        self._abandoned = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="warmtalk-encoder", daemon=True)

    def __enter__(self) -> Self:
        self._draft = AtomicFile(self._path)
        self._thread.start()
        return self

    def write(self, frames: NDArray[np.uint8]) -> None:
        """Queue a copy of [n, H, W, 3] frames. This waits only if the encoder has fallen behind."""
        if frames.dtype != np.uint8 or frames.shape[1:] != (self._size.height, self._size.width, 3):
            raise ValueError(f"frames must be uint8 RGB at {self._size}, not {frames.dtype} {frames.shape}.")
        if self._written + len(frames) > self._frames:
            raise self._failure(f"it was given more than its {self._frames} frames")
        self._raise_encoder_error()
        self._room.acquire()
        self._raise_encoder_error()
        self._queue.put(frames.copy())
        self._written += len(frames)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._finish()
        finally:
            try:
                self._abandoned.set()
                self._queue.put(None)
                self._thread.join()
            finally:
                self._draft.close()

    def _finish(self) -> None:
        self._raise_encoder_error()
        if self._written != self._frames:
            raise self._failure(f"it was given {self._written} of its {self._frames} frames")
        self._queue.put(None)
        self._thread.join()
        self._raise_encoder_error()
        try:
            self._check()
            self._draft.publish()
        except (InputError, OSError) as error:
            raise self._failure(error) from error

    def _run(self) -> None:
        # The movie counts time in samples, so that the edit list trims the encoder's padding exactly.
        options = {"movflags": "+faststart", "movie_timescale": str(self._soundtrack.rate)}
        try:
            with av.open(f"file:{self._draft.path}", "w", "mp4", container_options=options) as container:
                encoder = Encoder(container, self._size, self._soundtrack, self._crf, self._comment)
                while (frames := self._queue.get()) is not None and not self._abandoned.is_set():
                    self._room.release()
                    encoder.encode(frames)
                if not self._abandoned.is_set():
                    encoder.finish()
        except Exception as error:
            self._error = error
            self._room.release()

    def _check(self) -> None:
        with open_media(self._draft.path, "the encoded file", "an MP4") as container:
            video, audio = container.streams.video[0], container.streams.audio[0]
            frames = sum(bool(packet.size) and not packet.is_corrupt for packet in container.demux(video))
            picture, sound = (float((stream.duration or 0) * (stream.time_base or 0)) for stream in (video, audio))
        if frames != self._frames or abs(picture - frames / FPS) > 1e-3 or abs(sound - picture) > 1 / FPS + 1e-6:
            raise self._failure(
                f"it came out with {frames} of {self._frames} frames, {picture:.3f} s of picture "
                f"and {sound:.3f} s of sound"
            )

    def _raise_encoder_error(self) -> None:
        if self._error is not None:
            raise self._failure(self._error) from self._error

    def _failure(self, cause: Exception | str) -> GenerationError:
        reason = getattr(cause, "strerror", None) or str(cause) or repr(cause)
        return GenerationError(f"{self._path.name} could not be written: {reason.rstrip('.')}.")
