"""A job as it is stored. The names of the fields are JSON keys on users' disks: never rename one."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from app.server.workers.messages import MODEL_NAME
from warmtalk.config.models import INFINITETALK
from warmtalk.config.script import Cue
from warmtalk.config.settings import FPS, ResolvedSettings, Settings
from warmtalk.config.windows import computed_frames, plan_windows
from warmtalk.request.request import spoken_roles

JobStatus = Literal["queued", "in_progress", "completed", "failed", "cancelled"]
UNFINISHED = ("queued", "in_progress")


class ResumePoint(NamedTuple):
    """The state of a job's files after a window. It is stored as a list, so the order of the fields is fixed."""

    windows_done: int
    stream_bytes: int
    stream_checksum: int  # of the bytes since the previous point
    window_state_checksum: int | None  # None after the last window


class DubVideo(NamedTuple):
    """What a dub's video takes from its source."""

    size: str
    frames: int  # a record's own `frames` are the model's, at 25 a second
    seconds: float
    computed_frames: int = 0  # a shot that passes through adds none


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: str
    settings: ResolvedSettings
    names: dict[str, str]  # the user's name for each input file, by role
    frames: int  # this and `windows` are estimates while `needs_speech`
    windows: int
    notes: list[str]
    created_at: float
    status: JobStatus = "queued"
    started_at: float | None = None
    finished_at: float | None = None
    error: str | None = None
    windows_done: int = 0
    stream_bytes: int = 0  # of those windows; anything after them in the file is an unfinished write
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    deaths: int = 0  # crashes of a worker or the server while it ran
    deaths_here: int = 0  # of those, since its last finished window

    # Since format 2.
    requested: Settings | None = None  # before the preset and the profile filled them in
    text: str | None = None
    live: bool = False  # a live session, or its recording
    error_field: str | None = None
    run_seconds: float = 0  # on a worker, without the time between a crash and the resumption
    model: dict[str, str] | None = None  # what generated its windows; before the first, only the model's name
    checksums: dict[str, int | None] = field(default_factory=dict)  # of the inputs and the video, by file name
    resume_points: list[ResumePoint] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)  # of the inputs, as the video records them
    kept_frames: int = 0  # of the video that it continues
    takes: list[str] = field(default_factory=list)  # the ids of all the jobs of its request
    idempotency_key: str | None = None  # of its request
    webhook_due: bool = False  # it has ended, and the webhook has yet to be told
    dub: DubVideo | None = None  # with region face
    subtitles: list[Cue] = field(default_factory=list)  # for its video, once its text has been spoken

    # Since format 3.
    form_hash: str | None = None  # of what was sent with its idempotency key

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def video_size(self) -> str:
        return self.dub.size if self.dub else self.settings.output_size or self.settings.size

    @property
    def video_length(self) -> tuple[int, float]:
        """Its frames and seconds."""
        return (self.dub.frames, self.dub.seconds) if self.dub else (self.frames, self.frames / FPS)

    @property
    def computed_frames(self) -> int:
        if self.dub:
            return self.dub.computed_frames
        return computed_frames(plan_windows(self.frames, self.settings, kept=self.kept_frames))

    @property
    def model_name(self) -> str | None:
        """Of the model that it was queued for, or that made its windows. None if an older release did not store it."""
        if self.model:
            return self.model.get(MODEL_NAME)
        return INFINITETALK.name if self.requested is None else None  # format 1 had no other model

    @property
    def needs_speech(self) -> bool:
        return self.text is not None and "audio" not in self.names

    @property
    def spoken_roles(self) -> tuple[str, ...]:
        return spoken_roles(self.text)

    @property
    def is_cut_short(self) -> bool:
        """It was cancelled after at least one window, so that it has the start of a video."""
        return self.status == "cancelled" and bool(self.resume_points)

    def to_json(self) -> str:
        fields = asdict(self)
        return json.dumps(fields | {"checksum": _checksum(fields)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "JobRecord | None":
        """None if the text is damaged."""
        try:
            fields = json.loads(text)
            if "checksum" in fields and fields.pop("checksum") != _checksum(fields):  # format 1 has none
                return None
            fields["settings"] = ResolvedSettings(**fields["settings"])
            fields["requested"] = fields.get("requested") and Settings(**fields["requested"])
            fields["resume_points"] = [ResumePoint(*point) for point in fields.get("resume_points", [])]
            fields["dub"] = fields.get("dub") and DubVideo(*fields["dub"])
            fields["subtitles"] = [Cue(*cue) for cue in fields.get("subtitles", [])]
            return cls(**fields)
        except (ValueError, TypeError, KeyError):
            return None


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
