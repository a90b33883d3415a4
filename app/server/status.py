"""Where the server stands, for /ready and the page. Written by the server's threads, and read by any."""

import logging
from typing import Any, Literal

from app.server.workers.messages import WorkerProgress
from bootstrap.restore import step

log = logging.getLogger(__name__)

Phase = Literal["restoring", "starting", "ready", "failed"]


class Status:
    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.detail = ""
        self.workers = 0  # that are warm
        self._fraction: float | None = None
        self._device: str | None = None
        self._notes: tuple[str, ...] = ()
        self._steps: dict[str, step.StepState] = {}
        self._work: dict[str, step.StepProgress] = {}  # of the step under way

    def restoring(self, event: step.Event) -> None:
        match event:
            case step.StepState(name, status):
                self._steps, self._work = self._steps | {name: event}, {}
                if status == "running":
                    self.detail = f"Restoring: {name}"
            case step.StepProgress(_, label):
                self._work = self._work | {label: event}

    def starting(self, at: WorkerProgress) -> None:
        if at.label != self.detail:
            log.info(at.label)
        self.phase, self.detail, self._fraction = "starting", at.label, at.fraction
        self.workers = 0

    def note(self, text: str) -> None:
        if text not in self._notes:
            log.warning(text)
            self._notes += (text,)

    def ready(self, device: str, workers: int = 1) -> None:
        if (device, workers) != (self._device, self.workers):
            log.info("Ready: %s.", device if workers == 1 else f"{workers} × {device}")
        self.workers = workers
        self.phase, self.detail, self._fraction, self._device = "ready", "", None, device

    def failed(self, why: str) -> None:
        self.phase, self.detail, self._fraction = "failed", why, None
        self.workers = 0

    def as_json(self) -> dict[str, Any]:
        work = [each for each in self._work.values() if each.done < each.total]
        return {
            "phase": self.phase,
            "detail": self.detail,
            "fraction": self._fraction,
            "steps": [state.as_json() for state in self._steps.values()],
            "work": [{"label": at.label, "done": at.done, "total": at.total, "unit": at.unit} for at in work],
            "device": self._device,
            "workers": self.workers,
            "notes": self._notes,
        }
