"""From what a user sent to a job. The API and the page both come this way."""

import secrets
import time
from pathlib import Path

from PIL import Image

from app.server.jobs.folder import JobFolder
from app.server.jobs.store import JobRecord
from warmtalk.config.profile import Profile
from warmtalk.config.settings import ResolvedSettings, Settings, Size
from warmtalk.config.windows import plan_windows
from warmtalk.pipeline.inputs import read_inputs

THUMBNAIL_SIDE = 640


def plain_name(name: str) -> str:
    """A file's name as it is shown and logged: with no folders, and nothing that cannot be printed."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return "".join(letter if letter.isprintable() else " " for letter in name).strip()[-120:]


def check_job(files: Path, names: dict[str, str], settings: Settings, profile: Profile, notes: list[str]) -> JobRecord:
    """Read the files, each of which lies in `files` under its role, and add a thumbnail. Raises `InputError`."""
    second = files / "second_audio" if "second_audio" in names else None
    by_path = {files / role: name for role, name in names.items()}
    inputs = read_inputs(files / "source", files / "audio", settings, profile, second_audio=second, names=by_path)
    thumbnail = Image.fromarray(inputs.picture(0))
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    thumbnail.save(JobFolder(files).thumbnail, quality=85)
    return JobRecord(
        id=f"video_{secrets.token_hex(12)}",
        settings=inputs.settings,
        names=names,
        frames=inputs.frames,
        windows=len(plan_windows(inputs.frames, inputs.settings)),
        notes=[*notes, *inputs.notes, *unwarmed(inputs.settings, profile)],
        created_at=time.time(),
    )


def unwarmed(settings: ResolvedSettings, profile: Profile) -> list[str]:
    """A sentence if the job's shape is not one that the server warmed."""
    size = Size.parse(settings.size)
    warm = Settings().resolved(profile, size)
    if size not in profile.default_sizes:
        what = f"The size {size}"
    elif {settings.window, settings.first_window} - {warm.window, warm.first_window}:
        what = "This length of window"
    else:
        return []
    return [f"{what} was not warmed at start-up, so its first job may wait for kernels to compile."]
