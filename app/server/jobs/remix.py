"""An earlier job's request, with changes."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from app.server.jobs.record import JobRecord
from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.script import TimedPrompt
from warmtalk.config.settings import Settings, override_settings
from warmtalk.errors import InputError
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.media.read.source import read_source
from warmtalk.request.model_record import model_change_notes
from warmtalk.request.request import Request


def remix(
    job: JobRecord,
    changes: Request,
    fields: Mapping[str, object],
    folder: Path,
    profile: Profile,
    locate: Callable[[str], Path],
) -> Request:
    """The job's request, with the files and text of `changes` and the settings in `fields`.

    `locate` finds the job's file of a role, or its "video". What is inherited is copied into `folder`.
    """
    if job.live and not (changes.text or "audio" in changes.files):
        raise InputError("A live session keeps no speech to remix: send audio, or a text.", "audio")
    given = {name for name, value in fields.items() if value not in ("", None)}
    text = changes.text or ("" if "audio" in changes.files else job.text or "")
    speaks_anew = bool(changes.text or changes.files.keys() & {"audio", *job.spoken_roles} or "voice" in given)
    outdated = ("audio", *job.spoken_roles) if speaks_anew and (text or job.text) else ()
    inherited = {role: (role, name) for role, name in job.names.items() if role not in outdated}  # its file, and name

    continues = "at" in given or "continue_from" in changes.files or job.is_cut_short
    before = replace(requested_settings(job, profile), seed=job.settings.seed)  # a random one has been drawn
    before = replace(before, voice=before.voice if text else None, at=None if continues else before.at)
    before = replace(before, subtitles=before.subtitles and "audio" not in changes.files)
    settings = override_settings(before, fields)
    if settings.at == 0 and "continue_from" not in changes.files:
        settings = replace(settings, at=None)
        inherited.pop("continue_from", None)
    elif continues:
        inherited["continue_from"] = "video", f"{job.id}.mp4"

    for role in inherited.keys() - changes.files.keys():
        shutil.copyfile(locate(inherited[role][0]), folder / role)
    names = {role: name for role, (_, name) in inherited.items()} | dict(changes.names)
    if continues and "continue_from" in names and "prompt" in given and "prompt_at" not in given:
        # An earlier timed prompt would outlast the new prompt.
        video = folder / "continue_from"
        kept = settings.at or read_source(video, profile.limits, names["continue_from"]).seconds or 0
        later = tuple(line for line in settings.prompt_at if TimedPrompt.parse(line).seconds > kept)
        settings = replace(settings, prompt_at=later)
    spoken = bool(text) and not speaks_anew and not job.needs_speech  # a voice need not say it the same way twice
    return Request({role: folder / role for role in names}, text, settings, names, spoken)


def requested_settings(job: JobRecord, profile: Profile) -> Settings:
    """A job of format 1 has only resolved settings. What the server would choose by itself counts as automatic."""
    if job.requested:
        return job.requested
    automatic = Settings(preset=job.settings.preset)
    used, resolved = asdict(job.settings), asdict(automatic.resolved(profile, Size.parse(job.settings.size)))
    chosen = {name: value for name, value in used.items() if value != resolved[name]}
    if profile.model_spec.has_fixed_window:  # those lengths were another model's
        chosen |= dict.fromkeys(("window", "first_window", "motion_frames"))
    return replace(automatic, **chosen)


def other_model_notes(job: JobRecord, request: Request, profile: Profile) -> list[str]:
    """For a remix that continues a video which has no record of its model. `validate` notes the others."""
    video = request.files.get("continue_from")
    if not video or request.name("continue_from") != f"{job.id}.mp4" or job.model_name in (None, profile.model):
        return []
    if "model" in read_provenance(video):
        return []
    return model_change_notes({"name": job.model_name}, profile, request.name("continue_from"))
