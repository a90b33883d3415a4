"""What the page shows of a form, however much of it is filled: the crop, the notes, the time, and what is wrong."""

import base64
import io
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from app.server.jobs.new_job import cold_start_notes
from app.server.service import Service
from warmtalk.config.geometry import CENTRE, Focus, Size
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, ResolvedSettings, Settings, parse_settings
from warmtalk.dubbing.tracking import track_face
from warmtalk.errors import InputError
from warmtalk.media.read.framing import framing, resize_and_crop
from warmtalk.media.read.recording import Recording, read_recording
from warmtalk.media.read.source import read_source
from warmtalk.request.request import Request
from warmtalk.request.validate import CheckedRequest, Readers, resolve_settings, validate

THUMBNAIL_SIDE = 480
WHOLE_FORM = "form"  # in place of a field's name
CACHED_FILES = 64


@dataclass
class Preview:
    problems: dict[str, str] = field(default_factory=dict)  # by field
    notes: dict[str, list[str]] = field(default_factory=dict)  # by field
    crop: dict[str, Any] | None = None
    video: dict[str, Any] | None = None
    shots: list[dict[str, Any]] | None = None  # with region face: see `FaceTrack.describe_shots`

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
        preview.crop = _crop(checked, resolved)
        preview.shots = checked.dub and checked.dub.track.describe_shots()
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
                "run_seconds": service.estimator.estimate(resolved, frames),
            }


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


def _crop(checked: CheckedRequest, settings: ResolvedSettings) -> dict[str, Any]:
    """Boxes are in fractions of the picture."""
    source = checked.source
    assert isinstance(source, _SourceThumbnail) and checked.crop
    size, focus = Size.parse(settings.size), settings.focus_point
    resized, generated = framing(source.size, size, focus)
    kept = (0, 0, *resized) if settings.region == "face" else np.add(checked.crop, generated[:2] * 2)
    return {
        "image": f"data:image/jpeg;base64,{base64.b64encode(source.jpeg).decode()}",
        "size": str(source.size if settings.region == "face" else settings.video_size),
        "focus": focus if settings.focus else None,
        "kept": np.divide(kept, [*resized, *resized]).tolist(),
        "speakers": [np.divide(box, [*source.size, *source.size]).tolist() for box in checked.boxes],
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
        small = Size(*(max(1, round(side * THUMBNAIL_SIDE / max(source.size))) for side in source.size))
        Image.fromarray(source.frame(source.cover or 0, small)).save(jpeg := io.BytesIO(), "JPEG", quality=80)
        facts = source.size, source.still, source.notes, source.seconds, source.start, source.cover, source.blank
        return cls(*facts, jpeg.getvalue())

    def delayed(self, frames: int) -> "_SourceThumbnail":
        return replace(self, seconds=self.seconds and self.seconds + frames / FPS)

    def frame(self, index: int, size: Size, focus: Focus = CENTRE) -> np.ndarray:
        return resize_and_crop(Image.open(io.BytesIO(self.jpeg)), self.size, size, focus)
