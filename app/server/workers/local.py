"""A worker in a process of its own on this machine, so that no fault on the GPU takes the server with it."""

import subprocess
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

from app.server.workers.messages import Emit, Ready, Report, SpentWorkerError, WorkerDiedError, WorkRequest
from bootstrap.process import last_words, python_command
from warmtalk.config.profile import Profile
from warmtalk.errors import WarmtalkError

STOP_SECONDS = 0.02  # between looks at whether to stop


class LocalWorker:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, emit: Emit) -> Ready:
        self._connection, theirs = Pipe()
        with theirs:
            command = python_command("app.server.workers.process", theirs.fileno())
            # In a session of its own, where Ctrl-C does not reach it: the server says when it ends.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        return self._ask(self._profile, emit, lambda: False)

    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def make(self, order: WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> None:
        self._ask(order, emit, stopped)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _ask(self, request: Profile | WorkRequest, emit: Emit, stopped: Callable[[], bool]) -> Any:
        told = False
        try:
            self._connection.send(request)
            while True:
                if stopped() and not told:
                    self._connection.send("stop")
                    told = True
                if self._connection.poll(STOP_SECONDS):
                    message = self._connection.recv()
                    if isinstance(message, SpentWorkerError):
                        self.kill()
                    if isinstance(message, WarmtalkError):
                        raise message
                    if not isinstance(message, Report):
                        return message
                    emit(message)
                elif not self.alive():  # a compiler that it started may hold the connection open
                    raise EOFError
        except (EOFError, OSError) as error:
            raise WorkerDiedError(self._last_words()) from error

    def _last_words(self) -> str:
        assert self._process
        try:
            return last_words(self._process.wait(10), "")
        except subprocess.TimeoutExpired:
            self.kill()
            return "it stopped answering"
