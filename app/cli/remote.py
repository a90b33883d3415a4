"""`warmtalk generate --server`: queueing requests, and fetching their videos. The server checks and speaks them."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from app.cli.terminal import console, progress_bar
from warmtalk.client import Client, JobJson
from warmtalk.errors import QueueFullError
from warmtalk.request.request import Request
from warmtalk.speech import Voice

ROOM_POLL_SECONDS = 1

Reporting = Callable[[str], AbstractContextManager]


class Server(NamedTuple):
    url: str
    detach: bool = False  # only queue the jobs

    def voice(self) -> Voice:
        """The server's voices, to tell whether a video was spoken in them. They are never asked to speak here."""
        with Client(self.url) as client:
            speech = client.status()["speech"]
        url = "http://speech-server" if speech["engine"] == "server" else None
        return Voice(voice=speech["voice"], voices=tuple(speech["voices"]), model=speech["model"], url=url)


class BatchVideo(NamedTuple):
    """One take of one entry of a batch."""

    label: str
    request: Request
    output: Path
    digest: str = ""  # the same whenever a batch asks a server for this video


def run_request(server: Server, request: Request, outputs: list[Path]) -> None:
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
                fetch(client, job_id, output)


def fetch(client: Client, job_id: str, output: Path) -> None:
    with progress_bar("") as show:
        job = client.wait(job_id, show)
        show(1, "Downloading")
        client.download(job_id, output)
    seed, seconds = job["settings"]["seed"], job["run_seconds"] or 0
    console.print(f"Wrote {output} with seed {seed}, in {seconds:.1f} s on {client.url}.")


def run_batch(server: Server, videos: list[BatchVideo], reporting: Reporting) -> None:
    """Keeps the server's queue as full as it may be. An error within `reporting(label)` fails only that video."""
    with Client(server.url) as client:
        batch = _QueuedBatch(client, reporting)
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
    waiting: deque[tuple[BatchVideo, str]] = field(default_factory=deque)  # each with its idempotency key
    queued: deque[tuple[BatchVideo, str]] = field(default_factory=deque)  # each with its job's id
    submitted: list[str] = field(default_factory=list)  # by this run

    def adopt(self, videos: list[BatchVideo]) -> None:
        """Take over the jobs of an earlier run. One that failed or was cancelled is queued again, under a new key."""
        newest: dict[str, JobJson] = {}
        for job in self.client.list():
            newest.setdefault((job["idempotency_key"] or "").partition(".")[0], job)
        for video in videos:
            if (earlier := newest.get(video.digest)) and earlier["status"] not in ("failed", "cancelled"):
                console.print(f"{video.label} is on the server already, as {earlier['id']}.")
                self.queued.append((video, earlier["id"]))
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
                    fetch(self.client, job_id, video.output)
                self.fill_queue()
                continue
            console.print("Waiting for room in the server's queue.")
            while self.waiting and not self.queued:
                time.sleep(ROOM_POLL_SECONDS)
                self.fill_queue()
