"""Speaks the texts of queued jobs ahead of the GPU. Each is spoken in a child process, which a cancellation kills."""

import threading
import time
from dataclasses import replace

from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.new_job import record_fields
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import UNFINISHED, JobRecord
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.request.checked import Capacity
from warmtalk.request.request import Request
from warmtalk.speech import Voice, estimate_seconds
from warmtalk.speech.server import SERVER_TIMEOUT_SECONDS
from warmtalk.system.private import make_private
from warmtalk.system.process import Child, ChildError

SPEECH_THREADS = 4
POLL_SECONDS = 0.1


def speak_queued_texts(
    queue: JobQueue, profile: Profile, voice: Voice, closed: threading.Event, taken: set[str]
) -> None:
    """One thread's loop, until `closed`. The threads share `taken`, the jobs that they are speaking."""
    while job := _take(queue, closed, taken):
        try:
            if spoken := _speak(job, queue, voice, closed):
                make_private(queue.folders[job.id].path)
                request = replace(spoken, settings=job.settings)
                found = record_fields(request, queue.folders[job.id], profile, Capacity.of(profile))
                merged = {"notes": [*job.notes, *found["notes"]], "checksums": found["checksums"] | job.checksums}
                queue.store.update(job.id, UNFINISHED, **found | merged)
        except ChildError as cause:
            queue.finish(job.id, "failed", f"The process that speaks the text failed: {cause}.")
        except WarmtalkError as error:
            field = error.field if isinstance(error, InputError) else None
            queue.finish(job.id, "failed", str(error), error_field="text" if field in (None, "audio") else field)
        except DISK_ERRORS as error:
            queue.finish(job.id, "failed", describe_disk_error(error))
        finally:
            with queue.changed:
                taken.remove(job.id)
                queue.changed.notify_all()


def _take(queue: JobQueue, closed: threading.Event, taken: set[str]) -> JobRecord | None:
    with queue.changed:
        while not closed.is_set():
            for job in queue.store.unfinished():
                if job.needs_speech and job.id not in taken and job.id not in queue.held:
                    taken.add(job.id)
                    return job
            queue.changed.wait()
    return None


def _speak(job: JobRecord, queue: JobQueue, voice: Voice, closed: threading.Event) -> Request | None:
    """The job's request with its recordings, or None if the job was cancelled, or the server is stopping."""
    limit = 2 * SERVER_TIMEOUT_SECONDS + 4 * estimate_seconds(job.text or "")
    deadline = time.monotonic() + limit
    folder = queue.folders[job.id]
    with Child("app.server.workers.tts_process:speak_job", folder.request(job), voice, folder.path) as child:
        while not closed.is_set() and (current := queue.store.get(job.id)) and not current.finished:
            if time.monotonic() > deadline:
                raise ChildError(f"it had not finished after {limit:.0f} s")
            try:
                answer = child.receive(POLL_SECONDS)
            except TimeoutError:
                continue
            if isinstance(answer, OSError):
                raise answer
            return answer
    return None
