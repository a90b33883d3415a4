"""What `prove` found: each way of running the DiT that it tried, and how that went."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from warmtalk.config.profile import AttentionName, BackendName, Profile

VERDICT = "verdict.json"


@dataclass(frozen=True)
class Trial:
    backend: BackendName
    attention: AttentionName
    compile: bool  # with our kernels
    outcome: Literal["untried", "passed", "rejected", "unavailable"] = "untried"
    seconds: float | None = None  # a forward
    error: float | None = None  # against the calibration's 16-bit forward
    allowed: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        plain = ", no kernels" if self.backend == "fp8" and not self.compile else ""
        return f"{self.backend} with {self.attention}{plain}"


def ranked(trials: list[Trial], on_gpu: bool) -> list[Trial]:
    """Those that passed, fastest first. On a CPU, FP8 is only emulated, and so comes last."""
    passed = (trial for trial in trials if trial.outcome == "passed")
    return sorted(passed, key=lambda trial: (not on_gpu and trial.backend == "fp8", trial.seconds))


def allowed_by(profile: Profile, trials: list[Trial]) -> list[Trial]:
    """The ways that the profile may run in, whatever came of them."""

    def allows(trial: Trial) -> bool:
        if profile.attention == "auto" and trial.attention == "hopper":  # 8 bits go unasked only with our kernels
            return trial.compile and profile.compile and profile.backend in ("auto", trial.backend)
        return profile.backend in ("auto", trial.backend) and profile.attention in ("auto", trial.attention)

    return list(filter(allows, trials))


def write_verdict(folder: Path, trials: list[Trial]) -> None:
    (folder / VERDICT).write_text(json.dumps([asdict(trial) for trial in trials], indent=1) + "\n")


def read_verdict(folder: Path) -> list[Trial]:
    """Those that passed come first, best first."""
    return [Trial(**trial) for trial in json.loads((folder / VERDICT).read_bytes())]


def table(trials: list[Trial]) -> str:
    rows = [f"{'':<30}{'a forward':>10}{'error':>9}{'allowed':>9}"]
    for trial in trials:
        measured = trial.seconds is not None and trial.error is not None and trial.allowed is not None
        figures = f"{trial.seconds:8.2f} s{trial.error:9.4f}{trial.allowed:9.4f}" if measured else ""
        rows.append(f"{trial!s:<30}{figures:<28}  {trial.outcome}" + (f": {trial.reason}" if trial.reason else ""))
    return "\n".join(rows)
