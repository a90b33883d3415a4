"""The one check of a request. Each error names the field that it is about."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.geometry import Box, Size
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.config.script import dialogue_turns
from warmtalk.config.settings import (
    DEFAULT_PROMPT,
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    ResolvedSettings,
    Settings,
    override_settings,
)
from warmtalk.config.windows import WindowSpec, plan_windows, prompt_of
from warmtalk.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from warmtalk.media.read.recording import Recording
    from warmtalk.media.read.source import Source

# Of a request's files, and the `field` of an error about one.
ROLES = ("source", "audio", "second_audio", "soundtrack", "continue_from")


class RequestNote(NamedTuple):
    role: str  # of the file, or the name of the setting, that it is about
    text: str


@dataclass
class CheckedRequest:
    """What `check_request` found. Whatever depends on a missing or faulty part of the request stays empty."""

    source: Source | None = None
    settings: ResolvedSettings | None = None
    boxes: list[Box] = field(default_factory=list)
    masks: np.ndarray | None = None
    recordings: list[Recording] = field(default_factory=list)  # one for each speaker who is heard
    soundtrack: Recording | None = None  # if it is not their sum
    earlier: Source | None = None  # the video that is continued
    kept_frames: int = 0  # of that video
    frames: int = 0
    windows: list[WindowSpec] = field(default_factory=list)
    notes: list[RequestNote] = field(default_factory=list)


def count_speakers(roles: Collection[str], settings: Settings, text: str = "") -> int:
    """Two need their own adapter. With one box, the second is everyone outside it, and is silent."""
    return 2 if settings.boxes or has_two_voices(roles, settings, text) else 1


def has_two_voices(roles: Collection[str], settings: Settings, text: str = "") -> bool:
    return "second_audio" in roles or settings.split_channels or bool(dialogue_turns(text))


def check_request(
    files: Mapping[str, Path],
    settings: Settings,
    profile: Profile,
    *,
    names: Mapping[str, str] | None = None,
    text: str = "",
    text_seconds: float = 0,
    on_error: Callable[[InputError], None] | None = None,
    source_reader: Callable[[Path, Limits, str | None], Source] | None = None,
    recording_reader: Callable[[Path, Limits, str | None], Recording] | None = None,
) -> CheckedRequest:
    """Check as much of a request as is there. `files` and `names` go by role, and any role may be missing.

    A `text` that has not been spoken yet stands in for the audio, and lasts about `text_seconds`. The first
    `InputError` is raised, unless `on_error` collects them. A caller that checks the same files again and again passes
    readers that cache.
    """
    # Not at the top, so that the pipeline can be imported, and benchmarked, where there are no media libraries.
    from warmtalk.media.read.recording import read_recording
    from warmtalk.media.read.source import read_source

    names = {role: (names or {}).get(role) or path.name or str(path) for role, path in files.items()}
    read_speech = partial(read_recording, normalize=not profile.model_spec.streams_audio)
    check = _RequestCheck(files, names, settings, profile, partial(_attribute_errors, on_error=on_error))
    check.speakers(text)
    check.pictures(source_reader or read_source)
    check.framing()
    check.recordings(recording_reader or read_speech, read_speech, text_seconds)
    check.timeline(is_estimate=bool(text_seconds))
    return check.found


@dataclass
class _RequestCheck:
    files: Mapping[str, Path]
    names: Mapping[str, str]
    settings: Settings
    profile: Profile
    about: Callable[[str | None], AbstractContextManager[None]]
    found: CheckedRequest = field(default_factory=CheckedRequest)
    speaker_count: int = 1
    has_own_prompts: bool = True

    def refuse(self, name: str, condition: object, message: str) -> None:
        with self.about(name):
            if condition:
                raise InputError(message)

    def note(self, role: str, *texts: str) -> None:
        self.found.notes += [RequestNote(role, text) for text in texts]

    def speakers(self, text: str) -> None:
        settings, has_second, is_dialogue = self.settings, "second_audio" in self.files, False
        with self.about("text"):
            is_dialogue = bool(dialogue_turns(text))
            self.speaker_count = count_speakers(self.files, settings, text)
        two_heard = has_two_voices(self.files, settings, text if is_dialogue else "")
        boxes = Box.parse_all(settings.boxes)
        if self.speaker_count == 2:
            cause = "second_audio" if has_second else "boxes" if boxes else "text" if is_dialogue else "split_channels"
            with self.about(cause):
                self.profile.model_spec.check_two_speakers(cause)
        no_second = "has no effect without a second speaker's audio."
        self.refuse("speaking", settings.speaking and not has_second, f"speaking {no_second}")
        self.refuse("boxes", len(boxes) == 2 and not two_heard, f"The second of the boxes {no_second}")
        self.refuse("boxes", len(boxes) == 1 and two_heard, "boxes must have one box for each of the two speakers.")
        self.refuse("second_audio", has_second and is_dialogue, "A dialogue has two speakers already.")
        self.refuse(
            "split_channels",
            settings.split_channels and (has_second or text),
            "split_channels takes both speakers from one recording, so it goes with no text and no second recording.",
        )

    def pictures(self, read: Callable[[Path, Limits, str | None], Source]) -> None:
        from warmtalk.media.read.earlier_video import read_provenance

        found, model = self.found, self.profile.model_spec
        if "source" in self.files:
            with self.about("source"):
                found.source = read(self.files["source"], self.profile.limits, self.names["source"])
                if not (found.source.still or model.dubs):
                    raise InputError(f"{self.names['source']} is a video, and {model.name} cannot dub.")
        if found.source and found.source.still:
            message = "keep_motion has no effect on a still picture: it keeps the motion of a video that is dubbed."
            self.refuse("keep_motion", self.settings.keep_motion, message)
        if "continue_from" not in self.files:
            self.refuse("at", self.settings.at is not None, "at has no effect without a video to continue from.")
            return
        with self.about("continue_from"):
            earlier = read(self.files["continue_from"], self.profile.limits, self.names["continue_from"])
            if earlier.still:
                raise InputError(f"{self.names['continue_from']} is a picture, and only a video can be continued.")
            found.earlier = earlier
            self._inherit(earlier, read_provenance(self.files["continue_from"]))

    def _inherit(self, earlier: Source, record: dict[str, Any]) -> None:
        """Where the request leaves them open, the size, the focus and the prompts are the earlier video's."""
        settings, name = self.settings, self.names["continue_from"]
        size, recorded = _even(earlier.size), record.get("settings", {})
        if str(size) == recorded.get("output_size", recorded.get("size")):
            framing = {key: recorded.get(key) for key in ("size", "output_size", "focus")}
        elif settings.size is None and not (size.width % 16 or size.height % 16) and max(size) <= 1280:
            framing = {"size": str(size)}
        else:
            framing = {"output_size": str(size)}
        inherited = {key: value for key, value in framing.items() if not getattr(settings, key)}
        if settings.prompt == DEFAULT_PROMPT:
            inherited |= {
                key: recorded[key]
                for key in ("prompt", "prompt_at")
                if key in recorded and not (key == "prompt_at" and settings.prompt_at)
            }
        self.settings, self.has_own_prompts = override_settings(settings, inherited), "prompt_at" not in inherited
        if "soundtrack" in record.get("inputs", {}) and "soundtrack" not in self.files:
            self.note(
                "continue_from", f"{name} had a soundtrack of its own, which the result lacks unless it is given."
            )

    def framing(self) -> None:
        from warmtalk.media.read.framing import framing_notes
        from warmtalk.media.read.masks import speaker_boxes, token_masks

        found, source = self.found, self.found.source
        with self.about(None):
            settings = self.settings.resolved(self.profile, source.size if source else Size(1, 1))
            if not source:
                return
            found.settings, size = settings, Size.parse(settings.size)
            self.note("source", *source.notes, *framing_notes(source.size, size, settings.focus_point))
            if self.profile.backend == "tensorrt":
                EngineSpec.of(self.profile).require(settings, self.speaker_count)
            if self.speaker_count == 2:
                with self.about("boxes"):
                    found.boxes = speaker_boxes(settings.boxes, source.size)
                    found.masks = token_masks(found.boxes, source.size, size, settings.focus_point)

    def recordings(
        self, read: Callable[[Path, Limits, str | None], Recording], uncached: Callable[..., Recording], seconds: float
    ) -> None:
        found, limits = self.found, self.profile.limits
        for role in filter(self.files.__contains__, ("audio", "second_audio", "soundtrack")):
            with self.about(role):
                path, name = self.files[role], self.names[role]
                recording = read(path, limits, name)
                self.note(role, *recording.notes)
                if role == "soundtrack":
                    found.soundtrack = recording
                elif role == "audio" and self.settings.split_channels:
                    if (count := len(recording.channels)) != 2:
                        raise InputError(
                            f"split_channels needs two channels, and {name} has {count}.", "split_channels"
                        )
                    found.soundtrack = recording
                    found.recordings += [uncached(path, limits, name, channel=channel) for channel in (0, 1)]
                else:
                    found.recordings.append(recording)

        samples = [round(seconds * SAMPLE_RATE), *(len(each.speech) for each in found.recordings)]
        found.frames = (sum(samples) if self.settings.speaking == "in-turn" else max(samples)) // SAMPLES_PER_FRAME
        self.refuse(
            "second_audio",
            len(found.recordings) > 1 and found.frames / FPS > 60 * limits.audio_minutes + 1,
            f"{' and '.join(each.name for each in found.recordings)} are too long in turn: "
            f"the limit is {limits.audio_minutes:g} minutes of audio.",
        )

    def timeline(self, is_estimate: bool) -> None:
        """What depends on the length. A text's is checked again once it has been spoken."""
        found, settings = self.found, self.found.settings
        if not (found.source and settings):
            return
        if found.earlier:
            with self.about("continue_from" if settings.at is None else "at"):
                found.kept_frames = _kept_frames(found.earlier, self.names["continue_from"], settings)
                if not is_estimate and 0 < found.frames <= found.kept_frames:
                    raise InputError(
                        f"Nothing is left to make: {found.kept_frames / FPS:g} s of {self.names['continue_from']} are "
                        f"kept, and the audio, which is that of the whole result, ends at {found.frames / FPS:g} s."
                    )
        frames = max(found.frames, found.kept_frames + 1)
        found.windows = plan_windows(frames, settings, self.profile.model_spec.streams_audio, found.kept_frames)
        if is_estimate or not found.frames:
            return

        length, used = found.frames / FPS, {prompt_of(window_spec, settings) for window_spec in found.windows}
        for seconds, text in settings.timed_prompts:
            is_late = seconds >= length and self.has_own_prompts
            self.refuse("prompt_at", is_late, f"prompt_at {seconds:g} s is past the end, at {length:g} s.")
            if text not in used:
                self.note(
                    "prompt_at", f"The prompt at {seconds:g} s is not used, because no new window starts in time."
                )
        if found.source.seconds is not None and found.source.seconds < length - 1 / FPS:
            ends = f"The video ends at {found.source.seconds:.1f} s"
            self.note("source", f"{ends}, before the audio does; its last frame guides the rest.")
        if (track := found.soundtrack) and abs(track.frames - found.frames) > FPS / 2:
            fitted = "cut" if track.frames > found.frames else "padded with silence"
            self.note(
                "soundtrack", f"{track.name} lasts {track.frames / FPS:.1f} s, and is {fitted} to {length:.1f} s."
            )


def _kept_frames(earlier: Source, name: str, settings: ResolvedSettings) -> int:
    length = round((earlier.seconds or 0) * FPS)
    kept = length if settings.at is None else round(settings.at * FPS)
    if settings.video_size != _even(earlier.size):
        raise InputError(f"{name} is {earlier.size}, and cannot go on at {settings.video_size}.", "continue_from")
    if kept > length:
        raise InputError(f"at ({settings.at:g} s) is past the end of {name}, at {length / FPS:g} s.")
    if kept < settings.motion_frames:
        raise InputError(f"At least {settings.motion_frames / FPS:g} s of {name} must be kept, as the motion frames.")
    return kept


def _even(size: Size) -> Size:
    return Size(size.width // 2 * 2, size.height // 2 * 2)


@contextmanager
def _attribute_errors(name: str | None, on_error: Callable[[InputError], None] | None) -> Iterator[None]:
    """An `InputError` within is about the field `name`, unless it already names one."""
    try:
        yield
    except InputError as error:
        error.field = error.field or name
        if on_error is None:
            raise
        on_error(error)
