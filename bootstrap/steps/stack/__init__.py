"""Step `stack`: the project's own environment matches the lock, with the optional packages that work here."""

import os
import sys
from pathlib import Path
from typing import Any

from bootstrap.install import accelerators
from bootstrap.install.environment import SERVING, Environment, describe_drift
from bootstrap.install.pins import ROOT, constrained_version
from bootstrap.install.uv import SetupError
from bootstrap.restore.step import StepCheck, StepContext
from warmtalk.errors import UnavailableError, WarmtalkError
from warmtalk.system import machine
from warmtalk.system.process import Child
from warmtalk.system.records import read_record, write_record
from warmtalk.weights.derived import engines

FORMAT = 1
CALL_TIMEOUT = 300  # seconds
TENSORRT_BYTES, TENSORRT_SCRATCH_BYTES = 4_300_000_000, 10_000_000_000  # installed, and while uv installs it


def check(context: StepContext) -> StepCheck:
    environment = Environment(ROOT)
    if not environment.is_running():
        return StepCheck(
            "skipped", f"{sys.prefix} is not the .venv of a checkout, so its packages are left as they are"
        )
    if drift := environment.drift(*SERVING):
        return StepCheck("needed", describe_drift(drift))

    if untried := _untried(context, environment):
        # The download needs neither package. Stand-ins are written with transformers, which imports flash-attn.
        downloads = not context.profile.uses_stand_ins
        return StepCheck("needed", f"{' and '.join(untried)} not yet tried on this GPU", overlaps_next=downloads)
    details = [f"torch {environment.version('torch')} and the rest as locked"]
    trials, record = _trials(context, environment), context.profile.paths.stack_record
    for name in _wanted(context):
        fault = trials[name]["fault"]
        details.append(f"without {name} ({fault}; delete {record} to try again)" if fault else f"{name} works")
    if isinstance(context.gpu, str):
        details.append("the optional packages wait for a GPU")
    return StepCheck("ok", "; ".join(details))


def run(context: StepContext) -> None:
    if context.spare:
        context.spare.close()  # it has imported packages that are about to change
    environment = Environment(ROOT, context.info)
    if drift := environment.drift(*SERVING):
        if environment.is_sealed():
            raise UnavailableError(
                f"The image's packages were changed ({describe_drift(drift)}): start a fresh container."
            )
        try:
            with environment.locked():
                environment.install(*SERVING)
        except SetupError as error:
            raise UnavailableError(str(error)) from error

    for name in _untried(context, environment):
        old_driver = machine.tensorrt_driver_problem(context.gpu) if name == "tensorrt" else None
        if fault := old_driver or _install_and_call(environment, name):
            context.warn(f"Continuing without {name}: {fault}")
        trials = _trials(context, environment) | {name: {"on": _conditions(context, environment, name), "fault": fault}}
        write_record(context.profile.paths.stack_record, FORMAT, {"verdicts": trials})


def bytes_to_write(context: StepContext) -> dict[Path, int]:
    """What installing TensorRT takes, and where. Empty unless this step is going to install it."""
    environment = Environment(ROOT)
    if not environment.is_running() or environment.is_sealed() or machine.tensorrt_driver_problem(context.gpu):
        return {}
    if "tensorrt" not in _untried(context, environment) or accelerators.is_installed(environment, "tensorrt"):
        return {}
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    uv_cache = Path(os.environ.get("UV_CACHE_DIR") or cache_home / "uv")
    return {environment.folder: TENSORRT_BYTES, uv_cache: TENSORRT_SCRATCH_BYTES}


def rejected(context: StepContext) -> dict[str, str]:
    """Which of "flash-attn" and "tensorrt" could not be installed or do not work here, and why."""
    environment, gpu = Environment(ROOT), context.gpu
    trials = _trials(context, environment) if environment.is_running() else {}
    faults = {name: trial["fault"] for name, trial in trials.items()}
    faults["tensorrt"] = machine.tensorrt_driver_problem(gpu) or faults.get("tensorrt")
    return {name: fault for name, fault in faults.items() if fault}


def trial_call(name: str) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        with Child(f"{__name__}.gpu:trial_call", name) as child:
            list(child.messages(CALL_TIMEOUT))
    except WarmtalkError as error:
        return f"a trial call failed: {error}"
    return None


def _install_and_call(environment: Environment, name: str) -> str | None:
    """Returns what went wrong, if anything did."""
    if environment.is_sealed():
        return trial_call(name) if accelerators.is_installed(environment, name) else "the image was built without it"
    with environment.locked():
        try:
            accelerators.install(environment, name)
            fault = trial_call(name)
            # transformers and xformers import flash-attn whenever it is there, so a broken one would break them too.
            if fault and name == "flash-attn" and not accelerators.can_import(environment, name):
                environment.pip("uninstall", name)
        except SetupError as error:
            return str(error)
    return fault


def _wanted(context: StepContext) -> list[str]:
    if isinstance(context.gpu, str):
        return []
    return ["flash-attn", "tensorrt"] if engines.are_wanted(context.profile) else ["flash-attn"]


def _untried(context: StepContext, environment: Environment) -> list[str]:
    trials = _trials(context, environment)
    return [name for name in _wanted(context) if name not in trials]


def _trials(context: StepContext, environment: Environment) -> dict[str, dict[str, Any]]:
    """Those made under today's conditions. They are kept in the workspace, as the image's .venv is read-only."""
    stored = read_record(context.profile.paths.stack_record, FORMAT).get("verdicts", {})
    return {name: trial for name, trial in stored.items() if trial["on"] == _conditions(context, environment, name)}


def _conditions(context: StepContext, environment: Environment, name: str) -> dict[str, object]:
    return {
        "gpu": str(context.gpu),
        "environment made": int((environment.folder / "pyvenv.cfg").stat().st_mtime),
        "torch": environment.version("torch"),
        "pinned": constrained_version(environment.root, accelerators.DISTRIBUTIONS[name]),
        "installed": accelerators.is_installed(environment, name),
    }
