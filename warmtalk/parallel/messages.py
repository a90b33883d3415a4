"""What passes between the caller and a rank, beside `Progress` and `Window`."""

from typing import NamedTuple

import numpy as np

from warmtalk.config.runtime import Runtime
from warmtalk.media.footage import SourceWindow
from warmtalk.pipeline.core import WindowState
from warmtalk.request.inputs import Inputs


class BlocksLoaded(NamedTuple):
    done: int
    total: int


class RankReady(NamedTuple):
    runtime: Runtime
    description: str


class RankJob(NamedTuple):
    inputs: Inputs  # without its footage
    resume: WindowState | None
    dubs: bool = False  # each `NextWindow` then brings its part of the footage
    live: bool = False  # the ranks then ask for each window's `WindowSpec`, and are sent no `NextWindow`


class WindowSpecWanted(NamedTuple):
    """The ranks are ready for a live session's next window."""


class DecodedFrames(NamedTuple):
    """Of a live session's window in progress."""

    frames: np.ndarray


class DropWindow(NamedTuple):
    """Give that window up, unless it is finished."""


class NextWindow(NamedTuple):
    """Make one more window."""

    source: SourceWindow | None  # when dubbing


class EndJob(NamedTuple):
    """The job is over, finished or not. Each rank sends this back once it has left the job."""


class RankFailure(NamedTuple):
    error: Exception | None  # if it is one that the caller knows what to do with
    summary: str
    traceback: str
