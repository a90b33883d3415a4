"""A rank's process. It loads and sends `RankReady`. Each job is then a `RankJob`, a `NextWindow` for each window, and
an `EndJob`. Only rank 0 sends progress and the windows.
"""

import gc
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

import torch

from warmtalk.config.profile import Profile
from warmtalk.config.windows import WindowSpec
from warmtalk.errors import WarmtalkError, describe
from warmtalk.media.footage import SourceWindow
from warmtalk.parallel.group import RankGroup
from warmtalk.parallel.messages import (
    BlocksLoaded,
    DecodedFrames,
    DropWindow,
    EndJob,
    NextWindow,
    RankFailure,
    RankJob,
    RankReady,
    WindowSpecWanted,
)
from warmtalk.parallel.split import split
from warmtalk.pipeline.core import Pipeline, Progress
from warmtalk.request.inputs import LiveFeed
from warmtalk.runtime.load import load_on_device
from warmtalk.runtime.verify import verify_split
from warmtalk.system.process import Parent
from warmtalk.weights.derived.artifacts import Artifacts


def serve(parent: Parent, group: RankGroup, rendezvous: Path, profile: Profile, artifacts: Artifacts) -> None:
    if "NCCL_DEBUG" in os.environ:  # NCCL logs to stdout, which is otherwise discarded
        os.dup2(2, 1)
    inbox, report = _RankInbox(parent), parent.send if group.rank == 0 else lambda _: None
    try:
        group.join(rendezvous)
        pipeline = load_on_device(profile, artifacts, on_block=lambda *counts: report(BlocksLoaded(*counts)))
        pipeline = split(pipeline, group)
        verify_split(pipeline, artifacts)
        gc.freeze()  # a full collection would walk all of torch, while every other rank waits
        parent.send(RankReady(pipeline.runtime, pipeline.describe()))
        while True:
            _run_job(pipeline, group, inbox, report)
            inbox.job_ended.clear()
            parent.send(EndJob())
    except Exception as error:
        expected = isinstance(error, WarmtalkError | torch.OutOfMemoryError)
        parent.send(RankFailure(error if expected else None, describe(error), traceback.format_exc()))
        Event().wait()  # to be ended with the others: a rank that is found dead is then always the cause


class _RankInbox:
    """Receives on a thread, so that the caller never waits for the GPU, and an `EndJob` is seen in mid-window."""

    def __init__(self, parent: Parent) -> None:
        self.messages: SimpleQueue[Any] = SimpleQueue()
        self.job_ended, self.window_dropped = Event(), Event()
        Thread(target=self._receive_all, args=(parent,), daemon=True).start()

    def _receive_all(self, parent: Parent) -> None:
        with suppress(EOFError, OSError):  # the caller is gone, and this process is about to be killed
            while True:
                match message := parent.receive():
                    case DropWindow():
                        self.window_dropped.set()
                        continue
                    case WindowSpec():
                        self.window_dropped.clear()
                    case EndJob():
                        self.job_ended.set()
                self.messages.put(message)


class _JobEndedError(Exception):
    pass


def _run_job(pipeline: Pipeline, group: RankGroup, inbox: _RankInbox, report: Callable[[object], None]) -> None:
    """One job, up to and including its `EndJob`."""

    def on_progress(progress: Progress) -> None:
        if group.any(inbox.job_ended.is_set()):  # all leave at the same block, or the rest would wait in a collective
            raise _JobEndedError
        report(progress)

    def live_windows() -> Iterator[WindowSpec]:
        report(WindowSpecWanted())
        while isinstance(message := inbox.messages.get(), WindowSpec):
            yield message
            report(WindowSpecWanted())
        inbox.messages.put(message)  # the `EndJob`, for the loop below

    def footage(_: object) -> Iterator[SourceWindow]:
        while True:
            yield request.source

    request: Any
    job: RankJob = inbox.messages.get()
    if job.live:
        live = LiveFeed(
            live_windows(),
            lambda: group.any(inbox.window_dropped.is_set()),
            lambda frames: report(DecodedFrames(frames)),
        )
        with suppress(_JobEndedError):
            for window in pipeline.windows(replace(job.inputs, live=live), None, on_progress):
                report(window)
        while not isinstance(inbox.messages.get(), EndJob):
            pass
        return
    windows = pipeline.windows(replace(job.inputs, footage=footage if job.dubs else None), job.resume, on_progress)
    while isinstance(request := inbox.messages.get(), NextWindow):
        with suppress(_JobEndedError, StopIteration):
            report(next(windows))
