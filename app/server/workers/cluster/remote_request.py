"""A request with its files, for a machine that shares no disk with the queue.

A file travels in chunks through Ray's object store, which spills to disk, so no process ever holds the whole of one.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from app.server.workers.messages import RenderTask

CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class RemoteRequest:
    task: RenderTask  # with no files
    chunks: dict[str, list[ray.ObjectRef]]  # by role


def pack(task: RenderTask) -> RemoteRequest:
    return RemoteRequest(_with_files(task, {}), {role: _put(path) for role, path in task.request.files.items()})


def _with_files(task: RenderTask, files: dict[str, Path]) -> RenderTask:
    return replace(task, request=replace(task.request, files=files))


def _put(path: Path) -> list[ray.ObjectRef]:
    with path.open("rb") as file:
        return [ray.put(chunk) for chunk in iter(lambda: file.read(CHUNK_BYTES), b"")]


@contextmanager
def unpacked(remote: RemoteRequest) -> Iterator[RenderTask]:
    """The request, with files on this machine. They have no names, so a replica that is killed leaves none behind."""
    with ExitStack() as stack:
        files = {}
        for role, chunks in remote.chunks.items():
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(map(ray.get, chunks))
            file.flush()
            files[role] = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        yield _with_files(remote.task, files)
