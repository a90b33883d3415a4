"""The ranks' processes, from outside. Whatever goes wrong with one ends them all, so none is left in a collective."""

import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, cast

from warmtalk.errors import GenerationError
from warmtalk.parallel.messages import Failure, receive, send

PATIENCE = 600  # seconds without a word; reading the text encoder from a slow disk is the longest silence
GRACE = 1  # seconds in which a rank that the others have lost is seen to be dead


class RankProcesses:
    def __init__(self, size: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []
        # NCCL polls this file for as long as it runs. It has no name, so a caller that is killed leaves nothing behind.
        store = tempfile.TemporaryFile()  # noqa: SIM115
        self.meeting_place = Path(f"/proc/{os.getpid()}/fd/{store.fileno()}")
        self.end = weakref.finalize(self, _end, self.processes, self._lines, store)
        for _ in range(size):
            ours, theirs = socket.socketpair()
            for limit in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # a rank may freeze halfway through a message
                ours.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", PATIENCE, 0))
            self._lines.append(Connection(ours.detach()))
            with theirs:
                self.processes.append(_spawn(theirs.fileno(), size))

    def alive(self) -> bool:
        return all(process.poll() is None for process in self.processes)

    def tell(self, message: object, rank: int | None = None) -> None:
        """One rank, or all."""
        with self._or_end():
            for line in self._lines if rank is None else [self._lines[rank]]:
                send(line, message)

    def hear(self) -> object:
        """The next message from any rank."""
        with self._or_end():
            if not (ready := wait(self._lines, PATIENCE)):
                raise TimeoutError
            line = cast(Connection, ready[-1])  # rank 0 comes last, as it is the one that is never quiet for long
            message = receive(line)
            if isinstance(message, Failure):
                # A collective that has lost a rank raises on the others, and that is not the news.
                error = message.error or self._death() or self._error(self._lines.index(line), message.summary)
                error.add_note(message.traceback)
                raise error
            return message

    @contextmanager
    def _or_end(self) -> Iterator[None]:
        try:
            try:
                yield
            except (EOFError, OSError) as error:
                silence = GenerationError(f"The ranks said nothing for {PATIENCE} s, and were stopped.")
                raise self._death() or silence from error
        except BaseException:  # Ctrl-C too, which may have cut a message in two
            self.end()
            raise

    def _death(self) -> GenerationError | None:
        deadline = time.monotonic() + GRACE
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        for rank, process in enumerate(self.processes):
            if (code := process.poll()) is not None:
                how = f"it was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with {code}"
                return self._error(rank, how)
        return None

    def _error(self, rank: int, why: str) -> GenerationError:
        return GenerationError(f"Rank {rank} of {len(self.processes)} failed ({why}), so the others were stopped.")


def _spawn(line: int, ranks: int) -> subprocess.Popen[bytes]:
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "warmtalk.parallel.rank", str(line)],
        env=threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=None if "NCCL_DEBUG" in os.environ else subprocess.DEVNULL,  # gloo chatters there
        pass_fds=[line],
        start_new_session=True,  # where Ctrl-C does not reach it: it exits when its line closes
    )


def _end(processes: list[subprocess.Popen[bytes]], lines: list[Connection], store: IO[bytes]) -> None:
    for process in processes:
        process.kill()
    for process, line in zip(processes, lines, strict=False):
        process.wait()
        line.close()
    store.close()
