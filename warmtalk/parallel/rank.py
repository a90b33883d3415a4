"""A rank's process. It hears a `Start`, and then for each job the `RankJob`, a `Go` for each window, and a `Stop`.

It answers the `Start` with `Ready` and each `Stop` with a `Stop`. Rank 0 also sends progress and the windows.
"""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NoReturn

import torch

from warmtalk.errors import WarmtalkError
from warmtalk.parallel.group import Group
from warmtalk.parallel.messages import Failure, Go, Loading, Notice, RankJob, Ready, Start, Stop, receive, send
from warmtalk.parallel.split import split
from warmtalk.pipeline.core import Pipeline, Progress
from warmtalk.pipeline.loading import load_on_device


class Line(logging.Handler):
    """To the caller, through two threads, so that the GPU never waits for it. It carries the library's warnings too."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection, self.stop_heard = connection, Event()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self.hear, self.send = self._inbox.get, self._outbox.put
        for work in (self._listen, self._post):
            Thread(target=work, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Notice(record.getMessage()))

    def _listen(self) -> NoReturn:
        try:
            while True:
                if isinstance(message := receive(self._connection), Stop):
                    self.stop_heard.set()
                self._inbox.put(message)
        finally:
            os._exit(1)  # the caller is gone, and the main thread may be deep in a collective

    def _post(self) -> None:
        with suppress(OSError):
            while True:
                send(self._connection, self._outbox.get())


class _StoppedError(Exception):
    pass


def serve(line: Line) -> NoReturn:
    start: Start = line.hear()
    group = start.group
    group.join(start.meeting_place)
    report = line.send if group.rank == 0 else lambda _: None
    pipeline = split(load_on_device(start.profile, start.prepared, on_block=lambda *at: report(Loading(*at))), group)
    gc.freeze()  # a full collection would walk all of torch, while every other rank waits
    line.send(Ready(pipeline.profile, pipeline.describe()))
    while True:
        _work(pipeline, group, line, report)
        line.stop_heard.clear()
        line.send(Stop())


def _work(pipeline: Pipeline, group: Group, line: Line, report: Callable[[object], None]) -> None:
    """One job, up to and with its `Stop`."""
    job: RankJob = line.hear()

    def on_progress(at: Progress) -> None:
        if group.any(line.stop_heard.is_set()):  # all leave at the same block, or the rest would wait in a collective
            raise _StoppedError
        report(at)

    windows = pipeline.windows(job.inputs, job.resume, on_progress)
    while isinstance(go := line.hear(), Go):
        if go.picture is not None:
            job.pictures[go.frame] = go.picture
        with suppress(_StoppedError, StopIteration):
            report(next(windows))
        job.pictures.pop(go.frame, None)


def main() -> None:
    line = Line(Connection(int(sys.argv[1])))
    logging.getLogger("warmtalk").addHandler(line)
    try:
        serve(line)
    except Exception as error:
        known = isinstance(error, WarmtalkError | torch.OutOfMemoryError)
        summary = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        line.send(Failure(error if known else None, summary, traceback.format_exc()))
        Event().wait()  # to be ended with the others: a rank that is found dead is then always the cause


if __name__ == "__main__":
    main()
