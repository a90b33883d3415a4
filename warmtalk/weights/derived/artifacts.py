"""What loading can take from a workspace's restore."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.system.digests import Digests
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.results import Results, allowed_variants, engines_won
from warmtalk.weights.derived.workspace_state import WorkspaceState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifacts:
    """The default is a workspace that was never restored."""

    plan: PrecisionPlan = ALL_EIGHT_BIT
    prepared: Path | None = None
    engines: Path | None = None
    engines_fingerprint: str | None = None  # None for engines that the caller named: those are used unproved
    has_checkpoint: bool = True
    results: Results = field(default_factory=dict)
    proof_identity: str | None = None  # if the proof is valid, so that further results can be added to it


def is_restored(profile: Profile) -> bool:
    paths = profile.paths
    return any(path.exists() for path in (paths.calibration, paths.prepared, paths.proof))


def named_artifacts(prepared_folder: Path | None, engines_folder: Path | None) -> Artifacts:
    """Folders that a caller names are taken on trust."""
    plan = prepared.read_plan(prepared_folder) if prepared_folder else ALL_EIGHT_BIT
    return Artifacts(plan, prepared_folder, engines_folder)


def find_artifacts(profile: Profile) -> Artifacts:
    """Those that are still valid. Anything that is not is announced."""
    if not is_restored(profile):
        return Artifacts()
    workspace_state, paths = WorkspaceState(profile, Digests(profile.home, remember=False)), profile.paths
    built = engines.fingerprint(workspace_state)
    if profile.backend == "tensorrt" and not built:
        hopeless = engines.not_applicable(workspace_state) or engines.why_unsupported(workspace_state)
        advice = "use --backend auto" if hopeless else "`warmtalk restore --backend tensorrt` builds them"
        raise UnavailableError(f"The engines cannot be used ({engines.why_unusable(workspace_state)}); {advice}.")

    has_prepared, plan = not prepared.why_stale(workspace_state), ALL_EIGHT_BIT
    if has_prepared:
        plan = prepared.read_plan(paths.prepared)
    elif not calibration.why_stale(workspace_state):
        plan = calibration.read_plan(profile)

    stale_input = proof.stale_input(workspace_state)
    if why := stale_input[1] if stale_input else proof.folder(workspace_state).why_stale():
        slowly = "" if has_prepared or workspace_state.lacks_fp8 else ", and the weights are merged anew"
        log.warning(
            "The restore is out of date (%s), so this run is unproved%s; `warmtalk restore` updates it.", why, slowly
        )
    elif not built and not engines.not_applicable(workspace_state):
        stored = proof.read_results(paths.proof)
        variants = allowed_variants(profile, proof.capabilities(workspace_state), stored)
        if any(engines_won(stored, variant) for variant in variants):
            log.warning("Running without the engines, which changed since they were proved; a restore repairs them.")
    return Artifacts(
        plan=plan,
        prepared=paths.prepared if has_prepared else None,
        engines=paths.engines if built else None,
        engines_fingerprint=built,
        has_checkpoint=not workspace_state.missing_checkpoint_files(),
        results=proof.machine_rejections(workspace_state) if why else proof.current_results(workspace_state),
        proof_identity=None if why else proof.identity(paths.proof),
    )


def kernel_cache_variables(profile: Profile) -> dict[str, str]:
    """These keep compiled kernels in the workspace, where they outlive the machine."""
    cache = profile.paths.kernel_cache.resolve()
    return {"TRITON_CACHE_DIR": str(cache / "triton"), "WARMTALK_KERNEL_CACHE": str(cache / "cuda")}
