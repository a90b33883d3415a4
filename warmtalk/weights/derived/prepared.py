"""prepared/: the DiT, merged and quantised. `warmtalk.weights.prepared` reads its tensors."""

import json
from pathlib import Path

from warmtalk.config.precision import PrecisionPlan
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.folder import DerivedFolder
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 1
MODEL = "model.json"  # the sizes, and the layers in 16 bits


def folder(workspace_state: WorkspaceState) -> DerivedFolder:
    return DerivedFolder(workspace_state, workspace_state.profile.paths.prepared, FORMAT, workspace_state.dit_sources())


def why_stale(workspace_state: WorkspaceState) -> str | None:
    """While there is no valid calibration, the plan that the folder was written by is the best one known."""
    stored = folder(workspace_state)
    if why := stored.why_stale():
        return why
    if not calibration.why_stale(workspace_state) and read_plan(stored.path) != calibration.read_plan(
        workspace_state.profile
    ):
        return "the layers kept in 16 bits changed"
    return None


def read_plan(path: Path) -> PrecisionPlan:
    model = json.loads((path / MODEL).read_bytes())
    return PrecisionPlan(frozenset(model["linears_in_16_bits"]), frozenset(model["attentions_in_16_bits"]))
