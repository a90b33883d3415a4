"""The ranks' processes, from outside. Whatever goes wrong with one ends them all, so none is left in a collective."""

import logging
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from warmtalk.errors import GenerationError
from warmtalk.parallel.group import RankGroup
from warmtalk.parallel.messages import RankFailure
from warmtalk.system.process import Child, ChildError
from warmtalk.system.threads import thread_variables

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 600  # with no message; reading the text encoder from a slow disk is the longest silence
GRACE_SECONDS = 1  # in which a rank that the others have lost is seen to be dead


class RankProcesses:
    """Starts `rank.serve` with `arguments` on each rank. They end with `close`, or when this is garbage collected."""

    def __init__(self, size: int, *arguments: object, tiny: bool = False) -> None:
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        # NCCL polls this file for as long as it runs. It has no name, so a caller that is killed leaves nothing behind.
        store = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        rendezvous = Path(f"/proc/{os.getpid()}/fd/{store.fileno()}")
        env = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size))} | dict(os.environ)
        env |= thread_variables(tiny)
        warn_once = cache(log.warning)  # every rank has the same warnings

        def start(rank: int) -> Child:
            own = RankGroup(rank, size), rendezvous
            return Child(
                "warmtalk.parallel.rank:serve", *own, *arguments, env=env, on_warning=warn_once, show_stderr=True
            )

        self.children = [resources.enter_context(start(rank)) for rank in range(size)]

    def alive(self) -> bool:
        return all(child.alive() for child in self.children)

    def broadcast(self, message: object) -> None:
        for child in self.children:
            with self._closing_on_error(), self._naming(child):
                child.send(message)

    def receive(self) -> object:
        """The next message from any rank."""
        with self._closing_on_error():
            while ready := wait([child.fileno() for child in self.children], TIMEOUT_SECONDS):
                # Rank 0 comes last, as it is the one that is never quiet for long.
                child = next(child for child in reversed(self.children) if child.fileno() in ready)
                with self._naming(child), suppress(TimeoutError):  # which means that it sent only a warning
                    message = child.receive(timeout=0)
                    if isinstance(message, RankFailure):
                        raise self._cause(child, message)
                    return message
            raise GenerationError(f"The ranks sent nothing for {TIMEOUT_SECONDS} s, and were stopped.")

    def _cause(self, child: Child, failure: RankFailure) -> Exception:
        """A collective that has lost a rank raises on the others. The lost one is then the cause to report."""
        deadline = time.monotonic() + GRACE_SECONDS
        while not failure.error and self.alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        for dead in (each for each in self.children if not each.alive()):
            with self._naming(dead):
                list(dead.messages())  # ends on the error that says how it died
        error = failure.error or self._error(child, failure.summary)
        error.add_note(failure.traceback)
        return error

    def _error(self, child: Child, reason: object) -> GenerationError:
        rank, size = self.children.index(child), len(self.children)
        return GenerationError(f"Rank {rank} of {size} failed ({reason}), so the others were stopped.")

    @contextmanager
    def _naming(self, child: Child) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            raise self._error(child, error) from error

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C too, which may have cut a message in two
            self.close()
            raise
