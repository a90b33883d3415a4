"""How long jobs will take, from how long windows have taken on this server."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from app.server.jobs.record import JobRecord
from app.server.workers.messages import forward_passes
from warmtalk.config.geometry import Size
from warmtalk.config.settings import ResolvedSettings


class _Rate(NamedTuple):
    """Seconds for each pixel of a window's frames."""

    forward_pass: float
    other_stages: float


class Estimator:
    def __init__(self) -> None:
        self._rates: dict[int, _Rate] = {}  # by a window's pixels

    def record(self, settings: ResolvedSettings, seconds: dict[str, float]) -> None:
        """Learn from a full-length window's seconds by stage."""
        pixels = math.prod(Size.parse(settings.size)) * settings.window
        other = sum(took for stage, took in seconds.items() if stage not in ("denoise", "compress"))
        rate = _Rate(seconds["denoise"] / forward_passes(settings) / pixels, other / pixels)
        before = self._rates.get(pixels, rate)
        self._rates = self._rates | {pixels: _Rate(*((a + b) / 2 for a, b in zip(before, rate, strict=True)))}

    def estimate(self, settings: ResolvedSettings, computed_frames: int) -> float | None:
        """Seconds, or None until something has been measured."""
        rates, pixels = self._rates, math.prod(Size.parse(settings.size)) * settings.window
        if not rates:
            return None
        nearest = min(rates, key=lambda measured: abs(measured - pixels))
        attention = (1 + pixels / nearest) / 2  # about half of a forward pass, and quadratic in the pixels
        per_pixel = rates[nearest].forward_pass * attention * forward_passes(settings) + rates[nearest].other_stages
        return per_pixel * math.prod(Size.parse(settings.size)) * computed_frames


class QueueForecast(NamedTuple):
    position: int | None  # from 1, among the queued jobs
    seconds_left: float | None  # until it completes


def forecast_queue(
    jobs: list[JobRecord], progress: Callable[[JobRecord], float], estimator: Estimator, workers: int
) -> dict[str, QueueForecast]:
    """By id, for each unfinished job."""
    forecasts, position = {}, 0
    free_in = [0.0] * max(1, workers)  # a heap: the seconds until each worker is free
    for job in sorted((job for job in jobs if not job.finished), key=lambda job: job.status == "queued"):
        seconds = estimator.estimate(job.settings, job.computed_frames) if workers else None
        done_in = free_in[0] + (seconds or 0) * (1 - progress(job))
        heapq.heapreplace(free_in, done_in)
        if queued := job.status == "queued":
            position += 1
        forecasts[job.id] = QueueForecast(position if queued else None, None if seconds is None else done_in)
    return forecasts
