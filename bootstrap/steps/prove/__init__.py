"""The `prove` step: find the best variant of the DiT that is right with this GPU, weights and libraries.

It stops at the first variant that passes. Another is proved when a restore, or `warmtalk.load`, is first asked for it.
"""

from dataclasses import replace

from bootstrap.restore.privacy import protect_workspace
from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker
from bootstrap.steps import prepare
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError, WarmtalkError, abbreviate
from warmtalk.runtime.select import Capabilities, allowed_variants, best_variant, next_candidate
from warmtalk.system.process import ChildError
from warmtalk.weights.derived import proof
from warmtalk.weights.derived.artifacts import Artifacts, valid_artifacts
from warmtalk.weights.derived.results import Candidate, CheckResult, Results, failed_result, format_table, is_transient


def check(context: StepContext) -> StepCheck:
    """Names what this profile will run on, and fails if that is nothing."""
    workspace = context.workspace_state
    if why := workspace.cannot_run_model:
        return StepCheck("skipped", why)
    if stale := proof.stale_input(workspace):
        return StepCheck("needed", f"it follows {stale[0]}, which has to run")
    artifacts = valid_artifacts(workspace)
    if artifacts.why_proof_stale:
        return StepCheck("needed", artifacts.why_proof_stale)

    capabilities, results = Capabilities.of(workspace.compute_capability, artifacts), artifacts.results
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
    workspace = context.workspace_state
    if stale := proof.stale_input(workspace):
        raise WarmtalkError(f"prove needs {stale[0]} to run first: {stale[1]}.")
    _start_anew_if_stale(context)
    wanted = prepare.wanted_format(workspace)
    _prove(context)
    if prepare.wanted_format(workspace) != wanted:  # nothing passed in that format, so the next is prepared and proved
        failures = {name: it for name, it in proof.current_results(workspace).items() if it.outcome != "passed"}
        prepare.run(context)
        _start_anew_if_stale(context)
        proof.write_results(context.profile.paths.proof, failures)
        _prove(context)


def _start_anew_if_stale(context: StepContext) -> None:
    if (folder := proof.folder(context.workspace_state)).why_stale():
        with folder.building():
            pass
        protect_workspace(context.profile.home)  # its video will show the sample


def _prove(context: StepContext) -> None:
    workspace = context.workspace_state
    folder, video = proof.folder(workspace), context.profile.paths.proof_video
    artifacts = valid_artifacts(workspace)
    capabilities, results = Capabilities.of(workspace.compute_capability, artifacts), artifacts.results
    profile = _effective_profile(context.profile, capabilities)
    if not video.exists():  # what passed is tried again, to make one
        results = {name: result for name, result in results.items() if result.outcome != "passed"}

    earlier = dict(results)
    try:
        while next_candidate(profile, capabilities, results):
            _run_checks(replace(context, profile=profile), capabilities, replace(artifacts, results=results))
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


def _run_checks(context: StepContext, capabilities: Capabilities, artifacts: Artifacts) -> None:
    """One worker adds to the results until nothing is left to try. If it dies, what it was trying is rejected."""
    results, path = artifacts.results, context.profile.paths.proof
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
        results[str(candidate)] = CheckResult("rejected", str(error), engines=artifacts.fingerprint_for(candidate))
        proof.write_results(path, results)


def _effective_profile(profile: Profile, capabilities: Capabilities) -> Profile:
    """Without engines, `tensorrt` is proved as `auto`: the engines step has said why there are none."""
    return replace(profile, backend="auto") if profile.needs_engines and not capabilities.engines else profile


def _nothing_passed(profile: Profile, capabilities: Capabilities, results: Results) -> UnavailableError:
    first = allowed_variants(profile, capabilities, results)[0]
    result = failed_result(results, first)
    assert result
    return UnavailableError(f"{first} is {result.outcome}, and the profile allows nothing that passed: {result.reason}")
