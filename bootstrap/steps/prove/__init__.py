"""The `prove` step: find the fastest way of running the DiT that is right with this GPU, weights and libraries.

It stops at the first way that passes. Another is proved when a restore, or `warmtalk.load`, is first asked for it.
"""

from dataclasses import replace

from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import run_worker
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError, WarmtalkError, abbreviate
from warmtalk.system.process import ChildError
from warmtalk.weights.derived import calibration, engines, prepared, proof
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.inventory import Inventory
from warmtalk.weights.derived.verdict import (
    Capabilities,
    Trial,
    Verdict,
    Way,
    allowed_ways,
    best_way,
    failed_trial,
    format_table,
    is_transient,
    next_subject,
)


def check(context: StepContext) -> CheckResult:
    """Names what this profile will run on, and fails if that is nothing."""
    inventory = context.inventory
    if why := inventory.cannot_run_model:
        return CheckResult("skipped", why)
    if stale := proof.stale_input(inventory):
        return CheckResult("needed", f"it follows {stale[0]}, which has to run")
    if why := proof.folder(inventory).why_stale():
        return CheckResult("needed", why)

    offered, verdict = proof.capabilities(inventory), proof.current_verdict(inventory)
    profile = _effective_profile(context.profile, offered)
    if subject := next_subject(profile, offered, verdict):
        return CheckResult("needed", f"{subject} has not been tried")
    if not (best := best_way(profile, offered, verdict)):
        raise _nothing_passed(profile, offered, verdict)
    if not (video := profile.paths.proof_video).exists():
        return CheckResult("needed", f"{video.name} missing")
    rejected = [subject for subject, trial in verdict.items() if trial.outcome == "rejected"]
    warning = f"; REJECTED: {abbreviate(rejected)}" if rejected else ""
    noise = ", which is coloured noise" if profile.tiny or profile.stand_in else ""
    return CheckResult("ok", f"{best}, {verdict[str(best)].seconds:.2f} s a forward{warning}; see {video}{noise}")


def run(context: StepContext) -> None:
    inventory = context.inventory
    if stale := proof.stale_input(inventory):
        raise WarmtalkError(f"prove needs {stale[0]} to run first: {stale[1]}.")
    folder, video = proof.folder(inventory), context.profile.paths.proof_video
    if folder.why_stale():
        with folder.building():
            pass
    offered, verdict = proof.capabilities(inventory), proof.current_verdict(inventory)
    profile = _effective_profile(context.profile, offered)
    if not video.exists():  # what passed is tried again, to make one
        verdict = {subject: trial for subject, trial in verdict.items() if trial.outcome != "passed"}

    earlier = dict(verdict)
    try:
        while next_subject(profile, offered, verdict):
            _run_trials(replace(context, profile=profile), offered, verdict)
    finally:
        if video.exists():
            folder.register(video.name)
    context.info(format_table(verdict))
    for subject, trial in verdict.items():
        if trial.outcome == "rejected" and subject not in earlier:
            context.warn(f"{subject} is REJECTED, and will not be used: {trial.reason}")
    if not best_way(profile, offered, verdict):
        # What was only unavailable may be installed by the next restore.
        proof.write_verdict(folder.path, {name: it for name, it in verdict.items() if it.outcome != "unavailable"})
        raise _nothing_passed(profile, offered, verdict)


def _run_trials(context: StepContext, offered: Capabilities, verdict: Verdict) -> None:
    """One worker adds to `verdict` until nothing is left to try. If it dies, what it was trying is rejected."""
    artifacts, path = _artifacts(context.inventory, verdict), context.profile.paths.proof
    subject: Way | str | None = None
    try:
        for subject, trial in run_worker(context, "bootstrap.steps.prove.gpu:run_trials", offered, artifacts):
            if trial:
                verdict[str(subject)] = trial
                proof.write_verdict(path, verdict)
    except ChildError as error:
        if subject is None or str(subject) in verdict:
            raise
        if is_transient(str(error)):
            raise UnavailableError(
                f"{subject} could not be tried now. {error} Nothing was rejected: restore again once there is room."
            ) from error
        on_engines = isinstance(subject, Way) and subject.backend == "tensorrt"
        fingerprint = artifacts.engines_fingerprint if on_engines else None
        verdict[str(subject)] = Trial("rejected", str(error), engines=fingerprint)
        proof.write_verdict(path, verdict)


def _artifacts(inventory: Inventory, verdict: Verdict) -> Artifacts:
    profile, built = inventory.profile, engines.fingerprint(inventory)
    return Artifacts(
        plan=calibration.read_plan(profile),
        prepared=None if prepared.why_stale(inventory) else profile.paths.prepared,
        engines=profile.paths.engines if built else None,
        engines_fingerprint=built,
        verdict=verdict,
    )


def _effective_profile(profile: Profile, offered: Capabilities) -> Profile:
    """Without engines, `tensorrt` is proved as `auto`: the engines step has said why there are none."""
    return replace(profile, backend="auto") if profile.backend == "tensorrt" and not offered.engines else profile


def _nothing_passed(profile: Profile, offered: Capabilities, verdict: Verdict) -> UnavailableError:
    first = allowed_ways(profile, offered)[0]
    trial = failed_trial(verdict, first)
    assert trial
    return UnavailableError(f"{first} is {trial.outcome}, and the profile allows nothing that passed: {trial.reason}")
