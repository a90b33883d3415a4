"""From a request to a new job's record."""

import secrets
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from app.server.jobs.disk import file_checksum
from app.server.jobs.folder import JobFolder
from app.server.jobs.record import DubVideo, JobRecord
from app.server.workers.messages import MODEL_NAME
from app.server.workers.samples import write_sample
from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FPS, ResolvedSettings, Settings
from warmtalk.config.windows import computed_frames
from warmtalk.media.read.clip import fit_within
from warmtalk.request.checked import Capacity
from warmtalk.request.prompts import store_prompts
from warmtalk.request.request import Request
from warmtalk.request.validate import validate
from warmtalk.system.atomic import write_atomically

THUMBNAIL_SIDE = 640

_reading = threading.Semaphore(4)  # an hour of audio takes a core and some hundreds of MB


def create_job(
    request: Request, folder: Path, profile: Profile, capacity: Capacity, notes: Sequence[str] = ()
) -> JobRecord:
    """Check the request, whose files are in `folder`, and add a thumbnail there. Raises `InputError`."""
    fields = record_fields(request, JobFolder(folder), profile, capacity)
    file_notes = [] if request.unspoken_text else fields["notes"]  # some depend on the length, so wait for the speech
    fields["notes"] = [*notes, *file_notes, *cold_start_notes(fields["settings"], profile)]
    return JobRecord(
        **fields,
        id=_new_id(),
        created_at=time.time(),
        requested=request.settings,
        model={MODEL_NAME: profile.model},
        live=request.live,
        text=request.text or None,
    )


def split_takes(job: JobRecord) -> list[JobRecord]:
    """A job for each take, with the seeds that a local run would use."""
    ids = [job.id, *(_new_id() for _ in range(job.settings.takes - 1))]
    takes = zip(ids, job.settings.each_take(), (job.requested or job.settings).each_take(), strict=True)
    return [replace(job, id=name, settings=settings, requested=asked, takes=ids) for name, settings, asked in takes]


def _new_id() -> str:
    return f"video_{secrets.token_hex(12)}"


def record_fields(request: Request, folder: JobFolder, profile: Profile, capacity: Capacity) -> dict[str, Any]:
    """The fields of a job's record that follow from its files. Writes its prompts and thumbnail, if need be."""
    with _reading:
        checked = validate(request, profile, capacity).or_raise()
        assert checked.source and checked.settings
        store_prompts(checked.settings, folder.path)
        if not folder.thumbnail.exists():
            size, focus = Size.parse(checked.settings.size), checked.settings.focus_point
            size = fit_within(checked.source.size, THUMBNAIL_SIDE) if checked.dub else size
            thumbnail = Image.fromarray(checked.source.frame(checked.source.cover or 0, size, focus))
            thumbnail = thumbnail if checked.dub else thumbnail.crop(checked.crop)
            thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            thumbnail.save(folder.thumbnail, quality=85)
    fields: dict[str, Any] = {
        "settings": checked.settings,
        "names": {role: request.name(role) for role in request.files},
        "frames": max(checked.frames, checked.kept_frames + 1),
        "kept_frames": checked.kept_frames,
        "windows": len(checked.windows),
        "subtitles": checked.subtitles,
        "notes": [text for _, text in checked.notes],
        "checksums": {path.name: file_checksum(path) for path in request.files.values()},
    }
    if checked.dub and checked.track:
        if not request.track:
            write_atomically(folder.track, checked.track.to_bytes())
        track, checksums = checked.dub.track, {folder.track.name: file_checksum(folder.track)}
        fields["checksums"] |= checksums
        size, clock = track.video_size, track.clock
        fields["dub"] = DubVideo(str(size), clock.frames, clock.seconds, computed_frames(checked.windows))
        fields["windows"] = len(checked.dub.fragments)
    return fields


def cold_start_notes(settings: ResolvedSettings, profile: Profile) -> list[str]:
    """A sentence if the job's shape is not one that the server warmed up."""
    size = Size.parse(settings.size)
    warm = Settings().resolved(profile, size)
    if size not in profile.default_sizes:
        subject = f"The size {size}"
    elif {settings.window, settings.first_window} - {warm.window, warm.first_window}:
        subject = "This length of window"
    else:
        return []
    return [f"{subject} was not warmed at start-up, so its first job may wait for kernels to compile."]


def warm_up(scratch: Path, profile: Profile) -> None:
    """The first request would otherwise spend a second or two on imports."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        files = write_sample(Path(folder), Size(32, 32), FPS)
        create_job(Request(files), Path(folder), profile, Capacity.of(profile))
