"""From a checked request to arrays that the pipeline can trust."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from warmtalk.config.geometry import Box, Size
from warmtalk.config.models import INFINITETALK, ModelSpec
from warmtalk.config.profile import Profile
from warmtalk.config.residency import Workload
from warmtalk.config.script import Cue
from warmtalk.config.settings import FPS, SAMPLES_PER_FRAME, ResolvedSettings, Settings
from warmtalk.config.windows import WindowSpec, plan_windows
from warmtalk.media.footage import SourceWindow
from warmtalk.request.checked import Capacity
from warmtalk.request.files import StrPath, given_files
from warmtalk.request.request import Request
from warmtalk.request.rolling_buffer import with_recorded_speech
from warmtalk.system.digests import sha256_of

if TYPE_CHECKING:
    from warmtalk.dubbing.dub import Dub
    from warmtalk.media.read.earlier_video import KeptPart
    from warmtalk.media.read.recording import Recording


@dataclass(frozen=True)
class LiveFeed:
    """A live session, as the pipeline sees it."""

    window_specs: Iterator[WindowSpec]  # waits until each is due
    is_dropped: Callable[[], bool]  # asked often: whether to give up the window in progress, and go on to the next
    on_frames: Callable[[np.ndarray], None]  # that window's next new frames, as they are decoded


@dataclass(frozen=True, eq=False)
class Inputs:
    settings: ResolvedSettings
    frames: int  # of the video to make
    picture: Callable[[int], np.ndarray]  # the source at a frame, cropped to size: uint8, [height, width, RGB]
    waveforms: tuple[np.ndarray, ...]  # each speaker's speech at 16 kHz, all of one length
    footage: Callable[[Sequence[WindowSpec]], Iterator[SourceWindow]] | None = None  # of a video that is dubbed
    masks: np.ndarray | None = None  # with two speakers, who is where
    recordings: tuple[Recording, ...] = ()  # for the soundtrack
    notes: tuple[str, ...] = ()  # what the user should know about how the files were read
    files: tuple[Path, ...] = ()  # that all this was read from
    model: ModelSpec = INFINITETALK
    crop: Box | None = None  # with an output size, the part of each frame that is resized to it
    kept: KeptPart | None = None  # of a video that is continued
    continue_from: Path | None = None  # that video, also in a dub
    hashes: Mapping[str, str] = field(default_factory=dict)  # of the files, by role
    inherited: Mapping[str, str] = field(default_factory=dict)  # of those whose sound comes from the earlier video
    requested: Settings | None = None  # before the preset and the profile filled them in
    live: LiveFeed | None = None  # in place of frames and waveforms
    dub: Dub | None = None  # with region face, the source that the generated frames are blended into
    dub_windows: tuple[WindowSpec, ...] | None = None  # and the windows of its shots
    music: Recording | None = None  # to mix under the recordings
    subtitles: tuple[Cue, ...] = ()

    @property
    def still(self) -> bool:
        return self.footage is None

    @property
    def speakers(self) -> int:
        return len(self.waveforms) or 1

    @property
    def workload(self) -> Workload:
        return Workload.of_job(self.settings, self.frames, self.speakers)

    @property
    def streams_audio(self) -> bool:
        return self.model.streams_audio or self.live is not None

    @property
    def video_length(self) -> tuple[int, float]:
        """The result's frames and seconds. A dub's are the source's, at whatever rate that has."""
        clock = self.dub.plan.track.clock if self.dub else None
        return (clock.frames, clock.seconds) if clock else (self.frames, self.frames / FPS)

    def planned_windows(self) -> list[WindowSpec]:
        """The windows that are known beforehand."""
        if self.dub_windows is not None:
            return list(self.dub_windows)
        kept = self.kept.frames if self.kept else 0
        return [] if self.live else plan_windows(self.frames, self.settings, self.streams_audio, kept)

    def window_specs(self, first: int = 0) -> Iterator[WindowSpec]:
        """The windows to make, from the `first` on. If the audio is streamed, each comes with what it hears."""
        yield from self.live.window_specs if self.live else ()
        for window_spec in self.planned_windows()[first:]:
            yield with_recorded_speech(window_spec, self.waveforms[0]) if self.streams_audio else window_spec

    def takes(self) -> list[Inputs]:
        pairs = zip(self.settings.each_take(), (self.requested or self.settings).each_take(), strict=True)
        return [replace(self, settings=settings, requested=requested) for settings, requested in pairs]


def read_inputs(
    source: StrPath,
    audio: StrPath,
    settings: Settings | None = None,
    profile: Profile | None = None,
    **files: StrPath | None,
) -> Inputs:
    """Read and check a job, with no model and no GPU. Raises `InputError`, whose `field` names the part at fault.

    `source` is a picture, or a video to dub. Any further `files` go by role, such as `soundtrack=`.
    """
    request = Request(given_files({"source": source, "audio": audio} | files), settings=settings or Settings())
    return read_request(request, profile or Profile())


def read_request(request: Request, profile: Profile, capacity: Capacity | None = None) -> Inputs:
    """Any text must have been spoken. A live session then adds its `LiveFeed`."""
    # Not at the top, so that the pipeline can be imported, and benchmarked, where there are no media libraries.
    from warmtalk.media.read.recording import place_speakers
    from warmtalk.media.read.source import footage_of
    from warmtalk.request.continuation import read_kept_part
    from warmtalk.request.face_region import open_dub
    from warmtalk.request.validate import validate

    checked = validate(request, profile, capacity or Capacity.of(profile)).or_raise()
    source, settings = checked.source, checked.settings
    assert source and settings
    waveforms = [each.speech for each in checked.speech]
    if len(checked.boxes) == 1:
        waveforms.append(np.zeros_like(waveforms[0]))
    inputs = Inputs(
        settings=settings,
        frames=checked.frames,
        picture=partial(source.frame, size=Size.parse(settings.size), focus=settings.focus_point),
        waveforms=place_speakers(waveforms, settings.speaking == "in-turn"),
        footage=None if source.still or checked.dub else footage_of(source, checked.frames, settings).windows,
        masks=checked.masks,
        recordings=(checked.soundtrack,) if checked.soundtrack else tuple(checked.speech),
        notes=tuple(text for _, text in checked.notes),
        files=tuple(path.absolute() for path in request.input_paths),
        model=profile.model_spec,
        crop=checked.crop if settings.output_size else None,
        kept=None if checked.dub else read_kept_part(checked),
        continue_from=request.files.get("continue_from"),
        hashes={role: sha256_of(path) for role, path in request.files.items()},
        inherited=checked.inherited,
        requested=request.settings,
        music=checked.recordings.get("music"),
        subtitles=tuple(checked.subtitles),
    )
    if not checked.dub:
        return inputs
    dub, speech, samples = open_dub(checked), inputs.waveforms[0], inputs.frames * SAMPLES_PER_FRAME
    fitted = np.pad(speech[:samples], (0, max(0, samples - len(speech))))
    return replace(inputs, waveforms=(fitted,), footage=dub.footage, dub=dub, dub_windows=tuple(checked.dub.windows))
