"""What a restore step is: a module with `check` and `run`, both given a `StepContext`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from bootstrap.restore.spare import SpareWorker
from warmtalk.config.profile import Profile
from warmtalk.system.digests import Digests
from warmtalk.system.machine import Gpu, find_gpu
from warmtalk.weights.derived.workspace_state import WorkspaceState

Status = Literal["waiting", "running", "ok", "done", "skipped", "needed", "failed"]


@dataclass(frozen=True)
class StepCheck:
    """Whether a step is up to date (ok), does not apply (skipped), or has to run (needed); and why."""

    status: Literal["ok", "skipped", "needed"]
    detail: str
    overlaps_next: bool = False  # True if the next step may run beside this one


@dataclass(frozen=True)
class StepState:
    """A step ends as `ok` if it was up to date already, and as `done` if this restore ran it."""

    step: str
    status: Status
    detail: str = ""

    def as_json(self) -> dict[str, str]:
        return {"name": self.step, "status": self.status, "detail": self.detail}


@dataclass(frozen=True)
class StepProgress:
    """How far one piece of a step's work has come. A step may have several under way, each with its label."""

    step: str
    label: str
    done: int
    total: int
    unit: str = ""  # "bytes", or a plural such as "blocks"
    at: float = field(default_factory=time.monotonic, compare=False)  # a worker's may be read much later


@dataclass(frozen=True)
class Note:
    """Plain text for the user, which may be several lines."""

    step: str
    text: str
    warning: bool = False


Event = StepState | StepProgress | Note


@dataclass(frozen=True)
class StepContext:
    step: str
    profile: Profile
    digests: Digests
    calibrate_with: tuple[Path, Path] | None = None  # a picture and a recording
    on_event: Callable[[Event], None] = lambda event: None
    gpu: Gpu | str = field(default_factory=find_gpu)  # or why there is none
    spare: SpareWorker | None = None  # in a restore of every step

    def progress(self, label: str, done: int, total: int, unit: str = "") -> None:
        self.on_event(StepProgress(self.step, label, done, total, unit))

    def byte_counter(self, label: str, total: int) -> Callable[[int], None]:
        """A function that adds a number of bytes to the progress under `label`."""
        done = 0

        def add(count: int) -> None:
            nonlocal done
            done += count
            self.progress(label, done, total, "bytes")

        return add

    def info(self, text: str) -> None:
        self.on_event(Note(self.step, text))

    def warn(self, text: str) -> None:
        self.on_event(Note(self.step, text, warning=True))

    @cached_property
    def workspace_state(self) -> WorkspaceState:
        def on_hash(path: Path, done: int, total: int) -> None:
            self.progress(f"hash {path.name}", done, total, "bytes")

        return WorkspaceState(self.profile, self.digests, on_hash, self.calibrate_with, self.gpu)

    def sha256(self, *paths: Path) -> list[str | None]:
        return self.workspace_state.sha256(*paths)

    def fingerprints(self, *names: str) -> dict[str, str | None]:
        return self.workspace_state.fingerprints(*names)


class Step(Protocol):
    def check(self, context: StepContext) -> StepCheck:
        """Change nothing and be quick, so import no torch. Under --check, earlier steps may be out of date."""

    def run(self, context: StepContext) -> StepCheck | None:
        """Bring the step up to date, or raise a WarmtalkError. The runner believes only the check that it makes next.

        An optional step may instead return "skipped", for a reason that the next restore should not remember.
        """
