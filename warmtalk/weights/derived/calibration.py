"""calibration/: what 8 bits would cost each layer, and the 16-bit model's results that the proof compares with."""

import json
from pathlib import Path
from typing import Any

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.geometry import Size
from warmtalk.config.precision import PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.config.residency import Workload
from warmtalk.system.records import read_record
from warmtalk.weights.derived.folder import RECORD, DerivedFolder
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 3
OLDER_FORMAT = 2  # still read. It judged attention by one norm over all heads, and has no FRAMES
REPORT, PROBE, ANSWER, FRAMES = "calibration.json", "probe.safetensors", "answer.safetensors", "frames.safetensors"
PICTURE, SPEECH = "sample-picture", "sample-speech"  # read by content, so they need no extension
MAX_LAYER_ERROR = 0.10

_SIZE, _WINDOW = "the first size", "the window"


def folder(workspace_state: WorkspaceState) -> DerivedFolder:
    """The stored one. Its size and window are not compared: a layer's sensitivity does not depend on them."""
    path = workspace_state.profile.paths.calibration
    return DerivedFolder(workspace_state, path, _stored_format(path), workspace_state.model_sources())


def new_folder(workspace_state: WorkspaceState) -> DerivedFolder:
    profile = workspace_state.profile
    shape = {_SIZE: str(profile.default_sizes[0]), _WINDOW: profile.window}
    return DerivedFolder(workspace_state, profile.paths.calibration, FORMAT, workspace_state.model_sources() | shape)


def why_stale(workspace_state: WorkspaceState) -> str | None:
    stored = folder(workspace_state)
    if why := stored.why_stale():
        return why
    named = workspace_state.sample  # when none is named, the one that was used last time will do
    if named and workspace_state.sha256(*named) != workspace_state.sha256(stored.path / PICTURE, stored.path / SPEECH):
        return "the sample changed"
    return None


def read_report(profile: Profile) -> dict[str, Any]:
    return json.loads((profile.paths.calibration / REPORT).read_bytes())


def plan_from(report: dict[str, Any]) -> PrecisionPlan:
    linears, attentions = (
        frozenset(name for name, error in report[errors].items() if not error <= MAX_LAYER_ERROR)
        for errors in ("linear_errors", "attention_errors")
    )
    return PrecisionPlan(linears, frozenset(map(int, attentions)))


def read_plan(profile: Profile) -> PrecisionPlan:
    return plan_from(read_report(profile))


def calibrated_shape(profile: Profile) -> Workload:
    """The size and the window of the stored probe and frames."""
    path = profile.paths.calibration
    made_from = read_record(path / RECORD, _stored_format(path))["made_from"]
    return Workload(Size.parse(made_from[_SIZE]), made_from[_WINDOW])


def fits_engines(profile: Profile) -> bool:
    """Whether the probe has the one shape that this profile's engines take, so that they can be proved on it."""
    size, window, _ = calibrated_shape(profile)
    calibrated, wanted = EngineSpec(str(size), window, []), EngineSpec.of(profile)
    return (calibrated.frame_tokens, calibrated.window) == (wanted.frame_tokens, wanted.window)


def _stored_format(path: Path) -> int:
    return OLDER_FORMAT if read_record(path / RECORD, OLDER_FORMAT) else FORMAT
