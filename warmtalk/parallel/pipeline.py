"""A pipeline whose work is done by a process for each GPU."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, repeat
from typing import TypeVar

import torch

from warmtalk.backends.build import OnBlock
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, UnavailableError, WarmtalkError
from warmtalk.parallel.messages import (
    BlocksLoaded,
    DecodedFrames,
    DropWindow,
    EndJob,
    NextWindow,
    RankJob,
    RankReady,
    WindowSpecWanted,
)
from warmtalk.parallel.processes import RankProcesses
from warmtalk.pipeline.core import Pipeline, Progress, Window, WindowState
from warmtalk.request.inputs import Inputs, LiveFeed
from warmtalk.weights.derived.artifacts import Artifacts

log = logging.getLogger(__name__)

Message = TypeVar("Message")
OnProgress = Callable[[Progress], None]


class ParallelPipeline(Pipeline):
    def __init__(self, profile: Profile, artifacts: Artifacts, on_block: OnBlock | None = None) -> None:
        if 0 < (found := torch.cuda.device_count()) < profile.gpus:
            raise UnavailableError(f"--gpus asks for {profile.gpus} GPUs, and this machine shows {found}.")
        if not found:
            log.warning("The %d ranks run on the CPU, because there is no CUDA GPU.", profile.gpus)
        self.profile, self._artifacts, self._busy = profile, artifacts, False
        self._start(on_block)

    def describe(self) -> str:
        return f"{self._description}, {self.profile.gpus} ranks"

    def is_loaded(self) -> bool:
        return self.ranks.alive()

    def windows(
        self, inputs: Inputs, resume: WindowState | None = None, on_progress: OnProgress = lambda _: None
    ) -> Iterator[Window]:
        if self._busy:
            raise GenerationError("This pipeline is in the middle of another job: finish or close that one first.")
        if not self.is_loaded():
            log.warning("The ranks are no longer running, so they are started again.")
            self.ranks.close()
            self._start()
        if self.runtime.budget:  # a rank that refused the job would take the others down
            self.runtime.budget.residency(inputs.workload)
        self._busy = True
        try:
            if inputs.live:
                yield from self._live_windows(inputs, inputs.live, on_progress)
            else:
                yield from self._planned_windows(inputs, resume, on_progress)
        finally:
            self._busy = False
            self._end_job()

    def _planned_windows(self, inputs: Inputs, resume: WindowState | None, on_progress: OnProgress) -> Iterator[Window]:
        window_specs = inputs.planned_windows()[resume.windows_done if resume else 0 :]
        job = RankJob(_for_ranks(inputs), resume, dubs=not inputs.still)
        # A source video is read here, once for all ranks.
        requests = map(NextWindow, inputs.footage(window_specs) if inputs.footage else repeat(None, len(window_specs)))
        self.ranks.broadcast(job)
        for request in islice(requests, 2):  # one ahead, so that the GPUs work while a window is on its way here
            self.ranks.broadcast(request)
        for _ in window_specs:
            window = self._receive(Window, on_progress)
            for request in islice(requests, 1):
                self.ranks.broadcast(request)
            yield window

    def _live_windows(self, inputs: Inputs, live: LiveFeed, on_progress: OnProgress) -> Iterator[Window]:
        self.ranks.broadcast(RankJob(_for_ranks(inputs), None, live=True))
        self._receive(WindowSpecWanted, on_progress)
        for window_spec in live.window_specs:
            self.ranks.broadcast(window_spec)
            yield from self._live_window(live, on_progress)

    def _live_window(self, live: LiveFeed, on_progress: OnProgress) -> Iterator[Window]:
        """Until the ranks want the next. What they had sent of a dropped one is discarded."""
        is_dropped = False
        while not isinstance(message := self.ranks.receive(), WindowSpecWanted):
            if is_dropped:
                continue
            if isinstance(message, Window):
                yield message
                continue
            if isinstance(message, DecodedFrames):
                live.on_frames(message.frames)
            elif isinstance(message, Progress):
                on_progress(message)
            if is_dropped := live.is_dropped():
                self.ranks.broadcast(DropWindow())

    def _receive(self, kind: type[Message], on_progress: OnProgress) -> Message:
        while isinstance(message := self.ranks.receive(), Progress):
            on_progress(message)
        assert isinstance(message, kind)
        return message

    def _start(self, on_block: OnBlock | None = None) -> None:
        self.ranks = RankProcesses(self.profile.gpus, self.profile, self._artifacts, tiny=self.profile.tiny)
        ready: list[RankReady] = []
        while len(ready) < self.profile.gpus:
            if isinstance(message := self.ranks.receive(), RankReady):
                ready.append(message)
            elif on_block and isinstance(message, BlocksLoaded):
                on_block(*message)
        if len(variants := {str(each.runtime.variant) for each in ready}) > 1:
            self.ranks.close()
            raise UnavailableError(
                f"The GPUs did not pass the same checks: they would run {' and '.join(sorted(variants))}."
            )
        self.runtime, self._description = min(ready, key=lambda it: it.runtime.budget.gpu if it.runtime.budget else 0)

    def _end_job(self) -> None:
        """Wait until every rank has left the job. If one fails meanwhile, all are replaced before the next."""
        if self.ranks.close.alive:  # not closed yet
            try:
                self.ranks.broadcast(EndJob())
                for _ in self.ranks.children:
                    while not isinstance(self.ranks.receive(), EndJob):
                        pass
            except (WarmtalkError, torch.OutOfMemoryError) as error:
                log.warning("%s", error)


def _for_ranks(inputs: Inputs) -> Inputs:
    """Without what cannot be sent to another process."""
    pictures = {0: inputs.picture(0)} if inputs.still else {}
    return replace(inputs, picture=pictures.__getitem__, footage=None, dub=None, recordings=(), live=None)
