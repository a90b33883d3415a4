"""A live session's commands, on their way to its replica. Serve cannot address one, so it pulls them from a queue."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.queue import Queue

from app.server.workers.cluster.placement import on_this_node
from app.server.workers.messages import Command, Commands, SessionRequest

MAX_QUEUED = 8  # the rest wait in the server, which limits them


@dataclass(frozen=True)
class RemoteSession:
    """To the replica, these are the session's `Commands`."""

    request: SessionRequest
    queue: Queue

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
