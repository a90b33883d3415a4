"""proof/: the results on what has been tried with this GPU, these weights and these libraries, and a video of it."""

import hashlib
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from warmtalk.system.machine import HOPPER, Gpu
from warmtalk.system.records import read_record, write_record
from warmtalk.weights.derived import calibration, engines, prepared
from warmtalk.weights.derived.folder import RECORD, DerivedFolder, describe_changes, hash_json
from warmtalk.weights.derived.results import Capabilities, CheckResult, Results
from warmtalk.weights.derived.workspace_state import WorkspaceState

FORMAT = 2
RESULTS = "verdict.json"
LIBRARIES = (
    *("torch", "triton", "transformers", "cuda-bindings", "nvidia-"),
    *("xformers", "flash-attn", "flash_attn", "sageattention"),
)


def folder(workspace_state: WorkspaceState) -> DerivedFolder:
    made_from = {
        "the calibration": calibration.folder(workspace_state).fingerprint(),
        "the prepared weights": prepared.folder(workspace_state).fingerprint(),
    }
    return DerivedFolder(
        workspace_state, workspace_state.profile.paths.proof, FORMAT, made_from | _machine(workspace_state)
    )


def stale_input(workspace_state: WorkspaceState) -> tuple[str, str] | None:
    """The first of the steps before `prove` whose folder is not valid, and why."""
    if why := calibration.why_stale(workspace_state):
        return "calibrate", why
    if not workspace_state.lacks_fp8 and (why := prepared.why_stale(workspace_state)):
        return "prepare", why
    return None


def capabilities(workspace_state: WorkspaceState) -> Capabilities:
    gpu = workspace_state.gpu
    return Capabilities(
        gpu=isinstance(gpu, Gpu),
        fp8=isinstance(gpu, Gpu) and not workspace_state.lacks_fp8,
        hopper=isinstance(gpu, Gpu) and gpu.capability in (HOPPER, ()),  # if nvidia-smi does not say, a result will
        checkpoint=not workspace_state.missing_checkpoint_files(),
        engines=engines.fingerprint(workspace_state) is not None,
    )


def read_results(path: Path) -> Results:
    """It grows as further variants are asked for. So the record has no hash of it, and a damaged one is empty."""
    try:
        return {name: CheckResult(**result) for name, result in read_record(path / RESULTS, FORMAT)["trials"]}
    except (KeyError, TypeError, ValueError):
        return {}


def current_results(workspace_state: WorkspaceState) -> Results:
    """Without what it says of engines that are no longer the ones here."""
    built = engines.fingerprint(workspace_state)
    results = read_results(workspace_state.profile.paths.proof)
    return {name: result for name, result in results.items() if result.engines in (None, built)}


def machine_rejections(workspace_state: WorkspaceState) -> Results:
    """What was rejected with this GPU and these libraries, on whichever weights. A wrong kernel stays wrong."""
    made_from = read_record(workspace_state.profile.paths.proof / RECORD, FORMAT).get("made_from")
    if made_from is None or describe_changes(made_from, _machine(workspace_state)):
        return {}
    return {name: result for name, result in current_results(workspace_state).items() if result.outcome == "rejected"}


def write_results(path: Path, results: Results) -> None:
    write_record(path / RESULTS, FORMAT, {"trials": [[name, asdict(result)] for name, result in results.items()]})


def identity(path: Path) -> str:
    """Differs once a restore has replaced the proof with one of other inputs."""
    return hash_json(read_record(path / RECORD, FORMAT).get("made_from"))


def _machine(workspace_state: WorkspaceState) -> dict[str, object]:
    gpu = workspace_state.gpu
    installed = (each for each in metadata.distributions() if (each.name or "").lower().startswith(LIBRARIES))
    return {
        "the GPU or its driver": [gpu.name, gpu.driver] if isinstance(gpu, Gpu) else [],
        "a library": sorted({f"{each.name} {each.version}" for each in installed}),
        "warmtalk's code": _code_digest(),
    }


def _code_digest() -> str:
    """Of all that makes a window or judges one, so that an update is proved again."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
