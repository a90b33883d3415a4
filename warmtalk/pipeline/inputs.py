"""The one check of a request: files and settings go in, and arrays that the pipeline can trust come out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.limits import Limits
from warmtalk.config.models import INFINITETALK, ModelSpec
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME, Box, ResolvedSettings, Settings, Size
from warmtalk.config.windows import Span, plan_windows
from warmtalk.errors import InputError
from warmtalk.pipeline.rolling_buffer import with_recorded_speech

if TYPE_CHECKING:
    from warmtalk.media.read.recording import Recording
    from warmtalk.media.read.source import Source

StrPath = str | PathLike[str]

ROLES = ("source", "audio", "second_audio")  # of a request's files, and the `field` of an error about one


@dataclass(frozen=True, eq=False)
class Inputs:
    settings: ResolvedSettings
    frames: int  # of the video to make
    picture: Callable[[int], np.ndarray]  # the source at a frame, cropped to size: uint8, [height, width, RGB]
    waveforms: tuple[np.ndarray, ...]  # each speaker's speech at 16 kHz, all of one length
    still: bool = True
    masks: np.ndarray | None = None  # with two speakers, who is where
    recordings: tuple[Recording, ...] = ()  # for the soundtrack
    notes: tuple[str, ...] = ()  # what the user should know about how the files were read
    files: tuple[Path, ...] = ()  # that all this was read from
    model: ModelSpec = INFINITETALK
    live_spans: Iterator[Span] | None = None  # a live session has these, as they come, in place of frames and waveforms

    @property
    def speakers(self) -> int:
        return len(self.waveforms) or 1

    @property
    def streams_audio(self) -> bool:
        return self.model.streams_audio or self.live_spans is not None

    def plan(self) -> list[Span]:
        """The windows that are known beforehand."""
        return [] if self.live_spans else plan_windows(self.frames, self.settings, self.streams_audio)

    def spans(self, first: int = 0) -> Iterator[Span]:
        """The windows to make, from the `first` on. If the audio is streamed, each comes with what it hears."""
        yield from self.live_spans or ()
        for span in self.plan()[first:]:
            yield with_recorded_speech(span, self.waveforms[0]) if self.streams_audio else span


class Note(NamedTuple):
    role: str  # of the file that it is about
    text: str


@dataclass
class CheckedRequest:
    """What `check_request` found. Whatever depends on a missing or faulty part of the request stays empty."""

    source: Source | None = None
    settings: ResolvedSettings | None = None
    boxes: list[Box] = field(default_factory=list)
    masks: np.ndarray | None = None
    recordings: list[Recording] = field(default_factory=list)
    frames: int = 0
    notes: list[Note] = field(default_factory=list)


def read_inputs(
    source: StrPath,
    audio: StrPath,
    settings: Settings | None = None,
    profile: Profile | None = None,
    *,
    second_audio: StrPath | None = None,
    names: Mapping[Path, str] | None = None,
) -> Inputs:
    """Read and check a job, with no model and no GPU. Raises `InputError`, whose `field` names the part at fault.

    `source` is a picture, or a video to dub. `names` says what messages call a file, if not by its own name.
    """
    files = {
        role: Path(path) for role, path in zip(ROLES, (source, audio, second_audio), strict=True) if path is not None
    }
    names_by_role = {role: names[path] for role, path in files.items() if names and path in names}
    profile = profile or Profile()
    return _to_inputs(check_request(files, settings or Settings(), profile, names=names_by_role), files, profile)


def read_live_inputs(picture: Path, settings: Settings, profile: Profile, name: str | None = None) -> Inputs:
    """Read and check what a live session starts from. The session adds its `live_spans`."""
    files, name = {"source": picture}, name or picture.name
    checked = check_request(files, settings, replace(profile, first_window=None), names={"source": name})
    inputs = _to_inputs(checked, files, profile)
    if not inputs.still:
        raise InputError(f"{name} is a video, and a live session needs a still picture.", "source")
    if inputs.settings.first_window != inputs.settings.window:
        raise InputError("first_window has no effect in a live session, whose windows are all alike.", "first_window")
    return inputs


def _to_inputs(checked: CheckedRequest, files: Mapping[str, Path], profile: Profile) -> Inputs:
    assert checked.source and checked.settings
    return Inputs(
        settings=checked.settings,
        frames=checked.frames,
        picture=partial(checked.source.frame, size=Size.parse(checked.settings.size)),
        waveforms=_align([each.speech for each in checked.recordings], checked.settings.speaking == "in-turn"),
        still=checked.source.still,
        masks=checked.masks,
        recordings=tuple(checked.recordings),
        notes=tuple(note.text for note in checked.notes),
        files=tuple(path.absolute() for path in files.values()),
        model=profile.model_spec,
    )


def check_request(
    files: Mapping[str, Path],
    settings: Settings,
    profile: Profile,
    *,
    names: Mapping[str, str] | None = None,
    text_seconds: float = 0,
    on_error: Callable[[InputError], None] | None = None,
    source_reader: Callable[[Path, Limits, str | None], Source] | None = None,
    recording_reader: Callable[[Path, Limits, str | None], Recording] | None = None,
) -> CheckedRequest:
    """Check as much of a request as is there. `files` and `names` go by role, and any role may be missing.

    `text_seconds` stands in for the audio of a text that has not been spoken yet. The first `InputError` is raised,
    unless `on_error` collects them. A caller that checks the same files again and again passes readers that cache.
    """
    # Not at the top, so that the pipeline can be imported, and benchmarked, where there are no media libraries.
    from warmtalk.media.read.framing import framing_notes
    from warmtalk.media.read.masks import speaker_boxes, token_masks
    from warmtalk.media.read.recording import read_recording
    from warmtalk.media.read.source import read_source

    checking = partial(_attribute_errors, on_error=on_error)
    checked, names, limits, two_speakers = CheckedRequest(), names or {}, profile.limits, "second_audio" in files
    model = profile.model_spec
    recording_reader = recording_reader or partial(read_recording, normalize=not model.streams_audio)

    if two_speakers:
        with checking(None):
            model.check_two_speakers("second_audio")
    for name in ("speaking", "boxes"):
        with checking(name):
            if getattr(settings, name) and not two_speakers:
                raise InputError(f"{name} has no effect without a second speaker's audio.")

    if "source" in files:
        with checking("source"):
            checked.source = (source_reader or read_source)(files["source"], limits, names.get("source"))
            if not (checked.source.still or model.dubs):
                name = names.get("source") or files["source"].name
                raise InputError(f"{name} is a video, and {model.name} cannot dub: give it a still picture.")
    with checking(None):
        resolved = settings.resolved(profile, checked.source.size if checked.source else Size(1, 1))
        if source := checked.source:
            checked.settings, size = resolved, Size.parse(resolved.size)
            checked.notes += [Note("source", text) for text in (*source.notes, *framing_notes(source.size, size))]
            if profile.backend == "tensorrt":
                EngineSpec.of(profile).require(resolved, 1 + two_speakers)
            if two_speakers:
                with checking("boxes"):
                    checked.boxes = speaker_boxes(settings.boxes, source.size)
                    checked.masks = token_masks(checked.boxes, source.size, size)

    for role in ("audio", "second_audio"):
        if role in files:
            with checking(role):
                recording = recording_reader(files[role], limits, names.get(role))
                checked.recordings.append(recording)
                checked.notes += [Note(role, text) for text in recording.notes]

    samples = [round(text_seconds * SAMPLE_RATE), *(len(each.speech) for each in checked.recordings)]
    checked.frames = (sum(samples) if settings.speaking == "in-turn" else max(samples)) // SAMPLES_PER_FRAME
    with checking("second_audio"):
        if len(checked.recordings) > 1 and checked.frames / FPS > 60 * limits.audio_minutes + 1:
            both = " and ".join(each.name for each in checked.recordings)
            raise InputError(f"{both} are too long in turn: the limit is {limits.audio_minutes:g} minutes of audio.")
    if checked.source and (seconds := checked.source.seconds) is not None and seconds < (checked.frames - 1) / FPS:
        text = f"The video ends at {seconds:.1f} s, before the audio does; its last frame guides the rest."
        checked.notes.append(Note("source", text))
    return checked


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


def _align(waveforms: list[np.ndarray], in_turn: bool) -> tuple[np.ndarray, ...]:
    """Each speaker on the video's timeline, with digital silence wherever only the other speaks."""
    if len(waveforms) < 2:
        return tuple(waveforms)
    placed = list(zip((0, len(waveforms[0]) if in_turn else 0), waveforms, strict=True))
    end = max(start + len(waveform) for start, waveform in placed)
    return tuple(np.pad(waveform, (start, end - start - len(waveform))) for start, waveform in placed)
