"""A dub's fragments in order: the pipeline's windows, and between them the parts that pass through.

A window starts with thousands of small PyTorch calls, while the GPU has no queue. Each gives up the GIL, and would wait
for it behind the threads that crop and blend. So those pause until the GPU has work to go on with.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from warmtalk.config.windows import WindowSpec
from warmtalk.media.footage import SourceWindow
from warmtalk.pipeline.core import Pipeline, Progress, Window, WindowState
from warmtalk.request.inputs import Inputs

SOURCE_STAGE = "source"  # in a window's seconds: waiting for the source to be decoded and cropped
QUEUED_AHEAD = 0.1  # of a window's DiT work: the pause ends once this much has been queued


def dub_windows(
    pipeline: Pipeline, inputs: Inputs, resume: WindowState | None, on_progress: Callable[[Progress], None]
) -> Iterator[Window]:
    """A `Window` for each fragment, with no frames if it passes through.

    The pipeline counts the windows that it generates. The indices, states and progress given here count fragments.
    """
    assert inputs.dub
    may_read = inputs.dub.may_read
    fragments, first = inputs.dub.plan.fragments, resume.windows_done if resume else 0
    generated = sum(len(plan.windows) for plan in fragments[:first])
    state = replace(resume, windows_done=generated) if resume and generated else None
    index, fraction = first, generated / max(1, len(inputs.dub.plan.windows))

    def report(at: Progress) -> None:
        nonlocal fraction
        fraction = at.fraction
        if at.fraction * at.windows - at.window >= QUEUED_AHEAD:
            may_read.set()
        on_progress(Progress(index, len(fragments), fraction))

    has_ranks = pipeline.profile.gpus > 1  # which do not share this process's GIL, and wait between their stages
    footage = _TimedFootage(inputs.dub.footage, after_wait=(lambda: None) if has_ranks else may_read.clear)
    windows = pipeline.windows(replace(inputs, footage=footage.windows), state, report)
    with closing(cast(Generator[Window, None, None], windows)):
        for index, plan in enumerate(fragments[first:], first):
            on_progress(Progress(index, len(fragments), fraction))
            window = Window(index, np.empty(0, np.uint8), torch.empty(0), state, {}, None)
            seconds: dict[str, float] = {}
            for _ in plan.windows:
                try:
                    window = next(windows)
                finally:
                    may_read.set()
                seconds = {stage: seconds.get(stage, 0) + took for stage, took in window.seconds.items()}
            if not has_ranks:
                seconds = footage.with_wait(seconds)
            state = window.window_state
            # Before the first window and after the last, a state is only a count.
            stored = replace(state or WindowState(0, torch.empty(0), torch.empty(0)), windows_done=index + 1)
            is_last = index + 1 == len(fragments)
            yield replace(window, index=index, window_state=None if is_last else stored, seconds=seconds)


@dataclass
class _TimedFootage:
    """Measures how long the pipeline waits for the source's crops."""

    read: Callable[[Sequence[WindowSpec]], Iterator[SourceWindow]]
    after_wait: Callable[[], None]
    waited: float = 0

    def windows(self, window_specs: Sequence[WindowSpec]) -> Iterator[SourceWindow]:
        source_windows = self.read(window_specs)  # which starts at once, as it would not in a generator
        return (self._wait_for_next(source_windows) for _ in window_specs)

    def with_wait(self, seconds: dict[str, float]) -> dict[str, float]:
        """The wait since the last call, moved from the stage in which it fell to one of its own."""
        waited, self.waited = self.waited, 0
        if "condition" not in seconds:
            return seconds
        return seconds | {SOURCE_STAGE: waited, "condition": max(0, seconds["condition"] - waited)}

    def _wait_for_next(self, source_windows: Iterator[SourceWindow]) -> SourceWindow:
        start = time.perf_counter()
        source_window = next(source_windows)
        self.waited += time.perf_counter() - start
        self.after_wait()
        return source_window


def gpu_wait(wall_seconds: float, windows: list[dict[str, float]]) -> float:
    """How long the GPU had nothing to do between a job's windows, given each window's seconds by stage."""
    busy = sum(took for seconds in windows for stage, took in seconds.items() if stage != SOURCE_STAGE)
    return max(0, wall_seconds - busy)
