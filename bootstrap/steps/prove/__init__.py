"""The `prove` step: find the fastest variant of the DiT that is right with this GPU, weights and libraries.

It stops at the first variant that passes. Another is proved when a restore, or `warmtalk.load`, is first asked for it.
"""

from dataclasses import replace

from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import run_worker
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError, WarmtalkError, abbreviate
from warmtalk.system.process import ChildError
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.verdict import (
    Candidate,
    Capabilities,
    Trial,
    Variant,
    Verdict,
    allowed_variants,
    best_variant,
    failed_trial,
    format_table,
    is_transient,
    next_candidate,
)
from warmtalk.weights.derived.workspace_state import WorkspaceState


def check(context: StepContext) -> CheckResult:
    """Names what this profile will run on, and fails if that is nothing."""
    workspace_state = context.workspace_state
    if why := workspace_state.cannot_run_model:
        return CheckResult("skipped", why)
    if stale := proof.stale_input(workspace_state):
        return CheckResult("needed", f"it follows {stale[0]}, which has to run")
    if why := proof.folder(workspace_state).why_stale():
        return CheckResult("needed", why)

    capabilities, verdict = proof.capabilities(workspace_state), proof.current_verdict(workspace_state)
    profile = _effective_profile(context.profile, capabilities)
    if candidate := next_candidate(profile, capabilities, verdict):
        return CheckResult("needed", f"{candidate} has not been tried")
    if not (best := best_variant(profile, capabilities, verdict)):
        raise _nothing_passed(profile, capabilities, verdict)
    if not (video := profile.paths.proof_video).exists():
        return CheckResult("needed", f"{video.name} missing")
    rejected = [name for name, trial in verdict.items() if trial.outcome == "rejected"]
    warning = f"; REJECTED: {abbreviate(rejected)}" if rejected else ""
    noise = ", which is coloured noise" if profile.tiny or profile.stand_in else ""
    return CheckResult("ok", f"{best}, {verdict[str(best)].seconds:.2f} s a forward{warning}; see {video}{noise}")


def run(context: StepContext) -> None:
    workspace_state = context.workspace_state
    if stale := proof.stale_input(workspace_state):
        raise WarmtalkError(f"prove needs {stale[0]} to run first: {stale[1]}.")
    folder, video = proof.folder(workspace_state), context.profile.paths.proof_video
    if folder.why_stale():
        with folder.building():
            pass
    capabilities, verdict = proof.capabilities(workspace_state), proof.current_verdict(workspace_state)
    profile = _effective_profile(context.profile, capabilities)
    if not video.exists():  # what passed is tried again, to make one
        verdict = {name: trial for name, trial in verdict.items() if trial.outcome != "passed"}

    earlier = dict(verdict)
    try:
        while next_candidate(profile, capabilities, verdict):
            _run_trials(replace(context, profile=profile), capabilities, verdict)
    finally:
        if video.exists():
            folder.register(video.name)
    context.info(format_table(verdict))
    for name, trial in verdict.items():
        if trial.outcome == "rejected" and name not in earlier:
            context.warn(f"{name} is REJECTED, and will not be used: {trial.reason}")
    if not best_variant(profile, capabilities, verdict):
        # What was only unavailable may be installed by the next restore.
        proof.write_verdict(folder.path, {name: it for name, it in verdict.items() if it.outcome != "unavailable"})
        raise _nothing_passed(profile, capabilities, verdict)


def _run_trials(context: StepContext, capabilities: Capabilities, verdict: Verdict) -> None:
    """One worker adds to `verdict` until nothing is left to try. If it dies, what it was trying is rejected."""
    artifacts, path = _artifacts(context.workspace_state, verdict), context.profile.paths.proof
    candidate: Candidate | None = None
    try:
        for candidate, trial in run_worker(context, "bootstrap.steps.prove.gpu:run_trials", capabilities, artifacts):
            if trial:
                verdict[str(candidate)] = trial
                proof.write_verdict(path, verdict)
    except ChildError as error:
        if candidate is None or str(candidate) in verdict:
            raise
        if is_transient(str(error)):
            raise UnavailableError(
                f"{candidate} could not be tried now. {error} Nothing was rejected: restore again once there is room."
            ) from error
        on_engines = isinstance(candidate, Variant) and candidate.backend == "tensorrt"
        fingerprint = artifacts.engines_fingerprint if on_engines else None
        verdict[str(candidate)] = Trial("rejected", str(error), engines=fingerprint)
        proof.write_verdict(path, verdict)


def _artifacts(workspace_state: WorkspaceState, verdict: Verdict) -> Artifacts:
    profile, built = workspace_state.profile, engines.fingerprint(workspace_state)
    return Artifacts(
        plan=calibration.read_plan(profile),
        prepared=None if prepared.why_stale(workspace_state) else profile.paths.prepared,
        engines=profile.paths.engines if built else None,
        engines_fingerprint=built,
        verdict=verdict,
    )


def _effective_profile(profile: Profile, capabilities: Capabilities) -> Profile:
    """Without engines, `tensorrt` is proved as `auto`: the engines step has said why there are none."""
    return replace(profile, backend="auto") if profile.backend == "tensorrt" and not capabilities.engines else profile


def _nothing_passed(profile: Profile, capabilities: Capabilities, verdict: Verdict) -> UnavailableError:
    first = allowed_variants(profile, capabilities, verdict)[0]
    trial = failed_trial(verdict, first)
    assert trial
    return UnavailableError(f"{first} is {trial.outcome}, and the profile allows nothing that passed: {trial.reason}")
