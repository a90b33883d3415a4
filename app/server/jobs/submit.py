"""Queues each request once. The API and the page both submit through it."""

import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from app.server.jobs.new_job import create_job, split_takes
from app.server.jobs.queue import JobQueue
from app.server.jobs.record import JobRecord
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, QueueFullError
from warmtalk.request.checked import Capacity
from warmtalk.request.provenance import input_hashes
from warmtalk.request.request import Request
from warmtalk.speech import Voice


class ConflictError(InputError):
    """The request is valid, but does not fit the job that it names."""


def key_in_use(job: JobRecord) -> ConflictError:
    return ConflictError(f"This Idempotency-Key was used for {job.id}, which has other files or settings.")


class Submitter:
    def __init__(self, queue: JobQueue, profile: Profile, voice: Voice, capacity: Callable[[], Capacity]) -> None:
        self._queue, self._profile, self._voice, self._capacity = queue, profile, voice, capacity
        self._lock = threading.Lock()  # held from looking up a key until the jobs are added

    def submit(
        self,
        request: Request,
        folder: Path,
        key: str | None,
        notes: Sequence[str] = (),
        client_left: Callable[[], bool] = lambda: False,
        form_hash: str | None = None,
    ) -> JobRecord:
        """Check a request, queue a job for each of its takes, and return the first. A text is spoken later.

        Its files are in `folder`, from `JobFolders.incoming`. Raises `CancelledError` if the client has left.
        """
        if earlier := self._repeated(request, key):
            return earlier
        job = create_job(request, folder, self._profile, self._capacity(), notes)
        job = replace(job, hashes=input_hashes(request, self._voice), idempotency_key=key, form_hash=form_hash)
        takes = split_takes(job)
        with ExitStack() as stack:
            copies = [Path(stack.enter_context(self._queue.folders.incoming())) for _ in takes[1:]]
            for copy in copies:
                shutil.copytree(folder, copy, dirs_exist_ok=True)
            if client_left():
                raise CancelledError
            with self._lock:
                if earlier := self._repeated(request, key):
                    return earlier
                self._queue.add(takes, [folder, *copies])
        return takes[0]

    def check_room(self, key: str | None) -> None:
        """Before an upload. A request that is repeated needs no room."""
        try:
            self._queue.check_room()
        except QueueFullError:
            if not self.job_of_key(key):  # checked last, since the same request may just have filled the queue
                raise

    def job_of_key(self, key: str | None) -> JobRecord | None:
        return next((job for job in self._queue.store.all() if key and job.idempotency_key == key), None)

    def _repeated(self, request: Request, key: str | None) -> JobRecord | None:
        """The job that the same request has queued before, under the same idempotency key."""
        if not (job := self.job_of_key(key)):
            return None
        takes = request.settings.each_take()
        if (
            job.hashes != input_hashes(request, self._voice)
            or job.requested not in takes
            or len(job.takes) != len(takes)
        ):
            raise key_in_use(job)
        return job
