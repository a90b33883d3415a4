"""The one validation: files and settings in, and out come arrays that the pipeline can use without a second look."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, SAMPLES_PER_FRAME, ResolvedSettings, Settings, Size
from warmtalk.errors import InputError

if TYPE_CHECKING:
    from warmtalk.media.read.recording import Recording

StrPath = str | PathLike[str]


@dataclass(frozen=True, eq=False)
class Inputs:
    settings: ResolvedSettings
    frames: int  # of the video to make
    picture: Callable[[int], np.ndarray]  # the source at a frame, cropped to size: uint8, [height, width, RGB]
    voices: tuple[np.ndarray, ...]  # each speaker's speech at 16 kHz, all of one length
    still: bool = True
    masks: np.ndarray | None = None  # with two speakers, who is where
    recordings: tuple[Recording, ...] = ()  # for the soundtrack
    notes: tuple[str, ...] = ()  # what the user should know about how the files were taken
    files: tuple[Path, ...] = ()  # that all this was read from


def read_inputs(
    source: StrPath,
    audio: StrPath,
    settings: Settings | None = None,
    profile: Profile | None = None,
    *,
    second_audio: StrPath | None = None,
    names: Mapping[Path, str] | None = None,
) -> Inputs:
    """Read and check a job, with no model and no GPU. Raises `InputError`.

    `source` is a picture, or a video to dub. `names` says what messages call a file, if not by its own name.
    """
    # Not at the top, so that the pipeline can be imported, and benchmarked, where there are no media libraries.
    from warmtalk.media.read.framing import framing_notes
    from warmtalk.media.read.masks import speaker_boxes, token_masks
    from warmtalk.media.read.recording import read_recording
    from warmtalk.media.read.source import read_source

    settings, profile, names = settings or Settings(), profile or Profile(), names or {}
    if second_audio is None and (settings.speaking or settings.boxes):
        raise InputError("speaking and boxes have no effect without a second speaker's audio.")
    shown = read_source(Path(source), profile.limits, names.get(Path(source)))
    resolved = settings.resolved(profile, shown.size)
    if profile.backend == "tensorrt":
        EngineSpec.of(profile).require(resolved, 2 if second_audio else 1)
    size = Size.parse(resolved.size)
    masks = token_masks(speaker_boxes(settings.boxes, shown.size), shown.size, size) if second_audio else None
    paths = [Path(path) for path in (audio, second_audio) if path is not None]
    recordings = tuple(read_recording(path, profile.limits, names.get(path)) for path in paths)
    voices = _on_one_timeline([recording.speech for recording in recordings], settings.speaking == "in-turn")
    frames = len(voices[0]) // SAMPLES_PER_FRAME
    if len(voices) > 1 and frames / FPS > 60 * profile.limits.audio_minutes + 1:
        both = " and ".join(recording.name for recording in recordings)
        raise InputError(
            f"{both} are too long in turn: the limit is {profile.limits.audio_minutes:g} minutes of audio."
        )

    notes = [*shown.notes, *framing_notes(shown.size, size), *(note for each in recordings for note in each.notes)]
    if shown.seconds is not None and shown.seconds < (frames - 1) / FPS:
        notes.append(f"The video ends at {shown.seconds:.1f} s, before the audio does; its last frame guides the rest.")
    picture = partial(shown.frame, size=size)
    files = tuple(path.absolute() for path in (Path(source), *paths))
    return Inputs(resolved, frames, picture, voices, shown.still, masks, recordings, tuple(notes), files)


def _on_one_timeline(voices: list[np.ndarray], in_turn: bool) -> tuple[np.ndarray, ...]:
    """Each voice, with digital silence wherever only the other is heard."""
    if len(voices) == 1:
        return tuple(voices)
    starts = (0, len(voices[0]) if in_turn else 0)
    end = max(start + len(voice) for start, voice in zip(starts, voices, strict=True))
    return tuple(np.pad(voice, (start, end - start - len(voice))) for start, voice in zip(starts, voices, strict=True))
