"""NVTX ranges for a profiler, and the stage times that every window reports."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def nvtx(name: str) -> AbstractContextManager[object]:
    return torch.cuda.nvtx.range(name) if torch.cuda.is_initialized() else nullcontext()


class Stopwatch:
    """Times stages as the device sees them, without waiting for it until `read`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stages: list[tuple[str, Any, Any]] = []  # each with its start and end, as `_now` gives them

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = self._now()
        with nvtx(name):
            yield
        self._stages.append((name, start, self._now()))

    def read(self) -> dict[str, float]:
        """Seconds by stage since the last reading."""
        seconds: dict[str, float] = {}
        for name, start, end in self._stages:
            if self._on_gpu:
                end.synchronize()
            seconds[name] = seconds.get(name, 0) + (start.elapsed_time(end) / 1000 if self._on_gpu else end - start)
        self._stages.clear()
        return seconds

    def _now(self) -> torch.cuda.Event | float:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
