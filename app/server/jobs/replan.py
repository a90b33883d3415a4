"""After a restart: fit the jobs that were waiting to this server's model and profile, which may have changed.

A job's stored settings are those of the server that took it. What its user left open is chosen again here.
"""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from app.server.jobs.disk import DISK_ERRORS
from app.server.jobs.folder import JobFolder
from app.server.jobs.new_job import record_fields
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import UNFINISHED, JobRecord
from app.server.jobs.remix import requested_settings
from app.server.workers.messages import MODEL_NAME
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.request.checked import Capacity
from warmtalk.request.provenance import input_hashes

# The settings that the profile or the model fills in.
SERVER_DEFAULTS = ("size", "window", "first_window", "motion_frames", "schedule")


def replan(job: JobRecord, queue: JobQueue, profile: Profile, capacity: Capacity) -> None:
    """The job is left as it is, is given new settings with a note, or fails with the cause."""
    folder = queue.folders[job.id]
    if job.model_name in (None, profile.model):
        restart = "The server was restarted with other settings"
    else:
        restart = f"The job was queued for {job.model_name}, and the server now runs {profile.model}"
    with suppress(*DISK_ERRORS):  # a damaged or unreadable input is named when the job runs
        if not all(folder.is_intact(job, folder.path / name) for name in job.checksums):
            return
        try:
            queue.store.update(job.id, UNFINISHED, **_changes(job, folder, profile, capacity, restart))
        except WarmtalkError as error:
            field = error.field if isinstance(error, InputError) else None
            queue.finish(job.id, "failed", f"{restart}: {error}", error_field=field)


def _changes(job: JobRecord, folder: JobFolder, profile: Profile, capacity: Capacity, restart: str) -> dict[str, Any]:
    def with_new_notes(fields: dict[str, Any]) -> list[str]:
        """For example, that a retake now has other LoRAs than its first part. A text gets its notes when spoken."""
        new = [] if job.needs_speech else [note for note in fields["notes"] if note not in job.notes]
        return job.notes + new

    request, is_same_model = folder.request(job), job.model_name in (None, profile.model)
    if job.windows_done and is_same_model:  # its windows are kept, if this server can make more like them
        with suppress(InputError):
            fields = record_fields(replace(request, settings=job.settings), folder, profile, capacity)
            return {"notes": with_new_notes(fields)}

    # The stored settings stand for the rest: they have the seed that was drawn, and the prompts that were inherited.
    requested = requested_settings(job, profile)
    settings = Settings(**asdict(job.settings) | {name: getattr(requested, name) for name in SERVER_DEFAULTS})
    fields = record_fields(replace(request, settings=settings), folder, profile, capacity)
    changes: dict[str, Any] = {"notes": with_new_notes(fields)}
    if job.needs_speech and capacity.voice:  # the default voice may be another
        changes["hashes"] = input_hashes(request, capacity.voice)
    if is_same_model and (fields["settings"], fields["windows"]) == (job.settings, job.windows):
        return changes

    if fields["settings"].size != job.settings.size:
        folder.thumbnail.unlink(missing_ok=True)
        record_fields(replace(request, settings=settings), folder, profile, capacity)  # for the new thumbnail
    return changes | {
        **{name: fields[name] for name in ("settings", "frames", "kept_frames", "windows")},
        "notes": [*changes["notes"], _describe(job, fields["settings"], restart)],
        "model": {MODEL_NAME: profile.model},
        "windows_done": 0,
        "stream_bytes": 0,
        "resume_points": [],
    }


def _describe(job: JobRecord, settings: Settings, restart: str) -> str:
    old, new = asdict(job.settings), asdict(settings)
    changed = [f"{name} is now {new[name]}" for name in SERVER_DEFAULTS if new[name] != old[name]]
    note = f"{restart}: {', '.join(changed)}." if changed else f"{restart}."
    return f"{note} The job starts again from window 1." if job.windows_done else note
