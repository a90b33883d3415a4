"""proof/: the results of what has been tried with this GPU, these weights and these libraries, and a video of it."""

import hashlib
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from warmtalk.system.machine import Gpu
from warmtalk.system.records import read_record, write_record
from warmtalk.weights.derived import calibration, engines, prepared
from warmtalk.weights.derived.folder import RECORD, DerivedFolder, describe_changes, hash_json
from warmtalk.weights.derived.results import CheckResult, Results
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 2
RESULTS = "verdict.json"
LIBRARIES = (
    *("torch", "triton", "transformers", "cuda-bindings", "nvidia-"),
    *("xformers", "flash-attn", "flash_attn", "sageattention"),
)
# The code that a proof runs or is decided by, as patterns under warmtalk/. A change to any other leaves it valid.
COMPUTING = (
    *("model/**/*", "kernels/**/*", "backends/**/*", "weights/*", "pipeline/*"),
    *("runtime/load.py", "runtime/verify.py", "config/precision.py", "config/schedule.py"),
)
NOT_COMPUTING = (
    "weights/manifest.py",
    "weights/origin.py",
    "weights/stand_in.py",
    "weights/troubles.py",
    "pipeline/generation.py",
    "pipeline/live.py",
    "pipeline/schedules.py",
    "pipeline/timeline.py",
)


def folder(workspace: WorkspaceState) -> DerivedFolder:
    made_from = {
        "the calibration": calibration.folder(workspace).fingerprint(),
        "the prepared weights": prepared.folder(workspace).fingerprint(),
        "max_layer_error": workspace.profile.max_layer_error,  # it decides the plans that are not prepared
    }
    return DerivedFolder(workspace, workspace.profile.paths.proof, FORMAT, made_from | _machine(workspace))


def stale_input(workspace: WorkspaceState) -> tuple[str, str] | None:
    """The first of the steps before `prove` whose folder is not valid, and why."""
    if why := calibration.why_stale(workspace):
        return "calibrate", why
    if why := prepared.why_stale(workspace):
        return "prepare", why
    needed, stored = workspace.profile.named_format, prepared.read_plan(workspace.profile.paths.prepared).format
    if needed not in (None, stored):
        return "prepare", f"the weights are in {stored.upper()}"
    return None


def read_results(path: Path) -> Results:
    """It grows as further variants are asked for. So the record has no hash of it, and a damaged one is empty."""
    try:
        return {name: CheckResult(**result) for name, result in read_record(path / RESULTS, FORMAT)["trials"]}
    except (KeyError, TypeError, ValueError):
        return {}


def current_results(workspace: WorkspaceState) -> Results:
    """Without the results of engines that have since been rebuilt or lost."""
    built = engines.fingerprint(workspace)
    results = read_results(workspace.profile.paths.proof)
    return {name: result for name, result in results.items() if result.engines in (None, built)}


def machine_rejections(workspace: WorkspaceState) -> Results:
    """What was rejected with this GPU and these libraries, on whichever weights. A wrong kernel stays wrong."""
    made_from = read_record(workspace.profile.paths.proof / RECORD, FORMAT).get("made_from")
    if made_from is None or describe_changes(made_from, _machine(workspace)):
        return {}
    return {name: result for name, result in current_results(workspace).items() if result.outcome == "rejected"}


def write_results(path: Path, results: Results) -> None:
    write_record(path / RESULTS, FORMAT, {"trials": [[name, asdict(result)] for name, result in results.items()]})


def identity(path: Path) -> str:
    """Differs once a restore has replaced the proof with one of other inputs."""
    return hash_json(read_record(path / RECORD, FORMAT).get("made_from"))


def _machine(workspace: WorkspaceState) -> dict[str, object]:
    gpu = workspace.gpu
    installed = (each for each in metadata.distributions() if (each.name or "").lower().startswith(LIBRARIES))
    return {
        "the GPU or its driver": [gpu.name, gpu.driver] if isinstance(gpu, Gpu) else [],
        "a library": sorted({f"{each.name} {each.version}" for each in installed}),
        "warmtalk's code": code_digest(Path(__file__).parents[2]),
    }


def code_digest(package: Path) -> str:
    found = {path for pattern in COMPUTING for path in package.glob(pattern) if path.suffix in (".py", ".cu", ".cuh")}
    paths = sorted(found - {package / name for name in NOT_COMPUTING})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
