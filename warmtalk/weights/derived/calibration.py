"""calibration/: what 8 bits would cost each layer, and the 16-bit model's results that the proof compares with."""

import json
from typing import Any

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.geometry import Size
from warmtalk.config.precision import EightBitFormat, Plans
from warmtalk.config.profile import Profile
from warmtalk.config.residency import Workload
from warmtalk.system.records import read_record
from warmtalk.weights.derived import guard
from warmtalk.weights.derived.folder import RECORD, DerivedFolder, stored_version
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 4
# 3 measured only FP8, and attention from 16-bit inputs. 2 also took one norm over all heads, and has no FRAMES.
READABLE_FORMATS = (2, 3, FORMAT)
REPORT, PROBE, ANSWER, FRAMES = "calibration.json", "probe.safetensors", "answer.safetensors", "frames.safetensors"
PICTURE, SPEECH = "sample-picture", "sample-speech"  # read by content, so they need no extension
FETCHED, DRAWN = "InfiniteTalk's sample", "the built-in drawn sample"  # any other name is a user's own sample

_SIZE, _WINDOW = "the first size", "the window"


def folder(workspace_state: WorkspaceState) -> DerivedFolder:
    """The stored one. Its size and window are not compared: a layer's sensitivity does not depend on them."""
    path = workspace_state.profile.paths.calibration
    return DerivedFolder(workspace_state, path, stored_version(path, READABLE_FORMATS), workspace_state.model_sources())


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


def read_plans(profile: Profile, has_fp8: bool = True) -> Plans:
    """For each backend that was measured, and that the GPU can run."""
    report = read_report(profile)
    formats: list[EightBitFormat] = ["int8"] if guard.measures_both_formats(report) else []
    formats += ["fp8"] if has_fp8 else []
    return {format: guard.choose_plan(report, format, profile.max_layer_error, has_fp8) for format in formats}


def calibrated_shape(profile: Profile) -> Workload:
    """The size and the window of the stored probe and frames."""
    path = profile.paths.calibration
    made_from = read_record(path / RECORD, stored_version(path, READABLE_FORMATS))["made_from"]
    return Workload(Size.parse(made_from[_SIZE]), made_from[_WINDOW])


def fits_engines(profile: Profile) -> bool:
    """Whether the probe has the one shape that this profile's engines take, so that they can be proved on it."""
    size, window, _ = calibrated_shape(profile)
    calibrated, wanted = EngineSpec(str(size), window, []), EngineSpec.of(profile)
    return (calibrated.frame_tokens, calibrated.window) == (wanted.frame_tokens, wanted.window)
