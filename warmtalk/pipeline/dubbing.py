"""A dub's fragments in order: the pipeline's windows, and between them the parts that pass through."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from warmtalk.config.windows import WindowSpec
from warmtalk.media.footage import SourceWindow
from warmtalk.pipeline.core import Pipeline, Progress, Window, WindowState
from warmtalk.request.inputs import Inputs

SOURCE_STAGE = "source"  # in a window's seconds: waiting for the source to be decoded and cropped


def dub_windows(
    pipeline: Pipeline, inputs: Inputs, resume: WindowState | None, on_progress: Callable[[Progress], None]
) -> Iterator[Window]:
    """A `Window` for each fragment, with no frames if it passes through. Indices and states count fragments."""
    assert inputs.dub and inputs.footage
    fragments, footage, first = inputs.dub.plan.fragments, inputs.footage, resume.windows_done if resume else 0
    generated = sum(len(plan.windows) for plan in fragments[:first])
    nothing = torch.empty(0)
    state = replace(resume, windows_done=generated) if resume and generated else None
    index, fraction, waited = first, generated / max(1, len(inputs.dub.plan.windows)), 0.0

    def timed_footage(window_specs: Sequence[WindowSpec]) -> Iterator[SourceWindow]:
        source_windows = footage(window_specs)  # which starts to read at once

        def next_window(_: WindowSpec) -> SourceWindow:
            nonlocal waited
            start = time.perf_counter()
            source_window = next(source_windows)
            waited += time.perf_counter() - start
            return source_window

        return map(next_window, window_specs)

    def report(at: Progress) -> None:
        nonlocal fraction
        fraction = at.fraction
        on_progress(Progress(index, len(fragments), fraction))

    windows = pipeline.windows(replace(inputs, footage=timed_footage), state, report)
    with closing(cast(Generator[Window, None, None], windows)):
        for index, plan in enumerate(fragments[first:], first):
            on_progress(Progress(index, len(fragments), fraction))
            window, waited = Window(index, np.empty(0, np.uint8), nothing, state, {}, None), 0.0
            seconds: dict[str, float] = {}
            for _ in plan.windows:
                window = next(windows)
                seconds = {stage: seconds.get(stage, 0) + took for stage, took in window.seconds.items()}
            if waited and "condition" in seconds and pipeline.profile.gpus == 1:  # ranks wait between their stages
                seconds |= {SOURCE_STAGE: waited, "condition": max(0, seconds["condition"] - waited)}
            state = window.window_state
            # Before the first window and after the last, a state is only a count.
            stored = replace(state or WindowState(0, nothing, torch.empty(0)), windows_done=index + 1)
            is_last = index + 1 == len(fragments)
            yield replace(window, index=index, window_state=None if is_last else stored, seconds=seconds)


def gpu_wait(wall_seconds: float, windows: list[dict[str, float]]) -> float:
    """How much of a job's time the GPU had nothing to do, given each window's seconds by stage."""
    busy = sum(took for seconds in windows for stage, took in seconds.items() if stage != SOURCE_STAGE)
    return max(0, wall_seconds - busy)
