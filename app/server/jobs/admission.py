"""What this server takes, and queueing each request once. The API and the page both submit through it."""

import shutil
import threading
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from app.server.jobs import intake
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import JobRecord
from app.server.jobs.submission import ConflictError, Submission
from warmtalk import speech
from warmtalk.config.profile import Profile
from warmtalk.config.residency import MemoryBudget, Workload
from warmtalk.config.settings import ResolvedSettings, Settings
from warmtalk.errors import InputError, QueueFullError
from warmtalk.request.validate import count_speakers
from warmtalk.system.digests import sha256_of


class Admission:
    def __init__(
        self,
        queue: JobQueue,
        queue_length: int,
        profile: Profile,
        voice: speech.Voice,
        takes_two_speakers: Callable[[], bool],
        budget: Callable[[], MemoryBudget | None],
    ) -> None:
        self._queue, self._queue_length, self._profile, self._voice = queue, queue_length, profile, voice
        self._takes_two_speakers, self._budget = takes_two_speakers, budget
        self._lock = threading.Lock()  # from the look for a key until the jobs are added

    def submit(self, request: Submission, client_left: Callable[[], bool] = lambda: False) -> JobRecord:
        """Check a request, queue a job for each of its takes, and return the first.

        A text is spoken later, as part of the job. Raises `CancelledError` if the client has left by the end.
        """
        self._check_roles(request)
        hashes = {role: sha256_of(request.folder / role) for role in request.names}
        if voices := self.choose_voices(request.settings, request.text):
            hashes = speech.with_text_hash(hashes, request.text, voices)
        if earlier := self._repeated(request, hashes):
            return earlier
        self.check_speakers(request.names, request.settings, request.text)
        self.check_takes(request.settings)
        if voices and not request.spoken:
            speech.check_text(request.text, *voices)
        folder, key = request.folder, request.idempotency_key
        job = intake.create_job(folder, request.names, request.settings, request.text, self._profile, request.notes)
        self.check_memory(job.settings, job.frames, count_speakers(request.names, request.settings, request.text))
        takes = intake.split_takes(replace(job, hashes=hashes, idempotency_key=key))
        with ExitStack() as stack:
            copies = [Path(stack.enter_context(self._queue.folders.incoming())) for _ in takes[1:]]
            for copy in copies:
                shutil.copytree(folder, copy, dirs_exist_ok=True)
            if client_left():
                raise CancelledError
            with self._lock:
                if earlier := self._repeated(request, hashes):
                    return earlier
                self._queue.add(takes, [folder, *copies])
        return takes[0]

    def check_room(self, idempotency_key: str | None) -> None:
        """Before an upload. A request that is repeated needs no room."""
        try:
            self._queue.check_room()
        except QueueFullError:
            if not self._job_of_key(idempotency_key):  # last, since its own twin may just have filled the queue
                raise

    def choose_voices(self, settings: Settings, text: str) -> list[speech.Voice]:
        if settings.voice and not text:
            raise InputError("voice has no effect without a text to speak.", "voice")
        return self._voice.choose(settings.voice, text) if text else []

    def check_speakers(self, roles: Collection[str], settings: Settings, text: str) -> None:
        if count_speakers(roles, settings, text) == 2 and not self._takes_two_speakers():
            causes = {"second_audio": "second_audio" in roles, "split_channels": settings.split_channels}
            field = next((name for name, given in (causes | {"boxes": settings.boxes}).items() if given), "text")
            self._profile.model_spec.check_two_speakers(field)
            subject = "A box around a speaker" if field == "boxes" else "A second speaker"
            raise InputError(f"{subject} needs an adapter that `warmtalk up --two-speakers` restores.", field)

    def check_takes(self, settings: Settings) -> None:
        if settings.takes > self._queue_length:
            raise InputError(f"takes must be at most {self._queue_length}, the length of this server's queue.", "takes")

    def check_memory(self, settings: ResolvedSettings, frames: int, speakers: int) -> None:
        """Until a worker has loaded, this is left to the worker, which refuses the job as it starts."""
        if budget := self._budget():
            budget.residency(Workload.of_job(settings, frames, speakers))

    def _check_roles(self, request: Submission) -> None:
        if "source" not in request.names:
            raise InputError("input_reference is missing: send a picture, or a video to dub.", "source")
        if "audio" in request.names and request.text and not request.spoken:
            raise InputError("Send audio or text, not both.", "text")
        if "audio" not in request.names and not request.text:
            raise InputError("audio is missing: send a recording, or text.", "audio")

    def _job_of_key(self, key: str | None) -> JobRecord | None:
        return next((job for job in self._queue.store.all() if key and job.idempotency_key == key), None)

    def _repeated(self, request: Submission, hashes: dict[str, str]) -> JobRecord | None:
        """The job that the same request has queued before, under the same key."""
        job, takes = self._job_of_key(request.idempotency_key), request.settings.each_take()
        if job and not (job.hashes == hashes and job.requested in takes and len(job.takes) == len(takes)):
            raise ConflictError(f"This Idempotency-Key was used for {job.id}, which has other files or settings.")
        return job
