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

from app.server.workers.cluster.remote_request import RemoteRequest, unpacked
from app.server.workers.local import LocalWorker
from app.server.workers.messages import Emit, Ready, Report, WorkerDiedError, WorkerProgress
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.errors import GenerationError, WarmtalkError

Failure = WarmtalkError | WorkerDiedError


@dataclass(frozen=True)
class Letter:
    """How a replica's start-up is going. Serve can ask a replica nothing until that is over, so it writes."""

    replica: str
    host: str
    two_speakers: bool  # whether its node has that adapter
    news: Report | Ready | Failure


class Replica:
    def __init__(self, profile: Profile, mailbox: Queue) -> None:
        sender = serve.get_replica_context().replica_tag, socket.gethostname(), profile.has_two_speakers

        def write(news: Report | Ready | Failure) -> None:
            mailbox.put(Letter(*sender, news))

        self._worker = LocalWorker(profile)
        # The worker ends with the thread that started it. And with one thread, a job waits for a cancelled one to stop.
        self._thread = ThreadPoolExecutor(1, "warmtalk-worker")
        try:
            check_weights_folder(profile)
            write(self._thread.submit(self._worker.start, write).result())
        except (WarmtalkError, WorkerDiedError) as failure:
            self._worker.kill()
            write(failure)
            raise

    async def check_health(self) -> None:
        if not self._worker.alive():
            raise WorkerDiedError("The replica's worker has died.")

    async def __call__(self, parcel: RemoteRequest) -> AsyncIterator[Report | Failure]:
        """Reports, and perhaps a failure. Cancelling the call stops the job."""
        if not self._worker.alive():  # Serve would route to us for three more health checks
            os._exit(1)
        yield WorkerProgress(0)  # the job is ours now
        loop, stop = asyncio.get_running_loop(), threading.Event()
        outbox: asyncio.Queue[Report | None] = asyncio.Queue()

        def emit(report: Report) -> None:
            loop.call_soon_threadsafe(outbox.put_nowait, report)

        outcome = loop.run_in_executor(self._thread, self._make, parcel, emit, stop.is_set)
        outcome.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while report := await outbox.get():
                yield report
            if failure := await outcome:
                yield failure
        finally:
            stop.set()

    def _make(self, parcel: RemoteRequest, emit: Emit, stopped: Callable[[], bool]) -> Failure | None:
        try:
            with unpacked(parcel) as order:
                self._worker.make(order, emit, stopped)
        except (WarmtalkError, WorkerDiedError) as failure:
            return failure
        except OSError as error:
            return GenerationError(
                f"The disk of {socket.gethostname()} could not take the job's files: {error.strerror}."
            )
        return None
