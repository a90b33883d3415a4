"""prepared/: the DiT, merged and quantised. `warmtalk.weights.prepared` reads its tensors."""

import json
from pathlib import Path

from warmtalk.config.precision import PrecisionPlan
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.folder import DerivedFolder
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 1
MODEL = "model.json"  # the sizes, and the layers in 16 bits


def folder(workspace: WorkspaceState) -> DerivedFolder:
    return DerivedFolder(workspace, workspace.profile.paths.prepared, FORMAT, workspace.dit_sources())


def why_stale(workspace: WorkspaceState) -> str | None:
    """While there is no valid calibration, the plan that the folder was written by is the best one known."""
    stored = folder(workspace)
    if why := stored.why_stale():
        return why
    if not calibration.why_stale(workspace) and read_plan(stored.path) != calibration.read_plan(workspace.profile):
        return "the layers kept in 16 bits changed"
    return None


def read_plan(path: Path) -> PrecisionPlan:
    model = json.loads((path / MODEL).read_bytes())
    return PrecisionPlan(frozenset(model["linears_in_16_bits"]), frozenset(model["attentions_in_16_bits"]))
