"""What passes between the caller and a rank, beside `Progress` and `Window`."""

import pickle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warmtalk.config.profile import Profile
from warmtalk.parallel.group import Group
from warmtalk.pipeline.core import Carry
from warmtalk.pipeline.inputs import Inputs


class Start(NamedTuple):
    group: Group
    meeting_place: Path
    profile: Profile
    prepared: Path | None


class Loading(NamedTuple):
    done: int
    total: int


class Ready(NamedTuple):
    profile: Profile  # as it was settled
    description: str


class RankJob(NamedTuple):
    inputs: Inputs
    pictures: dict[int, np.ndarray]  # by frame: where `inputs.picture` looks
    resume: Carry | None


class Go(NamedTuple):
    """Make one more window."""

    frame: int  # its first
    picture: np.ndarray | None  # the source there, if it is a video


class Stop(NamedTuple):
    """The job is over, finished or not."""


class Notice(NamedTuple):
    text: str


class Failure(NamedTuple):
    error: Exception | None  # if it is one that the caller knows what to do with
    summary: str
    traceback: str


def send(connection: Connection, message: object) -> None:
    """Arrays go as they lie in memory: copying a window into a pickle would hold the GIL, and so every rank."""
    arrays: list[pickle.PickleBuffer] = []
    connection.send((pickle.dumps(message, 5, buffer_callback=arrays.append), len(arrays)))
    for array in arrays:
        connection.send_bytes(array.raw())


def receive(connection: Connection) -> Any:
    pickled, arrays = connection.recv()
    return pickle.loads(pickled, buffers=[bytearray(connection.recv_bytes()) for _ in range(arrays)])
