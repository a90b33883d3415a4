"""Step `stack`: the project's own environment is as the lock has it, with flash-attn and TensorRT if they work here."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bootstrap.install import accelerators
from bootstrap.install.environment import SERVING, Environment, SetupError, describe
from bootstrap.install.pins import ROOT, constrained_version
from bootstrap.process import last_words, python_command
from bootstrap.restore.step import CheckResult, StepContext
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.system import machine
from warmtalk.system.records import read_record, write_record

FORMAT = 1
CALL_TIMEOUT = 300  # seconds


def check(context: StepContext) -> CheckResult:
    environment = Environment(ROOT)
    if not environment.is_running():
        return CheckResult(
            "skipped", f"{sys.prefix} is not the .venv of a checkout, so its packages are left as they are"
        )
    if drift := environment.drift(*SERVING):
        return CheckResult("needed", describe(drift))

    verdicts = _Verdicts(context.profile, environment, machine.find_gpu())
    if untried := verdicts.untried():
        return CheckResult("needed", f"{' and '.join(untried)} not yet tried on this GPU")
    told = [f"torch {environment.version('torch')} and the rest as locked"]
    for name in verdicts.wanted():
        fault = verdicts.read()[name]["fault"]
        told.append(f"without {name} ({fault}; delete {verdicts.path} to try again)" if fault else f"{name} works")
    if isinstance(verdicts.gpu, str):
        told.append("flash-attn and TensorRT wait for a GPU")
    return CheckResult("ok", "; ".join(told))


def run(context: StepContext) -> None:
    environment = Environment(ROOT, context.say)
    if drift := environment.drift(*SERVING):
        if environment.is_sealed():
            raise UnavailableError(f"The image's packages were changed ({describe(drift)}): start a fresh container.")
        try:
            with environment.held():
                environment.install(*SERVING)
        except SetupError as error:
            raise UnavailableError(str(error)) from error

    verdicts = _Verdicts(context.profile, environment, machine.find_gpu())
    for name in verdicts.untried():
        if fault := _obtain(environment, name):
            context.warn(f"Carrying on without {name}: {fault}")
        verdicts.write(name, fault)


def rejected(profile: Profile) -> dict[str, str]:
    """Which of "flash-attn" and "tensorrt" this step could not have, or found not to work; and why."""
    environment = Environment(ROOT)
    verdicts = _Verdicts(profile, environment, machine.find_gpu()).read() if environment.is_running() else {}
    return {name: verdict["fault"] for name, verdict in verdicts.items() if verdict["fault"]}


def _obtain(environment: Environment, name: str) -> str | None:
    """Install it and call it. Returns what went wrong, if anything did."""
    if environment.is_sealed():
        return _call(name) if accelerators.is_installed(environment, name) else "the image was built without it"
    with environment.held():
        try:
            accelerators.install(environment, name)
            fault = _call(name)
            # transformers and xformers import flash-attn whenever it is there, so a broken one would break them too.
            if fault and name == "flash-attn" and not accelerators.imports(environment, name):
                environment.pip("uninstall", name)
        except SetupError as error:
            return str(error)
    return fault


def _call(name: str) -> str | None:
    command = python_command(accelerators.__name__, name)
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=CALL_TIMEOUT)
    except subprocess.TimeoutExpired:
        return f"a trial call did not return in {CALL_TIMEOUT} s"
    return f"a trial call failed: {last_words(answer.returncode, answer.stderr)}" if answer.returncode else None


@dataclass(frozen=True)
class _Verdicts:
    """What was found of each optional package. It is kept in the workspace, as the image's .venv is read-only."""

    profile: Profile
    environment: Environment
    gpu: machine.Gpu | str

    @property
    def path(self) -> Path:
        return self.profile.paths.stack_record

    def wanted(self) -> list[str]:
        if isinstance(self.gpu, str):
            return []
        return ["flash-attn", *(["tensorrt"] if self.profile.backend in ("auto", "tensorrt") else [])]

    def untried(self) -> list[str]:
        verdicts = self.read()
        return [name for name in self.wanted() if name not in verdicts]

    def read(self) -> dict[str, dict[str, Any]]:
        """The verdicts that were reached on this very GPU, driver and environment."""
        stored = read_record(self.path, FORMAT).get("verdicts", {})
        return {name: verdict for name, verdict in stored.items() if verdict["on"] == self._circumstances(name)}

    def write(self, name: str, fault: str | None) -> None:
        verdicts = self.read() | {name: {"on": self._circumstances(name), "fault": fault}}
        write_record(self.path, FORMAT, {"verdicts": verdicts})

    def _circumstances(self, name: str) -> dict[str, object]:
        environment = self.environment
        return {
            "gpu": str(self.gpu),
            "environment made": int((environment.folder / "pyvenv.cfg").stat().st_mtime),
            "torch": environment.version("torch"),
            "pinned": constrained_version(environment.root, accelerators.DISTRIBUTIONS[name]),
            "installed": accelerators.is_installed(environment, name),
        }
