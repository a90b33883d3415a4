"""The server's state, for /ready and the page. Any thread may read it."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Literal

from app.server.workers.messages import WorkerProgress
from bootstrap.restore import step
from warmtalk.config.residency import MemoryBudget

log = logging.getLogger(__name__)

Phase = Literal["restoring", "starting", "ready", "stalled", "stopping", "failed"]

_DETAILS: dict[Phase, str] = {
    "stalled": "The worker is not answering, and will be replaced",
    "stopping": "The server stops once its live sessions have ended",
}


class ServerStatus:
    def __init__(self, phase: Phase) -> None:
        self.detail = ""
        self.workers = 0  # that are warm
        self.budget: MemoryBudget | None = None  # of the worker with the least GPU memory, once one has loaded
        self.is_stalled: Callable[[], bool] = lambda: False
        self.stops_at: float | None = None  # a monotonic time, while the server waits for its live sessions to end
        self._phase = phase
        self._fraction: float | None = None
        self._device: str | None = None
        self._notes: dict[str, str] = {}  # each with its topic
        self._notes_lock = threading.Lock()
        self._steps: dict[str, step.StepState] = {}
        self._work: dict[str, step.StepProgress] = {}  # of the running step

    @property
    def phase(self) -> Phase:
        if self.stops_at and self._phase != "failed":
            return "stopping"
        return "stalled" if self._phase == "ready" and self.is_stalled() else self._phase

    def on_restore_event(self, event: step.Event) -> None:
        match event:
            case step.StepState(name, status):
                self._steps = self._steps | {name: event}
                self._work = {label: work for label, work in self._work.items() if work.step != name}
                if status == "running":
                    self.detail = f"Restoring: {name}"
            case step.StepProgress(_, label):
                self._work = self._work | {label: event}

    def add_note(self, text: str, topic: str = "") -> None:
        """A note about a fault that may pass has a topic, by which it is cleared."""
        with self._notes_lock:
            if text not in self._notes:
                log.warning(text)
                self._notes = self._notes | {text: topic}

    def clear_notes(self, topic: str) -> None:
        with self._notes_lock:
            self._notes = {text: its_topic for text, its_topic in self._notes.items() if its_topic != topic}

    def set_starting(self, progress: WorkerProgress) -> None:
        if progress.label != self.detail:
            log.info(progress.label)
        self._phase, self.detail, self._fraction = "starting", progress.label, progress.fraction
        self.workers = 0

    def set_ready(self, device: str, workers: int = 1) -> None:
        if (device, workers) != (self._device, self.workers):
            log.info("Ready: %s.", device if workers == 1 else f"{workers} × {device}")
        self.workers = workers
        self._phase, self.detail, self._fraction, self._device = "ready", "", None, device

    def set_failed(self, cause: str) -> None:
        self._phase, self.detail, self._fraction = "failed", cause, None
        self.workers = 0

    def as_json(self) -> dict[str, Any]:
        phase, work = self.phase, [each for each in self._work.values() if each.done < each.total]
        return {
            "phase": phase,
            "detail": _DETAILS.get(phase, self.detail),
            "fraction": self._fraction,
            "steps": [state.as_json() for state in self._steps.values()],
            "work": [{"label": at.label, "done": at.done, "total": at.total, "unit": at.unit} for at in work],
            "device": self._device,
            "workers": self.workers,
            "notes": list(self._notes),
        }
