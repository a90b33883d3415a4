"""A step's heavy part runs in a subprocess: a crash there is survived, and its GPU memory is free again afterwards."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from bootstrap.process import last_words, python_command
from bootstrap.restore.step import Event, Note, StepContext, StepProgress
from warmtalk.config.profile import Profile
from warmtalk.errors import WarmtalkError

SILENCE = 20 * 60  # seconds without a word, after which a worker is taken to hang


class WorkerError(WarmtalkError):
    """The subprocess crashed, hung or raised."""


class StepChannel:
    """A worker's line to its step."""

    def __init__(self, step: str, connection: Connection) -> None:
        self._step, self.send = step, connection.send

    def progress(self, label: str, unit: str) -> Callable[[int, int], None]:
        return lambda done, total: self.send(StepProgress(self._step, label, done, total, unit))

    def warn(self, text: str) -> None:
        self.send(Note(self._step, text, warning=True))


def from_worker(context: StepContext, work: str, *arguments: Any, patience: float = SILENCE) -> Iterator[Any]:
    """Call `work`, "module:function", with a `StepChannel`, the profile and `arguments`. Yields what it sends."""
    # Stand-ins too are read from their files. The memory budget is for serving: the 16-bit model needs more.
    profile = replace(context.profile, weights=context.profile.weights_folder, gpu_memory_gb=None, cuda_graphs=False)
    reading, writing = os.pipe()
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as output, Connection(reading) as connection:
        pickle.dump((context.step, work, profile, arguments), job)
        job.seek(0)
        command, environment = python_command(__name__, writing), kernel_caches(profile) | dict(os.environ)
        try:
            process = subprocess.Popen(
                command, stdin=job, stdout=output, stderr=output, pass_fds=[writing], env=environment
            )
        finally:
            os.close(writing)
        try:
            yield from _listen(connection, context.on_event, patience)
            process.wait()
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            output.seek(0)
            raise WorkerError(
                f"The worker stopped: {last_words(process.returncode, output.read().decode(errors='replace'))}"
            )


def kernel_caches(profile: Profile) -> dict[str, str]:
    """The variables that keep compiled kernels in the workspace, where they outlive the machine."""
    cache = profile.paths.kernel_cache.resolve()
    return {"TRITON_CACHE_DIR": str(cache / "triton"), "WARMTALK_KERNEL_CACHE": str(cache / "cuda")}


def _listen(connection: Connection, on_event: Callable[[Event], None], patience: float) -> Iterator[Any]:
    while connection.poll(patience):
        try:
            message = connection.recv()
        except EOFError:
            return
        if isinstance(message, WarmtalkError):
            raise WorkerError(str(message))
        if isinstance(message, Note | StepProgress):
            on_event(message)
        else:
            yield message
    raise WorkerError(f"The worker said nothing for {patience / 60:.0f} minutes, and was stopped.")


def _main() -> None:
    from pkgutil import resolve_name

    step, work, profile, arguments = pickle.load(sys.stdin.buffer)
    voice = StepChannel(step, Connection(int(sys.argv[1])))

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            voice.warn(record.getMessage())

    logging.getLogger("warmtalk").addHandler(Forward(logging.WARNING))
    try:
        resolve_name(work)(voice, profile, *arguments)
    except Exception as error:
        sentence = str(error) if isinstance(error, WarmtalkError) else describe(error)
        voice.send(WarmtalkError(sentence))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


if __name__ == "__main__":
    _main()
