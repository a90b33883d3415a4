"""What loading can take from a workspace's restore."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from warmtalk.config.attention import ATTENTION_SPECS
from warmtalk.config.precision import ALL_EIGHT_BIT, Plans, PrecisionPlan, unguarded_plans
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import ENGINE_FALLBACK, Variant
from warmtalk.errors import UnavailableError
from warmtalk.system.digests import Digests
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.engine_build import EngineBuildConfig
from warmtalk.weights.derived.results import Candidate, Results, engines_won
from warmtalk.weights.derived.workspace_state import WorkspaceState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifacts:
    """The default is for stand-ins that were never restored, which run in 8 bits with no calibration or proof."""

    plans: Plans = field(default_factory=unguarded_plans)
    prepared: Path | None = None  # written by the first of `plans`
    engines: Path | None = None
    engines_fingerprint: str | None = None  # None for engines that the caller named
    has_checkpoint: bool = True
    is_calibrated: bool = False  # so there is an answer, against which whatever runs is proved first
    why_uncalibrated: str | None = None  # if a calibration is needed and there is none: only 16 bits may then run
    results: Results = field(default_factory=dict)
    proof_identity: str | None = None  # if the proof is valid, so that further results can be added to it
    why_proof_stale: str | None = None

    @property
    def engines_plan(self) -> PrecisionPlan:
        """Their static scales may have kept more linears in 16 bits than `fp8`'s plan does."""
        with suppress(UnavailableError):  # which loading them reports
            if self.engines:
                return EngineBuildConfig.read(self.engines).precision
        return ALL_EIGHT_BIT

    def prepared_for(self, backend: str) -> Path | None:
        return self.prepared if backend == next(iter(self.plans), None) else None

    def fingerprint_for(self, candidate: Candidate | None) -> str | None:
        """Of the engines that a result for this candidate is about."""
        return self.engines_fingerprint if isinstance(candidate, Variant) and candidate.uses_engines else None


def is_restored(profile: Profile) -> bool:
    paths = profile.paths
    return any(path.exists() for path in (paths.calibration, paths.prepared, paths.proof))


def named_engines(profile: Profile, folder: Path) -> Artifacts:
    if not profile.uses_stand_ins:
        raise UnavailableError("Engines outside a workspace cannot be proved, so only stand-ins may run on them.")
    return Artifacts({"fp8": PrecisionPlan()}, engines=folder)


def valid_artifacts(workspace: WorkspaceState) -> Artifacts:
    profile, has_checkpoint = workspace.profile, not workspace.missing_checkpoint_files()
    if why := calibration.why_stale(workspace):
        rejections = proof.machine_rejections(workspace)
        return Artifacts(
            {}, has_checkpoint=has_checkpoint, why_uncalibrated=why, results=rejections, why_proof_stale=why
        )
    stored, built = prepared.usable_plan(workspace), engines.fingerprint(workspace)
    plans = {stored.format: stored} if stored else {}
    if has_checkpoint:  # the others are merged and quantised while they load
        chosen = calibration.read_plans(profile, has_fp8=not workspace.lacks_fp8)
        plans |= {format: plan for format, plan in chosen.items() if format not in plans}
    why_proof_stale = prepared.why_stale(workspace) or proof.folder(workspace).why_stale()
    if why_proof_stale:  # an error may be the old weights' or the old plan's, and loading will measure it again
        results = {name: each for name, each in proof.machine_rejections(workspace).items() if not each.is_too_far_off}
    else:
        results = proof.current_results(workspace)
    return Artifacts(
        plans=plans,
        prepared=profile.paths.prepared if stored else None,
        engines=profile.paths.engines if built else None,
        engines_fingerprint=built,
        has_checkpoint=has_checkpoint,
        is_calibrated=True,
        results=results,
        proof_identity=None if why_proof_stale else proof.identity(profile.paths.proof),
        why_proof_stale=why_proof_stale,
    )


def find_artifacts(profile: Profile) -> Artifacts:
    """`valid_artifacts` for loading, which announces whatever is no longer valid."""
    workspace = WorkspaceState(profile, Digests(profile.home, remember=False))
    workspace.require_found_files_unchanged()
    if not is_restored(profile):
        return Artifacts() if profile.uses_stand_ins else Artifacts({}, why_uncalibrated="no restore has run")
    artifacts = valid_artifacts(workspace)
    if profile.needs_engines and not artifacts.engines:
        advice = "use --backend auto"
        if engines.can_be_built(workspace):
            advice = "`warmtalk restore --backend tensorrt` builds them"
        raise UnavailableError(f"The engines cannot be used ({engines.why_unusable(workspace)}); {advice}.")
    if not artifacts.plans:  # the selection says what follows
        return artifacts
    if why := artifacts.why_proof_stale:
        log.warning("The restore is out of date (%s), so each start proves again until `warmtalk restore` runs.", why)
    elif not artifacts.engines and not engines.why_not_applicable(workspace):
        stored = proof.read_results(profile.paths.proof)
        attentions = [name for name in ATTENTION_SPECS if profile.attention in ("auto", name)]
        if any(engines_won(stored, Variant(ENGINE_FALLBACK, name, profile.compile)) for name in attentions):
            log.warning("Running without the engines, which changed since they were proved; a restore repairs them.")
    return artifacts


def kernel_cache_variables(profile: Profile) -> dict[str, str]:
    """These keep compiled kernels in the workspace, where they outlive the machine."""
    cache = profile.paths.kernel_cache.resolve()
    return {"TRITON_CACHE_DIR": str(cache / "triton"), "WARMTALK_KERNEL_CACHE": str(cache / "cuda")}
