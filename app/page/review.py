"""What the page says about a form: the crop, the speakers' boxes, the time it will take, and what is wrong."""

import base64
import html
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from PIL import Image

from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.intake import cold_start_notes, display_name
from app.server.service import Service
from warmtalk.config.limits import Limits
from warmtalk.config.settings import FPS, Box, Settings, Size, parse_settings
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.media.read.framing import framing, framing_notes
from warmtalk.media.read.masks import speaker_boxes, token_masks
from warmtalk.media.read.recording import read_recording
from warmtalk.media.read.source import read_source

PLACES = ("source", "audio", "second_audio", "summary")  # where on the page something can be said
PREVIEW_SIDE = 480
CHARACTERS_A_SECOND = 15  # of speech


class Upload(NamedTuple):
    path: Path
    name: str


@dataclass
class Review:
    service: Service
    files: dict[str, Upload]  # by role
    text: str
    given: dict[str, object]  # the settings
    said: dict[str, str] = field(default_factory=lambda: dict.fromkeys(PLACES, ""))  # HTML
    sound: bool = True  # nothing is wrong so far

    def check(self) -> Settings:
        profile, settings, resolved = self.service.profile, Settings(), None
        with self._at("summary"):
            settings = parse_settings(self.given)
        with self._at("source"):
            if upload := self._upload("source"):
                shown, preview, notes = _look(upload, profile.limits)
                resolved = settings.resolved(profile, shown)
                size = Size.parse(resolved.size)
                boxes = speaker_boxes(settings.boxes, shown) if "second_audio" in self.files else []
                self.said["source"] = _crop(preview, shown, size, boxes, [*notes, *framing_notes(shown, size)])
                if boxes:
                    with self._at("second_audio"):
                        token_masks(boxes, shown, size)
        lengths = [len(self.text) * FPS // CHARACTERS_A_SECOND] if self.text else []
        for role in ("audio", "second_audio"):
            with self._at(role):
                if upload := self._upload(role):
                    frames, notes = _listen(upload, profile.limits)
                    lengths.append(frames)
                    self.said[role] += _player(upload) + "".join(map(_line, notes))
        if self.sound and resolved and lengths:
            frames = max(1, sum(lengths) if settings.speaking == "in-turn" else max(lengths))
            line = f"{'About ' * bool(self.text)}{frames / FPS:.1f} s of video at {resolved.size}"
            if seconds := self.service.estimator.estimate(resolved, frames):
                line += f", made in about {_duration(seconds)}"
            self.said["summary"] = _line(f"{line}.", "estimate") + "".join(
                map(_line, cold_start_notes(resolved, profile))
            )
        return settings

    def submit(self) -> str:
        """The new job's id, or nothing if something was wrong."""
        settings = self.check()
        with self._at("source"):
            if "source" not in self.files:
                raise InputError("Add a picture, or a video to dub.")
        with self._at("audio"):
            if "audio" not in self.files and not self.text:
                raise InputError("Add a recording, or some text to speak.")
        if self.sound:
            with self._at("summary"), self.service.queue.incoming() as folder:
                for role, upload in self.files.items():
                    _place(upload.path, Path(folder, role))
                names = {role: upload.name for role, upload in self.files.items()}
                return self.service.submit(Path(folder), names, settings, self.text).id
        else:
            self.said["summary"] = self.said["summary"] or _line("Something above needs attention.", "problem")
        return ""

    def _upload(self, role: str) -> Upload | None:
        upload = self.files.get(role)
        if upload and not upload.path.exists():
            raise InputError(f"{upload.name} is no longer on the server: add it again.")
        return upload

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        try:
            yield
        except (WarmtalkError, *DISK_ERRORS) as error:
            self.sound = False
            self.said[place] = _line(
                str(error) if isinstance(error, WarmtalkError) else describe_disk_error(error), "problem"
            )


def uploaded(value: dict[str, str]) -> Upload:
    """From what Gradio sends for a file."""
    path = Path(value["path"])
    return Upload(path, display_name(value.get("orig_name") or "") or path.name)


def _place(upload: Path, target: Path) -> None:
    try:
        os.link(upload, target)
    except OSError:
        shutil.copyfile(upload, target)


@lru_cache(8)
def _look(upload: Upload, limits: Limits) -> tuple[Size, str, tuple[str, ...]]:
    """The source's size, all of its first frame as a small JPEG, and its notes."""
    source = read_source(upload.path, limits, upload.name)
    small = Size(*(max(1, round(side * PREVIEW_SIDE / max(source.size))) for side in source.size))
    Image.fromarray(source.frame(0, small)).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return source.size, f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}", source.notes


@lru_cache(32)
def _listen(upload: Upload, limits: Limits) -> tuple[int, tuple[str, ...]]:
    recording = read_recording(upload.path, limits, upload.name)
    return recording.frames, recording.notes


def _crop(preview: str, shown: Size, size: Size, boxes: list[Box], notes: list[str]) -> str:
    """The whole source, with what the video leaves out dimmed."""

    def place(box: tuple[int, int, int, int], within: Size) -> str:
        left, top, right, bottom = (100 * at / side for at, side in zip(box, within * 2, strict=True))
        return f'style="inset: {top:.2f}% {100 - right:.2f}% {100 - bottom:.2f}% {left:.2f}%"'

    resized, kept = framing(shown, size)
    speakers = "".join(f'<b class="speaker" {place(box, shown)}>{number}</b>' for number, box in enumerate(boxes, 1))
    lines = _line(f"The video shows the bright part, at {size}.", "lead") + "".join(map(_line, notes))
    return (
        f'<div class="crop"><div class="frame"><img alt="The crop" src="{preview}">'
        f'<b class="kept" {place(kept, resized)}></b>{speakers}</div><div>{lines}</div></div>'
    )


def _player(upload: Upload) -> str:
    """It hides itself if the browser cannot play the file."""
    address = f"gradio_api/file={quote(str(upload.path))}"
    return f'<audio controls preload="metadata" src="{address}" onerror="this.hidden = true"></audio>'


def _line(text: str, kind: str = "note") -> str:
    inert = html.escape(text).translate({ord(mark): f"&#{ord(mark)};" for mark in "${}`"})  # Gradio's are templates
    return f'<p class="{kind}" role="{"alert" if kind == "problem" else "status"}">{inert}</p>'


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
