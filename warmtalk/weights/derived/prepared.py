"""prepared/: the DiT, merged and quantised. `warmtalk.weights.prepared` reads its tensors."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from warmtalk.config.precision import PrecisionPlan
from warmtalk.weights.derived import calibration, guard
from warmtalk.weights.derived.folder import DerivedFolder, stored_version
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 2
READABLE_FORMATS = (1, FORMAT)  # 1 is always FP8, and does not say so
MODEL = "model.json"  # the sizes and the plan


def folder(workspace: WorkspaceState) -> DerivedFolder:
    """The stored one."""
    path = workspace.profile.paths.prepared
    return DerivedFolder(workspace, path, stored_version(path, READABLE_FORMATS), workspace.dit_sources())


def building(workspace: WorkspaceState) -> AbstractContextManager[Path]:
    """Weights that are whole and current stay until the new ones are, so the disk must then take both."""
    stored = folder(workspace)
    return replace(stored, version=FORMAT).building(keep_old=not stored.why_stale())


def why_stale(workspace: WorkspaceState) -> str | None:
    """None if the folder can serve here, on the backend that it was written for."""
    stored, profile = folder(workspace), workspace.profile
    if why := stored.why_stale():
        return why
    plan = read_plan(stored.path)
    if workspace.lacks_fp8 and "fp8" in plan.all_formats:
        return f"it has layers in FP8, and {workspace.lacks_fp8}"
    if calibration.why_stale(workspace) or guard.holds(calibration.read_report(profile), plan, profile.max_layer_error):
        return None
    return f"a max_layer_error of {profile.max_layer_error:g} promotes more layers"


def usable_plan(workspace: WorkspaceState) -> PrecisionPlan | None:
    return None if why_stale(workspace) else read_plan(workspace.profile.paths.prepared)


def read_plan(path: Path) -> PrecisionPlan:
    model = json.loads((path / MODEL).read_bytes())
    return PrecisionPlan(
        linears=frozenset(model["linears_in_16_bits"]),
        attentions=frozenset(model["attentions_in_16_bits"]),
        format=model.get("format", "fp8"),
        fp8_linears=frozenset(model.get("linears_in_fp8", ())),
    )
