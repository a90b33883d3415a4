"""What `validate` is given beside a request, and what its steps fill in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warmtalk.config.engine_spec import EngineSpec, fixed_shapes
from warmtalk.config.geometry import Box
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.config.residency import MemoryBudget
from warmtalk.config.script import NO_TIMECODE, Cue, TimecodeSpan
from warmtalk.config.settings import ResolvedSettings, Settings
from warmtalk.config.windows import WindowSpec
from warmtalk.errors import InputError
from warmtalk.request.request import Request
from warmtalk.speech import Voice

if TYPE_CHECKING:
    import numpy as np

    from warmtalk.dubbing.plan import DubPlan
    from warmtalk.dubbing.track import FaceTrack
    from warmtalk.media.read.recording import Recording
    from warmtalk.media.read.source import Source


@dataclass(frozen=True)
class Capacity:
    """What this machine or server offers. Each default sets no limit."""

    voice: Voice | None = None
    two_speakers: bool = True  # their adapter is there
    memory: MemoryBudget | None = None
    max_takes: int | None = None
    fixed_shapes: EngineSpec | None = None

    @classmethod
    def of(cls, profile: Profile, **offers: Any) -> Capacity:
        return cls(fixed_shapes=fixed_shapes(profile), **offers)


class Readers(NamedTuple):
    source: Callable[[Path, Limits, str], Source]
    recording: Callable[..., Recording]  # the same arguments, and those of `read_recording`
    track: Callable[..., FaceTrack]  # the same, and those of `track_face`


@dataclass
class CheckedRequest:
    """A request, and what `validate` found. Whatever depends on a missing or faulty part of it stays empty."""

    request: Request
    profile: Profile
    capacity: Capacity
    read: Readers
    asked: Settings  # the request's, with what it inherits from a video that it continues

    problems: list[InputError] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # the role or setting that each is about, and its text
    speakers: int = 1
    source: Source | None = None
    timecode: TimecodeSpan = NO_TIMECODE  # the source's, if a timed script has yet to be spoken
    settings: ResolvedSettings | None = None
    crop: Box | None = None  # the part of each generated frame that the video shows
    boxes: list[Box] = field(default_factory=list)
    masks: np.ndarray | None = None
    recordings: dict[str, Recording] = field(default_factory=dict)  # every audio file, by role
    speech: list[Recording] = field(default_factory=list)  # one for each speaker who is heard
    soundtrack: Recording | None = None  # if it is not their sum
    inherited: dict[str, str] = field(default_factory=dict)  # if that is an earlier video's sound: its files' hashes
    subtitles: list[Cue] = field(default_factory=list)  # if they are asked for, once the text has been spoken
    earlier: Source | None = None  # the video that is continued
    kept_frames: int = 0  # of that video
    inherits_timed_prompts: bool = False
    frames: int = 0
    windows: list[WindowSpec] = field(default_factory=list)
    track: FaceTrack | None = None  # with region face, the shots and faces that were found
    dub: DubPlan | None = None  # and what will be done with them

    @contextmanager
    def about(self, name: str | None) -> Iterator[None]:
        """An `InputError` within becomes a problem with the field `name`, unless it names a field already."""
        try:
            yield
        except InputError as error:
            error.field = error.field or name
            self.problems.append(error)

    def refuse(self, name: str, condition: object, message: str) -> None:
        if condition:
            self.problems.append(InputError(message, name))

    def note(self, name: str, *texts: str) -> None:
        self.notes += [(name, text) for text in texts]

    def or_raise(self) -> CheckedRequest:
        if self.problems:
            raise self.problems[0]
        return self
