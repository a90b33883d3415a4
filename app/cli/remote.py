"""`warmtalk generate --server`: queueing requests, and fetching their videos. The server checks and speaks them."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from app.cli.terminal import console, progress_bar, written_files
from warmtalk.client import Client, JobJson
from warmtalk.errors import InputError, QueueFullError, UnavailableError
from warmtalk.request.model_record import ModelRecord
from warmtalk.request.request import Request
from warmtalk.speech import Voice

ROOM_POLL_SECONDS = 1

Reporting = Callable[[str], AbstractContextManager]


class Server(NamedTuple):
    url: str
    detach: bool = False  # only queue the jobs

    def voice(self) -> Voice:
        """The server's voices, to tell whether a video was spoken in them. They are never asked to speak here."""
        speech = self._status()["speech"]
        url = "http://speech-server" if speech["engine"] == "server" else None
        return Voice(voice=speech["voice"], voices=tuple(speech["voices"]), model=speech["model"], url=url)

    def model_record(self) -> ModelRecord:
        return self._status()["model"]

    def _status(self) -> dict[str, Any]:
        with Client(self.url) as client:
            if "model" not in (status := client.status()):
                raise UnavailableError(f"The server at {self.url} is older than this client: upgrade it.")
            return status


class BatchVideo(NamedTuple):
    """One take of one entry of a batch."""

    label: str
    request: Request
    output: Path
    digest: str = ""  # the same whenever a batch asks a server for this video


def run_request(server: Server, request: Request, outputs: list[Path], overwrite: bool) -> None:
    """`outputs` has a path for each take, or none for a job that is detached."""
    with Client(server.url) as client:
        with progress_bar("Uploading"):
            queued = client.submit_request(request)
        job_ids = queued["takes"]
        if server.detach:
            for note in queued["notes"]:
                console.print(note, style="yellow")
            print(*job_ids, sep="\n")
            console.print(f"Queued. Fetch it with: warmtalk jobs get {job_ids[0]} -o FILE --server {server.url}")
            return
        with client.cancel_on_interrupt(job_ids):
            console.print(f"Queued {', '.join(job_ids)}.")
            for job_id, output in zip(job_ids, outputs, strict=True):
                fetch(client, job_id, output, overwrite)


def fetch(client: Client, job_id: str, output: Path, overwrite: bool) -> None:
    with progress_bar("") as show:
        job = client.wait(job_id, show)
        show(1, "Downloading")
        client.download(job_id, output, overwrite=overwrite)
    seed, seconds = job["settings"]["seed"], job["run_seconds"] or 0
    written = written_files(output, job["settings"].get("subtitles", False))
    console.print(f"Wrote {written} with seed {seed}, in {seconds:.1f} s on {client.url}.")


def run_batch(
    server: Server,
    videos: list[BatchVideo],
    reporting: Reporting,
    is_made: Callable[[BatchVideo], bool],
    overwrite: bool,
) -> None:
    """Keeps the server's queue as full as it may be. An error within `reporting(label)` fails only that video."""
    with Client(server.url) as client:
        batch = _QueuedBatch(client, reporting, is_made, overwrite)
        batch.adopt(videos)
        with client.cancel_on_interrupt(batch.submitted):
            batch.fill_queue()
            if not server.detach:
                batch.fetch_all()
                return
    for _, job_id in batch.queued:
        print(job_id)
    console.print(
        f"{len(batch.queued)} of {len(videos)} videos are on the server"
        + (f", and {len(batch.waiting)} found no room in its queue" if batch.waiting else "")
        + ". The same command without --detach finishes the batch."
    )


@dataclass
class _QueuedBatch:
    client: Client
    reporting: Reporting
    is_made: Callable[[BatchVideo], bool]
    overwrite: bool
    waiting: deque[tuple[BatchVideo, str]] = field(default_factory=deque)  # each with its idempotency key
    queued: deque[tuple[BatchVideo, str]] = field(default_factory=deque)  # each with its job's id
    submitted: list[str] = field(default_factory=list)  # by this run
    adopted: set[str] = field(default_factory=set)  # from an earlier one

    def adopt(self, videos: list[BatchVideo]) -> None:
        """Take over the jobs of an earlier run. One that failed or was cancelled is queued again, under a new key."""
        newest: dict[str, JobJson] = {}
        for job in self.client.list():
            newest.setdefault((job["idempotency_key"] or "").partition(".")[0], job)
        for video in videos:
            if (earlier := newest.get(video.digest)) and earlier["status"] not in ("failed", "cancelled"):
                console.print(f"{video.label} is on the server already, as {earlier['id']}.")
                self.queued.append((video, earlier["id"]))
                self.adopted.add(earlier["id"])
            else:
                self.waiting.append((video, f"{video.digest}.{earlier['id'] if earlier else 'first'}"))

    def fill_queue(self) -> None:
        while self.waiting and self.client.status()["room"]:
            video, key = self.waiting.popleft()
            with self.reporting(video.label):
                try:
                    job_id = self.client.submit_request(video.request, key)["id"]
                except QueueFullError:  # someone else was quicker
                    self.waiting.appendleft((video, key))
                    return
                self.submitted.append(job_id)
                self.queued.append((video, job_id))
                console.print(f"Queued {video.label} as {job_id}.")

    def fetch_all(self) -> None:
        while self.queued or self.waiting:
            if self.queued:
                video, job_id = self.queued.popleft()
                with self.reporting(video.label):
                    self._fetch(video, job_id)
                self.fill_queue()
                continue
            console.print("Waiting for room in the server's queue.")
            while self.waiting and not self.queued:
                time.sleep(ROOM_POLL_SECONDS)
                self.fill_queue()

    def _fetch(self, video: BatchVideo, job_id: str) -> None:
        """An earlier run's job is queued again if its video has been lost or damaged, or is another model's."""
        is_adopted = job_id in self.adopted
        try:
            fetch(self.client, job_id, video.output, self.overwrite)
        except (InputError, UnavailableError) as error:
            if not is_adopted:
                raise
            cause = str(error)
        else:
            if not is_adopted or self.is_made(video):
                return
            cause = f"{job_id} was made before the server's model changed."
        console.print(f"{video.label} is queued again. {cause}", style="yellow")
        self.waiting.append((video, f"{video.digest}.{job_id}"))
