"""What a replica is called with. It shares no disk with the queue, so each brings its own inputs."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.queue import Queue

from app.server.workers.cluster.placement import on_this_node
from app.server.workers.local import LocalWorker
from app.server.workers.messages import Command, Commands, Emit, RenderTask, SessionRequest

CHUNK_BYTES = 2**24
MAX_QUEUED = 8  # commands; the rest wait in the server, which limits them


class RemoteJob:
    """Its files travel in chunks through Ray's object store, which spills to disk, so no process holds a whole one."""

    def __init__(self, task: RenderTask) -> None:
        self._task, self._chunks = task, {}
        for role, path in task.request.files.items():
            with path.open("rb") as file:
                self._chunks[role] = [ray.put(chunk) for chunk in iter(lambda: file.read(CHUNK_BYTES), b"")]

    def run_on(self, worker: LocalWorker, emit: Emit, stopped: Callable[[], bool]) -> None:
        """The copies of the files have no names, so a replica that is killed leaves none behind."""
        with ExitStack() as stack:
            files = {}
            for role, chunks in self._chunks.items():
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(map(ray.get, chunks))
                file.flush()
                files[role] = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            worker.render(replace(self._task, request=replace(self._task.request, files=files)), emit, stopped)


@dataclass(frozen=True)
class RemoteSession:
    """Serve cannot address one replica, so the replica pulls the session's `Commands` from a queue."""

    request: SessionRequest
    queue: Queue

    def run_on(self, worker: LocalWorker, emit: Emit, stopped: Callable[[], bool]) -> None:
        worker.run_session(self.request, emit, stopped, self)

    def __iter__(self) -> Iterator[Command]:
        with suppress(RayError):
            while True:
                yield self.queue.get()

    def close(self) -> None:
        ray.kill(cast(ActorHandle, self.queue.actor))  # which ends any call that waits on it, at either end


@contextmanager
def forwarded(request: SessionRequest, commands: Commands) -> Iterator[RemoteSession]:
    def forward() -> None:
        with suppress(RayError):
            for command in commands:
                remote.queue.put(command)

    remote = RemoteSession(request, Queue(MAX_QUEUED, on_this_node()))
    threading.Thread(target=forward, name="warmtalk-commands", daemon=True).start()
    try:
        yield remote
    finally:
        commands.close()
        remote.close()
