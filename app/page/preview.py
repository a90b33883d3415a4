"""What the page shows of a form, however much of it is filled: the crop, the notes, the time, and what is wrong."""

import base64
import io
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from app.server.jobs.new_job import cold_start_notes
from app.server.service import Service
from warmtalk.config.geometry import CENTRE, Box, Focus, Size
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, PRESETS, ResolvedSettings, Settings, parse_settings
from warmtalk.config.windows import WindowSpec, computed_frames
from warmtalk.dubbing.tracking import track_face
from warmtalk.errors import InputError
from warmtalk.media.read.framing import framing, resize_and_crop
from warmtalk.media.read.recording import Recording, read_recording
from warmtalk.media.read.source import Source, read_source
from warmtalk.request.checked import CheckedRequest, Readers
from warmtalk.request.request import Request
from warmtalk.request.validate import resolve_settings, validate

THUMBNAIL_SIDE = 480
WHOLE_FORM = "form"  # in place of a field's name
SHOT_SIDE, SHOTS_SHOWN = 160, 24
CACHED_FILES = 64


@dataclass
class Preview:
    problems: dict[str, str] = field(default_factory=dict)  # by field
    notes: dict[str, list[str]] = field(default_factory=dict)  # by field
    crop: dict[str, Any] | None = None
    video: dict[str, Any] | None = None
    shots: list[dict[str, Any]] | None = None  # with region face: see `FaceTrack.describe_shots`
    dialogue: bool = False  # the text has two speakers

    def add_problem(self, error: InputError) -> None:
        self.problems.setdefault(error.field or WHOLE_FORM, str(error))


def preview_request(service: Service, request: Request, preview: Preview) -> None:
    readers = Readers(*(partial(_cached, read) for read in (_SourceThumbnail.read, _read_without_samples, track_face)))
    checked = validate(request, service.profile, service.capacity(), draft=readers)
    for problem in checked.problems:
        preview.add_problem(problem)
    for role, note in checked.notes:
        preview.notes.setdefault(role, []).append(note)
    if resolved := checked.settings:
        preview.shots = checked.dub and checked.dub.track.describe_shots()
        preview.crop = _crop(checked, resolved, preview.shots or [])
        if preview.shots and not preview.crop["still"]:
            _add_pictures(preview.shots[:SHOTS_SHOWN], request, service.profile.limits)
        preview.notes[WHOLE_FORM] = cold_start_notes(resolved, service.profile)
        if request.text or "audio" in request.files:
            frames = max(1, checked.frames)
            if request.text:
                _check_later_prompts(resolved, frames / FPS, preview)
            preview.video = {
                "seconds": frames / FPS,
                "estimated": bool(request.text),
                "size": str(checked.track.video_size if checked.track else resolved.video_size),
                "takes": resolved.takes,
                "run_seconds": service.estimator.estimate(resolved, computed_frames(checked.windows)),
                "preset_seconds": _seconds_by_preset(service, request.settings, resolved, checked.windows),
            }


def _seconds_by_preset(
    service: Service, asked: Settings, resolved: ResolvedSettings, windows: list[WindowSpec]
) -> dict[str, float | None]:
    """How long one take would be with each preset that goes with the other settings."""
    seconds = {}
    for preset in PRESETS:
        with suppress(InputError):
            settings = replace(asked, preset=preset, size=resolved.size).resolved(service.profile, Size(1, 1))
            seconds[str(preset)] = service.estimator.estimate(settings, computed_frames(windows))
    return seconds


def _add_pictures(shots: list[dict[str, Any]], request: Request, limits: Limits) -> None:
    frames = tuple(math.ceil(shot["start"] * FPS) for shot in shots)
    images = _cached(_read_frames, request.files["source"], limits, request.name("source"), frames=frames)
    for shot, image in zip(shots, images, strict=True):
        shot["image"] = _data_url(image)


def _read_frames(path: Path, limits: Limits, name: str, frames: tuple[int, ...]) -> list[bytes]:
    source = read_source(path, limits, name)
    return [_small_jpeg(source, frame, SHOT_SIDE) for frame in frames]


def _small_jpeg(source: Source, frame: int, longest_side: int) -> bytes:
    size = Size(*(max(1, round(side * longest_side / max(source.size))) for side in source.size))
    Image.fromarray(source.frame(frame, size)).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


def _data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _check_later_prompts(settings: Settings, estimated_seconds: float, preview: Preview) -> None:
    """A text's length is known only once it is spoken, so a prompt is refused only far past the estimate."""
    last = max((prompt.seconds for prompt in settings.timed_prompts), default=0)
    about = f"the text takes about {estimated_seconds:.1f} s to say."
    if last > 2 * estimated_seconds + 1:
        preview.add_problem(InputError(f"The later prompt at {last:g} s is past the end: {about}", "prompt_at"))
    elif last > 0.8 * estimated_seconds:
        preview.notes.setdefault("prompt_at", []).append(f"The later prompt at {last:g} s may be past the end: {about}")


def valid_settings(values: Mapping[str, object], profile: Profile, preview: Preview) -> Settings:
    """The settings without those that are wrong, so that every wrong one is reported and the rest is previewed."""
    try:
        settings = parse_settings(values)
        resolve_settings(settings, profile, Size(1, 1))
    except InputError as error:
        preview.add_problem(error)
        rest = {name: value for name, value in values.items() if name != error.field}
        return valid_settings(rest, profile, preview) if len(rest) < len(values) else Settings()
    return settings


def _crop(checked: CheckedRequest, settings: ResolvedSettings, shots: list[dict[str, Any]]) -> dict[str, Any]:
    """Boxes are in fractions of the picture. They are the speakers', or that of the face to dub."""
    source = checked.source
    assert isinstance(source, _SourceThumbnail) and checked.crop
    size, focus, face_only = Size.parse(settings.size), settings.focus_point, settings.region == "face"
    resized, generated = framing(source.size, size, focus)
    kept = (0, 0, *resized) if face_only else np.add(checked.crop, generated[:2] * 2)
    given = Box.parse_all(settings.boxes) if face_only else checked.boxes
    boxes = [np.divide(box, [*source.size, *source.size]).tolist() for box in given]
    shown = [
        shot["face"] for shot in shots if shot["start"] <= (source.cover or 0) / FPS < shot["end"] and shot["face"]
    ]
    return {
        "image": _data_url(source.jpeg),
        "still": source.still,
        "source_size": source.size,
        "face_only": face_only,
        "size": str(source.size if face_only else settings.video_size),
        "focus": focus if settings.focus else None,
        "kept": np.divide(kept, [*resized, *resized]).tolist(),
        "boxes": boxes or shown,
    }


def _cached(read: Callable[..., Any], path: Path, limits: Limits, name: str, **options: object) -> Any:
    """So that a keystroke does not read an hour of audio again. Requests that come meanwhile wait for the first."""
    with _lock_of(path):
        result = _result_or_refusal(read, path, path.stat().st_mtime_ns, limits, name, **options)
    if isinstance(result, str):
        raise InputError(result)
    return result


@lru_cache(CACHED_FILES)
def _lock_of(path: Path) -> threading.Lock:
    return threading.Lock()


@lru_cache(CACHED_FILES)
def _result_or_refusal(read: Callable[..., Any], path: Path, modified: int, *arguments: Any, **options: Any) -> Any:
    """A refusal is kept too, since it may come only at the end of a long file."""
    try:
        return read(path, *arguments, **options)
    except InputError as error:
        return str(error)


def _read_without_samples(path: Path, limits: Limits, name: str, **options: Any) -> Recording:
    return read_recording(path, limits, name, **options).without_samples()


@dataclass
class _SourceThumbnail:
    """A `Source` that keeps only its cover, small."""

    size: Size
    still: bool
    notes: tuple[str, ...]
    seconds: float | None
    start: float
    cover: int | None
    blank: bool
    jpeg: bytes

    @classmethod
    def read(cls, path: Path, limits: Limits, name: str | None) -> "_SourceThumbnail":
        source = read_source(path, limits, name)
        facts = source.size, source.still, source.notes, source.seconds, source.start, source.cover, source.blank
        return cls(*facts, _small_jpeg(source, source.cover or 0, THUMBNAIL_SIDE))

    def delayed(self, frames: int) -> "_SourceThumbnail":
        return replace(self, seconds=self.seconds and self.seconds + frames / FPS)

    def frame(self, index: int, size: Size, focus: Focus = CENTRE) -> np.ndarray:
        return resize_and_crop(Image.open(io.BytesIO(self.jpeg)), self.size, size, focus)
