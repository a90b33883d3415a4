"""The checks of a request for `region` face, whose video has the source's size, frame times and length."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from warmtalk.config.geometry import Box
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME, Settings
from warmtalk.dubbing.detector import detector_for
from warmtalk.dubbing.track import FaceTrack
from warmtalk.errors import InputError
from warmtalk.request.request import Request
from warmtalk.system.digests import sha256_of

if TYPE_CHECKING:
    from warmtalk.media.read.recording import Recording
    from warmtalk.media.read.source import Source

_SPEECH_LEVEL = 0.007  # RMS, at the standard loudness: 20 dB below speech
_PADDING_SECONDS = 0.08  # by which a codec may make a sound outlast its picture


def find_track(
    request: Request, settings: Settings, source: Source, profile: Profile, track_face: Callable[..., FaceTrack]
) -> FaceTrack:
    """The request's own, if it has been found before."""
    if request.track:
        return request.track
    box = next(iter(Box.parse_all(settings.boxes)), None)
    if box and (box.right > source.size.width or box.bottom > source.size.height):
        raise InputError(f"The box ({settings.boxes}) reaches outside the {source.size} picture.", "boxes")
    detect = None if box else detector_for(profile)
    if not (box or detect):
        raise InputError(
            "There is no face detector here: fetch it with `warmtalk restore`, name its file as face_detector, "
            "or give the face's place as boxes.",
            "region",
        )
    focus = settings.focus_point if settings.focus else None
    path, name = request.files["source"], request.name("source")
    return track_face(path, profile.limits, name, detect=detect, focus=focus, box=box)


def check_length(seconds: float, name: str, speech: list[Recording], limits: Limits) -> tuple[str, ...]:
    """Refuse speech that goes on after the video's `seconds`. Returns a note if the audio is padded or cut."""
    if seconds > 60 * limits.audio_minutes + 1:
        raise InputError(f"{name} is too long: the limit is {limits.audio_minutes:g} minutes.", "source")
    if not speech:
        return ()
    voice = speech[0]
    lasts, ends = len(voice.speech) / SAMPLE_RATE, _end_of_speech(voice.speech)
    if ends > seconds + _PADDING_SECONDS:
        raise InputError(
            f"The speech in {voice.name} lasts {ends:.2f} s, and {name} only {seconds:.2f} s. "
            "A dub keeps the video's length, so shorten the speech.",
            "audio",
        )
    if abs(lasts - seconds) < 0.5:
        return ()
    fitted = "it is padded with silence" if lasts < seconds else "the silence at its end is cut"
    return (f"The audio lasts {lasts:.1f} s and the video {seconds:.1f} s, so {fitted}.",)


def check_continues(record: dict[str, Any], name: str, region: str, source: Path | None) -> None:
    """A dub can only be continued as a dub, and of the `source` that its record names."""
    was_dubbed = record.get("settings", {}).get("region") == "face"
    if was_dubbed and region != "face":
        raise InputError(f"{name} was made with region face, and can be continued only with that.")
    if region == "face" and not was_dubbed:
        raise InputError(f"{name} was not made with region face, and cannot be continued with it.")
    if was_dubbed and source and record["inputs"].get("source") != sha256_of(source):
        raise InputError(f"{name} is a dub of another source, and cannot be continued from this one.")


def _end_of_speech(samples: np.ndarray) -> float:
    frames = samples[: len(samples) // SAMPLES_PER_FRAME * SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)
    spoken = np.flatnonzero(np.einsum("ij,ij->i", frames, frames) > SAMPLES_PER_FRAME * _SPEECH_LEVEL**2)
    return float(spoken[-1] + 1) * SAMPLES_PER_FRAME / SAMPLE_RATE if len(spoken) else 0.0
