"""All that passes between the queue's side and a worker. Only an order's input files are named by path."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from warmtalk.config.settings import ResolvedSettings
from warmtalk.errors import GenerationError


@dataclass(frozen=True)
class WorkRequest:
    settings: ResolvedSettings
    files: dict[str, Path]  # "source", "audio", and perhaps "second_audio"
    names: dict[str, str]  # what the user calls them
    carry: bytes | None = None  # to resume: that of the last piece that was kept


@dataclass(frozen=True)
class EncodedWindow:
    """A finished window."""

    index: int
    fragment: bytes  # the stream's next bytes
    carry: bytes | None  # None after the last window
    seconds: dict[str, float]  # by stage


@dataclass(frozen=True)
class WorkerProgress:
    fraction: float  # of the job, or of the part of the start-up that is named
    label: str = ""


@dataclass(frozen=True)
class Notice:
    """A warning of the library's, for the user."""

    text: str


@dataclass(frozen=True)
class Memory:
    """Bytes of the GPU's memory."""

    reserved: int
    peak: int
    total: int


@dataclass(frozen=True)
class Ready:
    device: str  # the GPU, the backend and the attention
    timings: list[tuple[ResolvedSettings, dict[str, float]]]  # a warm window's seconds by stage, at each size


Report = EncodedWindow | WorkerProgress | Notice | Memory
Emit = Callable[[Report], None]
Make = Callable[[WorkRequest, Emit, Callable[[], bool]], None]  # as `Worker.make`


class SpentWorkerError(GenerationError):
    """A job's failure that has also cost the worker its models, so that it must be replaced."""


class WorkerDiedError(Exception):
    """The worker is gone, for the reason given. Its job may well succeed on the next."""


class Worker(Protocol):
    """What makes windows. It is used from one thread, except for `kill`."""

    def start(self, emit: Emit) -> Ready:
        """Load and warm. Raises `WorkerDiedError`, or a `WarmtalkError` if trying again would not help."""

    def alive(self) -> bool: ...

    def make(self, order: WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> None:
        """Emit the order's pieces in turn, until the last or until `stopped()`. Raises as `start` does."""

    def kill(self) -> None: ...
