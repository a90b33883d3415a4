"""A pipeline whose work is done by a process for each GPU."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from warmtalk.backends.build import OnBlock
from warmtalk.config.profile import Profile
from warmtalk.config.windows import plan_windows
from warmtalk.errors import GenerationError, UnavailableError, WarmtalkError
from warmtalk.parallel.group import Group
from warmtalk.parallel.messages import Go, Loading, Notice, RankJob, Ready, Start, Stop
from warmtalk.parallel.processes import RankProcesses
from warmtalk.pipeline.core import Carry, Pipeline, Progress, Window
from warmtalk.pipeline.inputs import Inputs

log = logging.getLogger(__name__)


class ParallelPipeline(Pipeline):
    def __init__(self, profile: Profile, prepared: Path | None = None, on_block: OnBlock | None = None) -> None:
        if 0 < (found := torch.cuda.device_count()) < profile.gpus:
            raise UnavailableError(f"--gpus asks for {profile.gpus} GPUs, and this machine shows {found}.")
        if not found:
            log.warning("The %d ranks run on the CPU, because there is no CUDA GPU.", profile.gpus)
        self.profile, self._prepared, self._busy = profile, prepared, False
        self._start(on_block)

    def describe(self) -> str:
        return f"{self._description}, {self.profile.gpus} ranks"

    def is_loaded(self) -> bool:
        return self.crew.alive()

    def windows(
        self, inputs: Inputs, resume: Carry | None = None, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Iterator[Window]:
        if self._busy:
            raise GenerationError("This pipeline is in the middle of another job: finish or close that one first.")
        if not self.is_loaded():
            log.warning("The ranks are no longer running, so they are started again.")
            self._start()
        spans = plan_windows(inputs.frames, inputs.settings)[resume.windows_done if resume else 0 :]
        pictures = {0: inputs.picture(0)}  # the source is read here, once for all the ranks
        job = RankJob(replace(inputs, picture=pictures.__getitem__, recordings=()), pictures, resume)
        orders = (Go(span.start, None if inputs.still else inputs.picture(span.start)) for span in spans)

        self._busy = True
        try:
            self.crew.tell(job)
            for order in islice(orders, 2):  # one ahead, so that the GPUs work while a window is on its way here
                self.crew.tell(order)
            for _ in spans:
                while isinstance(heard := self._hear(), Progress):
                    on_progress(heard)
                assert isinstance(heard, Window)
                for order in islice(orders, 1):
                    self.crew.tell(order)
                yield heard
        finally:
            self._busy = False
            self._stop()

    def _start(self, on_block: OnBlock | None = None) -> None:
        size = self.profile.gpus
        self.crew, self._said, ready = RankProcesses(size), set[str](), list[Ready]()
        for rank in range(size):
            self.crew.tell(Start(Group(rank, size), self.crew.meeting_place, self.profile, self._prepared), rank)
        while len(ready) < size:
            if isinstance(heard := self._hear(), Ready):
                ready.append(heard)
            elif on_block and isinstance(heard, Loading):
                on_block(*heard)
        self.profile, self._description = ready[0]

    def _stop(self) -> None:
        """Wait until every rank has left the job. One that fails meanwhile is replaced before the next."""
        if self.crew.end.alive:
            try:
                self.crew.tell(Stop())
                for _ in self.crew.processes:
                    while not isinstance(self._hear(), Stop):
                        pass
            except (WarmtalkError, torch.OutOfMemoryError) as error:
                log.warning("%s", error)

    def _hear(self) -> object:
        while isinstance(heard := self.crew.hear(), Notice):
            if heard.text not in self._said:  # every rank has the same to say
                self._said.add(heard.text)
                log.warning("%s", heard.text)
        return heard
