"""What a restore step is: a module with `check` and `run`, both given a `StepContext`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from warmtalk.config.profile import Profile
from warmtalk.system.digests import Digests

Status = Literal["waiting", "running", "ok", "done", "skipped", "needed", "failed"]


@dataclass(frozen=True)
class CheckResult:
    """A check's answer: the step holds (ok), does not apply (skipped), or does not hold (needed); and why."""

    status: Literal["ok", "skipped", "needed"]
    detail: str


@dataclass(frozen=True)
class StepState:
    """Where a step stands. It ends as `ok` if it held already, and as `done` if this restore made it hold."""

    step: str
    status: Status
    detail: str = ""

    def as_json(self) -> dict[str, str]:
        return {"name": self.step, "status": self.status, "detail": self.detail}


@dataclass(frozen=True)
class StepProgress:
    """How far one piece of a step's work has come. A step may have several under way, told apart by label."""

    step: str
    label: str
    done: int
    total: int
    unit: str = ""  # "bytes", or a plural such as "blocks"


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

    def progress(self, label: str, done: int, total: int, unit: str = "") -> None:
        self.on_event(StepProgress(self.step, label, done, total, unit))

    def say(self, text: str) -> None:
        self.on_event(Note(self.step, text))

    def warn(self, text: str) -> None:
        self.on_event(Note(self.step, text, warning=True))

    def sha256(self, *paths: Path) -> list[str | None]:
        """Each file's hash, or None if it is missing. Only a file that changed since it was last hashed is read."""
        return self.digests.of(
            paths, lambda path, done, total: self.progress(f"hash {path.name}", done, total, "bytes")
        )

    def fingerprints(self, *names: str) -> dict[str, str | None]:
        """The hashes of weights files, named by their paths in the weights folder: a `Derived`'s `made_from`."""
        return dict(zip(names, self.sha256(*(self.profile.weights_folder / name for name in names)), strict=True))


class Step(Protocol):
    def check(self, context: StepContext) -> CheckResult:
        """Change nothing and be quick, so import no torch. Under --check, earlier steps may not hold."""

    def run(self, context: StepContext) -> None:
        """Make the step hold, or raise a WarmtalkError. The runner believes only the check that it makes next."""
