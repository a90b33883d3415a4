"""The `prove` step: find the fastest variant of the DiT that is right with this GPU, weights and libraries.

It stops at the first variant that passes. Another is proved when a restore, or `warmtalk.load`, is first asked for it.
"""

from dataclasses import replace

from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError, WarmtalkError, abbreviate
from warmtalk.system.process import ChildError
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import (
    Candidate,
    Capabilities,
    CheckResult,
    Results,
    Variant,
    allowed_variants,
    best_variant,
    failed_result,
    format_table,
    is_transient,
    next_candidate,
)
from warmtalk.weights.derived.workspace_state import WorkspaceState


def check(context: StepContext) -> StepCheck:
    """Names what this profile will run on, and fails if that is nothing."""
    workspace_state = context.workspace_state
    if why := workspace_state.cannot_run_model:
        return StepCheck("skipped", why)
    if stale := proof.stale_input(workspace_state):
        return StepCheck("needed", f"it follows {stale[0]}, which has to run")
    if why := proof.folder(workspace_state).why_stale():
        return StepCheck("needed", why)

    capabilities, results = proof.capabilities(workspace_state), proof.current_results(workspace_state)
    profile = _effective_profile(context.profile, capabilities)
    if candidate := next_candidate(profile, capabilities, results):
        return StepCheck("needed", f"{candidate} has not been tried")
    if not (best := best_variant(profile, capabilities, results)):
        raise _nothing_passed(profile, capabilities, results)
    if not (video := profile.paths.proof_video).exists():
        return StepCheck("needed", f"{video.name} missing")
    rejected = [name for name, result in results.items() if result.outcome == "rejected"]
    warning = f"; REJECTED: {abbreviate(rejected)}" if rejected else ""
    noise = ", which is coloured noise" if profile.tiny or profile.stand_in else ""
    return StepCheck("ok", f"{best}, {results[str(best)].seconds:.2f} s a forward{warning}; see {video}{noise}")


def run(context: StepContext) -> None:
    workspace_state = context.workspace_state
    if stale := proof.stale_input(workspace_state):
        raise WarmtalkError(f"prove needs {stale[0]} to run first: {stale[1]}.")
    folder, video = proof.folder(workspace_state), context.profile.paths.proof_video
    if folder.why_stale():
        with folder.building():
            pass
    capabilities, results = proof.capabilities(workspace_state), proof.current_results(workspace_state)
    profile = _effective_profile(context.profile, capabilities)
    if not video.exists():  # what passed is tried again, to make one
        results = {name: result for name, result in results.items() if result.outcome != "passed"}

    earlier = dict(results)
    try:
        while next_candidate(profile, capabilities, results):
            _run_checks(replace(context, profile=profile), capabilities, results)
    finally:
        if video.exists():
            folder.register(video.name)
    context.info(format_table(results))
    for name, result in results.items():
        if result.outcome == "rejected" and name not in earlier:
            context.warn(f"{name} is REJECTED, and will not be used: {result.reason}")
    if not best_variant(profile, capabilities, results):
        # What was only unavailable may be installed by the next restore.
        proof.write_results(folder.path, {name: it for name, it in results.items() if it.outcome != "unavailable"})
        raise _nothing_passed(profile, capabilities, results)


def _run_checks(context: StepContext, capabilities: Capabilities, results: Results) -> None:
    """One worker adds to `results` until nothing is left to try. If it dies, what it was trying is rejected."""
    artifacts, path = _artifacts(context.workspace_state, results), context.profile.paths.proof
    candidate: Candidate | None = None
    try:
        for candidate, result in run_worker(context, "bootstrap.steps.prove.gpu:run_checks", capabilities, artifacts):
            if result:
                results[str(candidate)] = result
                proof.write_results(path, results)
    except ChildError as error:
        if candidate is None or str(candidate) in results:
            raise
        if is_transient(str(error)):
            raise UnavailableError(
                f"{candidate} could not be tried now. {error} Nothing was rejected: restore again once there is room."
            ) from error
        on_engines = isinstance(candidate, Variant) and candidate.backend == "tensorrt"
        fingerprint = artifacts.engines_fingerprint if on_engines else None
        results[str(candidate)] = CheckResult("rejected", str(error), engines=fingerprint)
        proof.write_results(path, results)


def _artifacts(workspace_state: WorkspaceState, results: Results) -> Artifacts:
    profile, built = workspace_state.profile, engines.fingerprint(workspace_state)
    return Artifacts(
        plan=calibration.read_plan(profile),
        prepared=None if prepared.why_stale(workspace_state) else profile.paths.prepared,
        engines=profile.paths.engines if built else None,
        engines_fingerprint=built,
        results=results,
    )


def _effective_profile(profile: Profile, capabilities: Capabilities) -> Profile:
    """Without engines, `tensorrt` is proved as `auto`: the engines step has said why there are none."""
    return replace(profile, backend="auto") if profile.backend == "tensorrt" and not capabilities.engines else profile


def _nothing_passed(profile: Profile, capabilities: Capabilities, results: Results) -> UnavailableError:
    first = allowed_variants(profile, capabilities, results)[0]
    result = failed_result(results, first)
    assert result
    return UnavailableError(f"{first} is {result.outcome}, and the profile allows nothing that passed: {result.reason}")
