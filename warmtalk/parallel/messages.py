"""What passes between the caller and a rank, beside `Progress` and `Window`."""

from typing import NamedTuple

import numpy as np

from warmtalk.config.runtime import Runtime
from warmtalk.pipeline.core import WindowState
from warmtalk.request.inputs import Inputs


class BlocksLoaded(NamedTuple):
    done: int
    total: int


class RankReady(NamedTuple):
    runtime: Runtime
    description: str


class RankJob(NamedTuple):
    inputs: Inputs  # with only its first picture: the others come with each `NextWindow`
    resume: WindowState | None
    live: bool = False  # the ranks then ask for each window's `WindowSpec`, and are sent no `NextWindow`


class WindowSpecWanted(NamedTuple):
    """The ranks are ready for a live session's next window."""


class NextWindow(NamedTuple):
    """Make one more window."""

    pictures: dict[int, np.ndarray]  # all the frames of the source that it may ask for


class EndJob(NamedTuple):
    """The job is over, finished or not. Each rank sends this back once it has left the job."""


class RankFailure(NamedTuple):
    error: Exception | None  # if it is one that the caller knows what to do with
    summary: str
    traceback: str
