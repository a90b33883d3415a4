"""One replica: a `LocalWorker` on its node. It lives as long as that worker, and Serve replaces the two together."""

import asyncio
import os
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ray import serve
from ray.util.queue import Queue

from app.server.config import ServerConfig
from app.server.workers.cluster.remote import RemoteJob, RemoteSession
from app.server.workers.local import LocalWorker
from app.server.workers.messages import Emit, Report, WorkerDiedError, WorkerProgress, WorkerReady
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.errors import GenerationError, WarmtalkError

Failure = WarmtalkError | WorkerDiedError


@dataclass(frozen=True)
class StartupReport:
    """Serve cannot call a replica until it has started, so until then the replica puts these on a queue."""

    replica: str
    host: str
    two_speakers: bool  # whether its node has that adapter
    message: Report | WorkerReady | Failure


class Replica:
    def __init__(self, profile: Profile, serving: ServerConfig, reports: Queue) -> None:
        sender = serve.get_replica_context().replica_tag, socket.gethostname(), profile.has_two_speakers

        def report(message: Report | WorkerReady | Failure) -> None:
            reports.put(StartupReport(*sender, message))

        self._worker = LocalWorker(profile, serving)
        self._thread = ThreadPoolExecutor(1, "warmtalk-worker")  # only one, so a job waits for a cancelled one to stop
        try:
            check_weights_folder(profile)
            report(self._thread.submit(self._worker.start, report).result())
        except (WarmtalkError, WorkerDiedError) as failure:
            self._worker.kill()
            report(failure)
            raise

    async def check_health(self) -> None:
        if not self._worker.is_alive():
            raise WorkerDiedError("The replica's worker has died.")

    async def __call__(self, remote: RemoteJob | RemoteSession) -> AsyncIterator[Report | Failure]:
        """Reports, and perhaps a failure. Cancelling the call stops the job."""
        if not self._worker.is_alive():  # Serve would route to us for three more health checks
            os._exit(1)
        yield WorkerProgress(0)  # tells the queue that this replica has accepted the job
        loop, stop = asyncio.get_running_loop(), threading.Event()
        outbox: asyncio.Queue[Report | None] = asyncio.Queue()

        def emit(report: Report) -> None:
            loop.call_soon_threadsafe(outbox.put_nowait, report)

        outcome = loop.run_in_executor(self._thread, self._render, remote, emit, stop.is_set)
        outcome.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while report := await outbox.get():
                yield report
            if failure := await outcome:
                yield failure
        finally:
            stop.set()

    def _render(self, remote: RemoteJob | RemoteSession, emit: Emit, stopped: Callable[[], bool]) -> Failure | None:
        try:
            remote.run_on(self._worker, emit, stopped)
        except (WarmtalkError, WorkerDiedError) as failure:
            return failure
        except OSError as error:
            return GenerationError(
                f"The disk of {socket.gethostname()} could not take the job's files: {error.strerror}."
            )
        return None
