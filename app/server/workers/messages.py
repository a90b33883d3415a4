"""All that passes between the queue and a worker. Only a request's input files are named by path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from warmtalk.config.residency import MemoryBudget
from warmtalk.config.settings import ResolvedSettings
from warmtalk.errors import WarmtalkError
from warmtalk.media.utterances import SpeechEvent
from warmtalk.media.write.frames import EncodedFrame
from warmtalk.request.request import Request

MODEL_NAME = "the model"  # the key of a `ModelReport` that the API shows

SessionFormat = Literal["mp4", "frames"]


@dataclass(frozen=True)
class RenderTask:
    request: Request  # with any text spoken
    settings: ResolvedSettings  # the request's, as they were resolved when it was queued
    hashes: dict[str, str] | None = None  # of the inputs, for the video's own record
    window_state: bytes | None = None  # to resume: that of the last stored window
    model: dict[str, str] | None = None  # what generated the stored windows, if that is known


@dataclass(frozen=True)
class SessionRequest:
    """Starts a live session. Its commands follow, and always a `CancelRequest` after the last."""

    settings: ResolvedSettings
    picture: bytes
    sample_rate: int
    idle: bool
    format: SessionFormat = "mp4"


@dataclass(frozen=True)
class Interrupt:
    unfed_utterances: int = 0  # that it dropped before they reached the worker, which numbers them all


Command = bytes | Literal["utterance", "flush", "end"] | Interrupt  # the bytes are speech; "utterance" begins one


class Commands(Protocol):
    def __iter__(self) -> Iterator[Command]:
        """Waits for each command, until another thread calls `close`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class CancelRequest:
    pass


@dataclass(frozen=True)
class Heartbeat:
    """The process is not frozen. It says nothing about progress."""


@dataclass(frozen=True)
class WorkerReady:
    device: str  # the GPU, the backend and the attention
    timings: list[tuple[ResolvedSettings, dict[str, float]]]  # a warm window's seconds by stage, at each size
    budget: MemoryBudget | None = None


@dataclass(frozen=True)
class ModelReport:
    """Precedes a request's windows. If there are `changes` since the stored windows, these start from the first."""

    model: dict[str, str]
    changes: list[str]


@dataclass(frozen=True)
class EncodedWindow:
    index: int
    fragment: bytes  # the stream's next bytes
    window_state: bytes | None  # None after the last window
    seconds: dict[str, float]  # by stage


@dataclass(frozen=True)
class SessionReady:
    """The picture has been encoded."""


@dataclass(frozen=True)
class SessionWindow:
    fragment: bytes
    frames: int = 0  # none in the fragment that ends the sound
    speech_seconds: float = 0  # of the client's speech, up to this window's end
    seconds: float = 0  # to make it
    late: bool = False
    audible: bool = False


@dataclass(frozen=True)
class SessionFrame:
    index: int
    encoded: EncodedFrame
    speech_samples: int
    late: bool
    audible: bool


@dataclass(frozen=True)
class WindowTimes:
    seconds: dict[str, float]  # by stage, of one of a session's windows


@dataclass(frozen=True)
class WorkerProgress:
    fraction: float  # of the job, or of the part of the start-up that `label` names
    label: str = ""


@dataclass(frozen=True)
class WorkerWarning:
    text: str


@dataclass(frozen=True)
class MemoryReport:
    """Bytes of GPU memory."""

    reserved: int
    peak: int
    total: int


@dataclass(frozen=True)
class RequestEnded:
    error: WarmtalkError | None
    models_lost: bool  # so that the worker must be replaced


SessionReport = SessionReady | SessionWindow | SessionFrame | SpeechEvent | WindowTimes
Report = ModelReport | EncodedWindow | SessionReport | WorkerProgress | WorkerWarning | MemoryReport
Emit = Callable[[Report], None]
# Emits a request's windows in turn, until the last or until the third argument returns True.
# Raises `WorkerDiedError`, or a `WarmtalkError` if another attempt would not help.
Render = Callable[[RenderTask, Emit, Callable[[], bool]], None]
# The same for a live session, whose commands it passes on, and closes at the end.
RunSession = Callable[[SessionRequest, Emit, Callable[[], bool], Commands], None]


class WorkerDiedError(Exception):
    """The worker is gone, and the message is a clause that says why. Its job may well succeed on the next."""


def forward_passes(settings: ResolvedSettings) -> int:
    """For each window."""
    return settings.steps * (1 + (settings.text_guidance != 1) + (settings.audio_guidance != 1))
