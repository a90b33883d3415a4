"""engines/: what the TensorRT plans were made from, which are whole, and on which GPU each gave its known answer.

Unlike a `DerivedFolder` it is repaired a plan at a time, since building them all takes minutes.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.precision import ALL_EIGHT_BIT
from warmtalk.config.profile import Profile
from warmtalk.config.residency import expected_budget
from warmtalk.errors import abbreviate
from warmtalk.system.machine import Gpu
from warmtalk.system.records import read_record, write_record
from warmtalk.weights.derived import calibration, guard
from warmtalk.weights.derived.engine_build import (
    BUILD_CONFIG,
    GRAPH,
    TIMING_CACHE,
    EngineBuildConfig,
    answer_path,
    installed_tensorrt,
    plan_path,
)
from warmtalk.weights.derived.folder import RECORD, describe_changes, hash_json
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 1
VALIDATED_ON = "answered_on"  # a plan's key for the GPU and driver on which it gave its known answer


class BlockTimes(NamedTuple):
    """The seconds of one block with its self-attention, on each backend."""

    engine: float
    fp8: float

    def __str__(self) -> str:
        return f"a block takes {1000 * self.engine:.1f} ms on an engine and {1000 * self.fp8:.1f} ms on fp8"

    @property
    def engine_wins(self) -> bool:
        return self.engine < self.fp8


def why_not_applicable(workspace: WorkspaceState) -> str | None:
    """Why this profile has no use for engines on this machine."""
    profile = workspace.profile
    if profile.backend != "auto" and not profile.needs_engines:
        return f"the {profile.backend} backend uses no engines"
    if profile.gpus > 1:
        return f"engines take a whole window, and {profile.gpus} GPUs each take a part"
    return None if isinstance(workspace.gpu, Gpu) else f"it needs a GPU, but {workspace.gpu}"


def why_unsupported(workspace: WorkspaceState) -> str | None:
    """Why none can be built or run."""
    profile = workspace.profile
    if (profile.first_window or profile.window) < profile.window:
        return "the profile's shorter first_window would fit no engine"
    if workspace.lacks_fp8:
        return workspace.lacks_fp8
    if isinstance(workspace.gpu, Gpu) and (problem := memory_problem(workspace, workspace.gpu)):
        return f"engines cannot be streamed, and need {problem}"
    return None if installed_tensorrt() else "TensorRT is not installed"


def memory_problem(workspace: WorkspaceState, gpu: Gpu) -> str | None:
    """What they need and that GPU lacks. Until there is a calibration, no linear is taken to stay in 16 bits."""
    if workspace.profile.tiny:
        return None
    store = EngineStore(workspace) if workspace.profile.paths.calibration.exists() else None
    plan = store.build_config().precision if store and store.is_calibrated else ALL_EIGHT_BIT
    return expected_budget(workspace.profile, gpu).for_engines(plan).problem()


def can_be_built(workspace: WorkspaceState) -> bool:
    return not (why_not_applicable(workspace) or why_unsupported(workspace))


def why_unusable(workspace: WorkspaceState) -> str | None:
    if why := why_not_applicable(workspace) or why_unsupported(workspace):
        return why
    store = EngineStore(workspace)
    if not store.is_calibrated:
        why = store.why_stale()
        calibrate_first = "the calibrate step has to run first"
        return f"{why}, and {calibrate_first}" if why else calibrate_first
    return store.why_incomplete()


def fingerprint(workspace: WorkspaceState) -> str | None:
    """A hash of the plans, if they can be used."""
    return None if why_unusable(workspace) else EngineStore(workspace).fingerprint()


def were_built(profile: Profile) -> bool:
    """Whether a whole set was once built in this workspace, for whichever inputs."""
    return (profile.paths.engines / BUILD_CONFIG).is_file()


def are_wanted(profile: Profile) -> bool:
    """Whether TensorRT is worth installing. `auto` prefers `int8`, so it only keeps up engines that were built."""
    return profile.needs_engines or (profile.backend == "auto" and profile.gpus == 1 and were_built(profile))


class EngineStore:
    """Only on a machine with a GPU. All but `why_stale` needs `is_calibrated`."""

    def __init__(self, workspace: WorkspaceState) -> None:
        assert isinstance(workspace.gpu, Gpu)
        self.path, self.gpu, self._workspace = workspace.profile.paths.engines, workspace.gpu, workspace
        self._machine = f"{self.gpu.machine}, driver {self.gpu.driver}"
        self._record = read_record(self.path / RECORD, FORMAT)
        self.is_calibrated = not calibration.why_stale(workspace) and calibration.fits_engines(workspace.profile)
        self._report = calibration.read_report(workspace.profile) if self.is_calibrated else {}

    @property
    def per_channel(self) -> bool | None:
        """Which kind of weight scale the trial engine settled on, once there has been one."""
        return self._record.get("per_channel")

    @property
    def block_times(self) -> BlockTimes | None:
        times = self._record.get("block_times")
        return BlockTimes(**times) if times else None

    @property
    def failure(self) -> str | None:
        """Why building or validating failed on this very machine."""
        return self._record.get("failure", {}).get(self._machine)

    def build_config(self, per_channel: bool | None = None) -> EngineBuildConfig:
        """By default, with the weight scales that were settled on. Each kind is held to its own error."""
        report, limit = self._report, self._workspace.profile.max_layer_error
        plan = guard.choose_plan(report, "fp8", limit)
        per_channel = self.per_channel is not False if per_channel is None else per_channel
        errors = report["static_errors"] if per_channel else report.get("per_matrix_errors", report["static_errors"])
        scales = {
            name: scale
            for name, scale in report["static_scales"].items()
            if name not in plan.linears and errors[name] <= limit
        }
        spec = replace(EngineSpec.of(self._workspace.profile), timesteps=report["timesteps"])
        return EngineBuildConfig(spec, guard.count_blocks(report), scales, sorted(plan.attentions), per_channel)

    def why_stale(self) -> str | None:
        if not (self.path / RECORD).exists():
            return "not built yet"
        if not {"made_from", "plans"} <= self._record.keys():
            return "their record is damaged, or from another release"
        return describe_changes(self._record["made_from"], self._made_from())

    def why_incomplete(self) -> str | None:
        if why := self.why_stale():
            return why
        if damaged := self.damaged():
            return f"{self.names(damaged)} missing or damaged"
        if unvalidated := self.unvalidated():
            return f"{self.names(unvalidated)} not yet checked on this GPU and driver"
        path = self.path / BUILD_CONFIG
        is_current = path.is_file() and path.read_bytes() == self.build_config().to_json().encode()
        return None if is_current else f"{BUILD_CONFIG} missing or damaged"

    def needs_building(self) -> bool:
        return bool(self.why_stale() or self.damaged())

    def damaged(self) -> list[int]:
        """The plans that are damaged or missing."""
        plans = self.build_config().plans
        found = iter(self._workspace.sha256(*(path for plan in plans for path in self._files(plan))))
        return [plan for plan in plans if [next(found), next(found)] != self._entry(plan).get("sha256")]

    def unvalidated(self) -> list[int]:
        return [plan for plan in self.build_config().plans if self._entry(plan).get(VALIDATED_ON) != self._machine]

    def names(self, plans: list[int]) -> str:
        return abbreviate([plan_path(self.path, plan).name for plan in plans])

    def fingerprint(self) -> str:
        return hash_json({name: entry["sha256"] for name, entry in self._record["plans"].items()})

    def clear(self) -> None:
        """The timing cache stays: TensorRT knows by itself which of its entries still apply."""
        (self.path / RECORD).unlink(missing_ok=True)
        for path in self.path.glob("*"):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != TIMING_CACHE:
                path.unlink()
        self._record = {}
        self._write(made_from=self._made_from(), plans={})

    def discard(self, plan: int) -> None:
        for path in self._files(plan):
            path.unlink(missing_ok=True)

    def mark_built(self, plan: int) -> None:
        self._set_entry(plan, {"sha256": self._workspace.sha256(*self._files(plan))})

    def mark_validated(self, plan: int) -> None:
        self._set_entry(plan, self._entry(plan) | {VALIDATED_ON: self._machine})

    def set_trial_result(self, per_channel: bool, times: BlockTimes | None = None) -> None:
        self._record["per_channel"] = per_channel  # first, since it decides which layers stay in 16 bits
        self._write(made_from=self._made_from(), block_times=times and times._asdict())

    def set_failure(self, reason: str | None) -> None:
        self._write(failure={self._machine: reason} if reason else {})

    def _made_from(self) -> dict[str, Any]:
        spec = EngineSpec.of(self._workspace.profile)
        made_from = self._workspace.dit_sources() | {
            "the GPU model": self.gpu.name,
            "TensorRT's version": installed_tensorrt(),
            "the size or window": [spec.frame_tokens, spec.window],
            "the graph's version": GRAPH,
        }
        if self.is_calibrated:
            scales = self._report["static_scales"]
            made_from["the calibration"] = hash_json(scales)
            made_from["the layers kept in 16 bits"] = sorted(scales.keys() - self.build_config().scales.keys())
        return made_from

    def _files(self, plan: int) -> tuple[Path, Path]:
        return plan_path(self.path, plan), answer_path(self.path, plan)

    def _entry(self, plan: int) -> dict[str, Any]:
        return self._record["plans"].get(plan_path(self.path, plan).name, {})

    def _set_entry(self, plan: int, entry: dict[str, Any]) -> None:
        self._write(plans=self._record["plans"] | {plan_path(self.path, plan).name: entry})

    def _write(self, **entries: Any) -> None:
        self._record |= entries
        write_record(self.path / RECORD, FORMAT, self._record)
