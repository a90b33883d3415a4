"""What loading can take from a workspace's restore."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from warmtalk.config.attention import ATTENTION_SPECS
from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import ENGINE_FALLBACK, Variant
from warmtalk.errors import UnavailableError
from warmtalk.system.digests import Digests
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.results import Candidate, Results, engines_won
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
    why_unproved: str | None = None  # if a restore is out of date

    def fingerprint_for(self, candidate: Candidate | None) -> str | None:
        """Of the engines that a result for this candidate is about."""
        return self.engines_fingerprint if isinstance(candidate, Variant) and candidate.uses_engines else None


def is_restored(profile: Profile) -> bool:
    paths = profile.paths
    return any(path.exists() for path in (paths.calibration, paths.prepared, paths.proof))


def named_artifacts(prepared_folder: Path | None, engines_folder: Path | None) -> Artifacts:
    """Folders that a caller names are taken on trust."""
    plan = prepared.read_plan(prepared_folder) if prepared_folder else ALL_EIGHT_BIT
    return Artifacts(plan, prepared_folder, engines_folder)


def valid_artifacts(workspace: WorkspaceState) -> Artifacts:
    paths, built = workspace.profile.paths, engines.fingerprint(workspace)
    has_prepared, plan = not prepared.why_stale(workspace), ALL_EIGHT_BIT
    if has_prepared:
        plan = prepared.read_plan(paths.prepared)
    elif not calibration.why_stale(workspace):
        plan = calibration.read_plan(workspace.profile)
    stale_input = proof.stale_input(workspace)
    why_unproved = stale_input[1] if stale_input else proof.folder(workspace).why_stale()
    return Artifacts(
        plan=plan,
        prepared=paths.prepared if has_prepared else None,
        engines=paths.engines if built else None,
        engines_fingerprint=built,
        has_checkpoint=not workspace.missing_checkpoint_files(),
        results=proof.machine_rejections(workspace) if why_unproved else proof.current_results(workspace),
        proof_identity=None if why_unproved else proof.identity(paths.proof),
        why_unproved=why_unproved,
    )


def find_artifacts(profile: Profile) -> Artifacts:
    """`valid_artifacts` for loading, which announces whatever is no longer valid."""
    if not is_restored(profile):
        return Artifacts()
    workspace = WorkspaceState(profile, Digests(profile.home, remember=False))
    artifacts = valid_artifacts(workspace)
    if profile.needs_engines and not artifacts.engines:
        advice = "use --backend auto"
        if engines.can_be_built(workspace):
            advice = "`warmtalk restore --backend tensorrt` builds them"
        raise UnavailableError(f"The engines cannot be used ({engines.why_unusable(workspace)}); {advice}.")
    if why := artifacts.why_unproved:
        slowly = "" if artifacts.prepared or workspace.lacks_fp8 else ", and the weights are merged anew"
        log.warning(
            "The restore is out of date (%s), so this run is unproved%s; `warmtalk restore` updates it.", why, slowly
        )
    elif not artifacts.engines and not engines.not_applicable(workspace):
        stored = proof.read_results(profile.paths.proof)
        attentions = [name for name in ATTENTION_SPECS if profile.attention in ("auto", name)]
        if any(engines_won(stored, Variant(ENGINE_FALLBACK, name, profile.compile)) for name in attentions):
            log.warning("Running without the engines, which changed since they were proved; a restore repairs them.")
    return artifacts


def kernel_cache_variables(profile: Profile) -> dict[str, str]:
    """These keep compiled kernels in the workspace, where they outlive the machine."""
    cache = profile.paths.kernel_cache.resolve()
    return {"TRITON_CACHE_DIR": str(cache / "triton"), "WARMTALK_KERNEL_CACHE": str(cache / "cuda")}
