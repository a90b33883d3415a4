"""A function of ours in a watched child process. Whatever can crash or hang on a GPU or a network runs in one.

    with Child("package.module:function", 1, 2) as child:      def function(parent: Parent, a, b):
        for message in child.messages(timeout=60):                 parent.send(a + b)
            ...

The child cannot outlive this process. Its warnings are logged here, its errors are raised here, and if it dies or
falls silent, that is a `ChildError` which says how.
"""

import ctypes
import logging
import math
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

from warmtalk.errors import WarmtalkError, describe
from warmtalk.system.packages import pin_sibling_packages

log = logging.getLogger(__name__)

STALLED_MESSAGE_SECONDS = 60  # a child may freeze halfway through reading or writing a message
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


class ChildError(WarmtalkError):
    """The child died, hung, or raised an error that is not a `WarmtalkError`. The message is a clause that says how."""


class ChildTimeoutError(ChildError):
    """The child sent nothing for too long, and was killed."""


class _Ended(NamedTuple):
    error: WarmtalkError | None


class Child:
    """Runs `target`, "module:function", with a `Parent` and `arguments`. Use it from one thread, except for `kill`.

    The child's output is kept only to explain its death, unless `show_stderr` lets that part through.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        on_warning: Callable[[str], None] = log.warning,
        show_stderr: bool = False,
    ) -> None:
        self.on_warning = on_warning
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        for limit in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", STALLED_MESSAGE_SECONDS, 0))
        self._connection = Connection(ours.detach())
        path = [*sys.path, str(Path(__file__).parents[2])]  # so that it runs this very copy of the project
        start = f"import sys; sys.path[:] = {path!r}; from {__name__} import _main; _main()"
        with theirs:
            self._process = _spawn(
                [sys.executable, "-P", "-c", start, target, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if show_stderr else self._output,
                stderr=None if show_stderr else self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # where Ctrl-C does not reach it: we say when it ends
            )
        self.pid = self._process.pid
        self.send(arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        """For `multiprocessing.connection.wait`, to watch several children at once."""
        return self._connection.fileno()

    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        try:
            _send(self._connection, message)
        except OSError as error:
            raise self._death() from error

    def receive(self, timeout: float = math.inf) -> Any:
        """The next message. Raises `TimeoutError` if none comes in time, and `EOFError` once the function returns."""
        deadline = time.monotonic() + timeout
        while True:
            was_alive = self.alive()
            try:
                has_message = self._connection.poll(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS))
                message = _receive(self._connection) if has_message else None
            except (EOFError, OSError) as error:
                raise self._death() from error
            if isinstance(message, _Ended):
                raise message.error or EOFError
            if isinstance(message, logging.LogRecord):
                self.on_warning(message.getMessage())
            elif has_message:
                return message
            elif not was_alive:  # a compiler that it started may hold the connection open
                raise self._death()
            elif time.monotonic() >= deadline:
                raise TimeoutError

    def messages(self, timeout: float = math.inf) -> Iterator[Any]:
        """Every message until the function returns. A child that is silent for `timeout` seconds is killed."""
        while True:
            try:
                message = self.receive(timeout)
            except EOFError:
                return
            except TimeoutError:
                self.kill()
                raise ChildTimeoutError(f"it sent nothing for {timeout:g} s") from None
            yield message

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()

    def _death(self) -> ChildError:
        try:
            status = self._process.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()
            return ChildError("it stopped answering")
        if status < 0:
            return ChildError(f"it was killed by {signal.Signals(-status).name}")
        self._output.seek(0)
        last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ChildError(last_line or f"it exited with {status}")


class Parent:
    """The child's end. `send` never blocks and may be called from any thread, so a GPU never waits for the parent."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="warmtalk-outbox", daemon=True)
        self._sender.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def poll(self, timeout: float = 0) -> bool:
        return self._connection.poll(timeout)

    def receive(self) -> Any:
        return _receive(self._connection)

    def _end(self, error: WarmtalkError | None) -> None:
        self.send(_Ended(error))
        self._sender.join()

    def _send_all(self) -> None:
        try:
            while True:
                _send(self._connection, message := self._outbox.get())
                if isinstance(message, _Ended):
                    return
        except Exception:  # with no way to report, carrying on would look like a hang
            traceback.print_exc()
            os._exit(1)


def _send(connection: Connection, message: object) -> None:
    """Arrays are sent straight from their memory: copying a window into a pickle would hold the GIL."""
    arrays: list[pickle.PickleBuffer] = []
    connection.send((pickle.dumps(message, 5, buffer_callback=arrays.append), len(arrays)))
    for array in arrays:
        connection.send_bytes(array.raw())


def _receive(connection: Connection) -> Any:
    pickled, arrays = connection.recv()
    return pickle.loads(pickled, buffers=[bytearray(connection.recv_bytes()) for _ in range(arrays)])


def _spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """From a thread that lasts as long as the child, because Linux kills it when the thread that started it ends."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def start_and_wait() -> None:
        try:
            started.set_result(subprocess.Popen(command, **options))
        except Exception as error:
            started.set_exception(error)
        else:
            with suppress(ChildProcessError):  # leaves the exit status for Popen to collect
                os.waitid(os.P_PID, started.result().pid, os.WEXITED | os.WNOWAIT)

    threading.Thread(target=start_and_wait, name="warmtalk-child", daemon=True).start()
    return started.result()


def _main() -> None:
    target, descriptor, parent_pid = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent_pid):  # it died before we could ask
        sys.exit(1)
    os.set_inheritable(int(descriptor), False)
    pin_sibling_packages()
    parent = Parent(Connection(int(descriptor)))
    forward_warnings = QueueHandler(parent._outbox)
    forward_warnings.setLevel(logging.WARNING)
    for package in {"warmtalk", target.partition(".")[0]}:
        logging.getLogger(package).addHandler(forward_warnings)
    try:
        arguments = parent.receive()
        resolve_name(target)(parent, *arguments)
    except WarmtalkError as error:
        parent._end(error)
    except Exception as error:
        crash = ChildError(describe(error))
        crash.add_note(traceback.format_exc())
        parent._end(crash)
    else:
        parent._end(None)
