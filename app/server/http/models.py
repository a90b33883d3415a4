"""What the API answers with. The OpenAPI schema is derived from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.server.jobs.record import JobStatus
from app.server.status import Phase


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class JobError(_Model):
    code: str
    message: str
    """One sentence that names the cause."""
    param: str | None
    """The field at fault, if one is."""


class Error(JobError):
    type: Literal["invalid_request_error", "server_error"]


class ErrorResponse(_Model):
    error: Error


class Video(_Model):
    """A job, and the video that it makes."""

    id: str
    object: Literal["video"] = "video"
    model: str
    status: JobStatus
    progress: Annotated[int, Field(ge=0, le=100)]
    created_at: int
    """In Unix seconds, as the next two are."""
    completed_at: int | None
    """Set however the job ended."""
    expires_at: int | None
    error: JobError | None
    prompt: str
    size: str
    """The video's WIDTHxHEIGHT."""
    seconds: str
    """The whole video's length."""
    seconds_estimated: bool
    """True until a text has been spoken."""
    has_video: bool
    """Whether there is one to download: the whole, or the windows that a cancelled job had made."""
    settings: dict[str, Any]
    """Every setting, as it was resolved."""
    requested_settings: dict[str, Any] | None
    """Every setting, as it was sent."""
    takes: list[str]
    """The ids of all the jobs that its request queued, in order."""
    idempotency_key: str | None
    text: str | None
    live: bool
    """A live session, or its recording."""
    files: dict[str, str]
    """The inputs' names."""
    filename: str
    notes: list[str]
    """Sentences for the user."""
    windows: int
    windows_done: int
    queue_position: int | None
    """From 1, while it is queued."""
    seconds_left: float | None
    """Until it completes, its wait included."""
    run_seconds: float | None
    stage_seconds: dict[str, float]


class VideoList(_Model):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    """The `after` of the next page."""
    has_more: bool


class DeletedVideo(_Model):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: Literal[True] = True


class CancelledVideo(Video):
    """An unfinished job that was to be deleted, and has been cancelled."""

    deleted: Literal[False] = False


class Health(_Model):
    status: Literal["ok"] = "ok"
    phase: Phase


class Readiness(_Model):
    ready: bool
    phase: Phase


class Speech(_Model):
    """The profile's `speech:` section, without its paths and its address."""

    engine: Literal["piper", "server"]
    voice: str | None
    voices: list[str]
    model: str | None


class Status(_Model):
    model_config = ConfigDict(extra="allow")

    phase: Phase
    detail: str
    """What a server that is not ready is doing."""
    fraction: float | None
    steps: list[dict[str, Any]]
    """Of the restore."""
    work: list[dict[str, Any]]
    """The progress of the restore's running step."""
    device: str | None
    """The GPU, the backend and the attention."""
    workers: int
    notes: list[str]
    """The server's warnings."""
    model: dict[str, Any]
    """As its videos record it."""
    stand_in: bool
    """Whether every video is coloured noise."""
    sizes: list[str]
    """Those that are warm."""
    voices: list[str]
    """Those that a request may choose. The first is the default."""
    speech: Speech
    limits: dict[str, int | float]
    unfinished: int
    room: int
    """How many more jobs the queue takes."""
    live_slots: int
    """How many more live sessions could start now."""
    two_speakers: bool
    proof_video: str | None
