"""A worker in a child process, so that no GPU fault can take the server down, and a watchdog for its hangs."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from app.server.config import ServerConfig
from app.server.workers.messages import (
    CancelRequest,
    Commands,
    Emit,
    Heartbeat,
    RenderTask,
    Report,
    RequestEnded,
    SessionRequest,
    WorkerDiedError,
    WorkerReady,
    WorkerWarning,
    forward_passes,
)
from warmtalk.config.profile import Profile
from warmtalk.errors import WarmtalkError
from warmtalk.system.process import Child, ChildError

log = logging.getLogger(__name__)

CANCEL_POLL_SECONDS = 0.02
STARTUP_STALL_SECONDS = 1800  # a network volume can be very slow
GRAPH_REPLAY_SECONDS = 30  # allowed for each forward pass under `cuda_graphs`, which report progress only by window


class LocalWorker:
    """`start`, `render` and `run_session` are called from one thread. The other methods are thread-safe."""

    def __init__(self, profile: Profile, serving: ServerConfig) -> None:
        self._profile, self._serving = profile, serving
        self._child: Child | None = None
        self._warm = False
        # Monotonic times. The last two are infinite while there is no request, and no cancellation.
        self._last_message, self._last_progress, self._cancelled_at = 0.0, math.inf, math.inf
        self._stall_seconds: float = STARTUP_STALL_SECONDS

    def spawn(self) -> None:
        """Start the process, which imports its libraries but leaves the GPU alone until `start`."""
        if self._child:
            self._reader.join()
            self._child.close()
        self._warm = False
        inbox = self._inbox = SimpleQueue[object]()
        self._child = Child(
            "app.server.workers.process:main", on_warning=lambda text: inbox.put(WorkerWarning(text)), show_stderr=True
        )
        self._reader: threading.Thread = threading.Thread(target=self._read, args=[self._child], daemon=True)
        self._reader.start()

    def start(self, emit: Emit) -> WorkerReady:
        """Load and warm up the models. Raises `WorkerDiedError`, or a `WarmtalkError` if a retry would not help."""
        if not self.is_alive():
            self.spawn()
        self._send((self._profile, self._serving.live_preset))
        ready: WorkerReady = self._await_answer(emit, lambda: False, STARTUP_STALL_SECONDS)
        self._warm = True
        return ready

    def render(self, request: RenderTask, emit: Emit, stopped: Callable[[], bool]) -> None:
        replays = forward_passes(request.settings) if self._profile.cuda_graphs else 0
        self._send(request)
        self._conclude(self._await_answer(emit, stopped, self._serving.stall_seconds + replays * GRAPH_REPLAY_SECONDS))

    def run_session(self, request: SessionRequest, emit: Emit, stopped: Callable[[], bool], commands: Commands) -> None:
        def forward() -> None:
            for command in commands:
                self._send(command)

        def has_stopped() -> bool:
            if stopped():
                commands.close()
            return not forwarder.is_alive()  # until then, only that thread may send

        self._send(request)
        (forwarder := threading.Thread(target=forward, name="warmtalk-commands", daemon=True)).start()
        try:
            stall_seconds = self._serving.stall_seconds + self._serving.live_silence_seconds
            self._conclude(self._await_answer(emit, has_stopped, stall_seconds))
        finally:
            commands.close()
            forwarder.join()
            self._send(CancelRequest())

    def is_alive(self) -> bool:
        return self._child is not None and self._child.alive()

    def is_stalled(self) -> bool:
        """Whether the worker is a third of the way to being replaced."""
        return self._why_hung(patience=1 / 3) is not None

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    def _conclude(self, ended: RequestEnded) -> None:
        if ended.models_lost:
            self.kill()
        if ended.error:
            raise ended.error

    def _await_answer(self, emit: Emit, stopped: Callable[[], bool], stall_seconds: float) -> Any:
        """Emit a request's reports until the final answer, which is returned."""
        self._last_progress, self._stall_seconds = time.monotonic(), stall_seconds
        try:
            while True:
                if self._cancelled_at == math.inf and stopped():
                    self._cancelled_at = time.monotonic()
                    self._send(CancelRequest())
                try:
                    message = self._inbox.get(timeout=CANCEL_POLL_SECONDS)
                except Empty:
                    if cause := self._why_hung():
                        raise self._kill_hung(cause) from None
                    continue
                if isinstance(message, Exception):
                    raise message
                if not isinstance(message, Report):
                    return message
                emit(message)
                self._last_progress = time.monotonic()
        finally:
            self._last_progress = self._cancelled_at = math.inf

    def _why_hung(self, patience: float = 1) -> str | None:
        """A clause, if the worker has used up that share of one of its time limits."""
        now, limit = time.monotonic(), self._serving.unresponsive_seconds
        if self._warm and now - self._last_message > patience * limit:  # loading can block its heartbeats
            return f"it did not answer for {limit:g} s"
        if now - self._cancelled_at > patience * limit:
            return f"it ignored a cancellation for {limit:g} s"
        if now - self._last_progress > patience * self._stall_seconds:
            return f"it made no progress for {self._stall_seconds:g} s"
        return None

    def _kill_hung(self, cause: str) -> WorkerDiedError:
        log.warning("Killing the worker, because %s.", cause)
        self.kill()
        return WorkerDiedError(cause)

    def _send(self, message: object) -> None:
        assert self._child
        with suppress(ChildError):  # the reader reports the death, and knows its cause better
            self._child.send(message)

    def _read(self, child: Child) -> None:
        """A thread that moves the worker's messages to the inbox, and last of all the error that it ended with."""
        while True:
            try:
                message = child.receive(timeout=0.5)
            except TimeoutError:
                if self._last_progress == math.inf and (cause := self._why_hung()):  # it froze while idle
                    return self._inbox.put(self._kill_hung(cause))
            except WarmtalkError as error:
                child.kill()
                for traceback in getattr(error, "__notes__", []):
                    log.error(traceback)
                return self._inbox.put(WorkerDiedError(str(error)) if isinstance(error, ChildError) else error)
            else:
                self._last_message = time.monotonic()
                if not isinstance(message, Heartbeat):
                    self._inbox.put(message)
