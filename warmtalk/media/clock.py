"""When each frame of a video is shown."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.settings import FPS

_MIN_TIMESCALE, _MAX_TIMESCALE = 10_000, 2_000_000  # FFmpeg's MP4 muxer doubles a smaller one


@dataclass(frozen=True, eq=False)
class Clock:
    ticks: NDArray[np.int64]  # at which each frame starts, from 0, and then at which the last one ends
    timescale: int  # ticks in a second

    @classmethod
    def from_seconds(cls, times: list[float], time_base: Fraction) -> Clock:
        """In a timescale that holds the times exactly, and that an MP4 keeps."""
        timescale = time_base.denominator if time_base.denominator <= _MAX_TIMESCALE else 120_000
        while timescale < _MIN_TIMESCALE:
            timescale *= 2
        return cls(np.rint(np.multiply(times, timescale)).astype(np.int64), timescale)

    @classmethod
    def at_model_rate(cls, frames: int) -> Clock:
        return cls(512 * np.arange(frames + 1), 512 * FPS)

    @property
    def frames(self) -> int:
        return len(self.ticks) - 1

    @property
    def seconds(self) -> float:
        return float(self.times[-1])

    @cached_property
    def times(self) -> NDArray[np.float64]:
        return self.ticks / self.timescale

    @cached_property
    def frame_ticks(self) -> int | None:
        """The length of every frame, or None if the rate varies."""
        lengths = np.diff(self.ticks)
        return int(lengths[0]) if lengths.min() == lengths.max() else None

    @cached_property
    def model_frames(self) -> NDArray[np.int64]:
        """For each frame, the nearest of the model's 25 a second."""
        return (2 * FPS * self.ticks[:-1] + self.timescale) // (2 * self.timescale)

    def nearest(self, model_frame: int, within: range) -> int:
        """The frame that is nearest in time to one of the model's."""
        time = model_frame / FPS
        later = int(np.searchsorted(self.times, time))
        neighbours = (min(max(frame, within.start), within.stop - 1) for frame in (later - 1, later))
        return min(neighbours, key=lambda frame: abs(self.times[frame] - time))
