"""Loading a pipeline with what a restore has left: the prepared weights, and the verdict on each backend."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import warmtalk
from bootstrap.restore.step import StepContext
from bootstrap.restore.worker import kernel_caches
from bootstrap.steps import calibrate, engines, prepare, prove
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.system.digests import Digests
from warmtalk.weights.verdict import Trial, allowed_by, read_verdict

if TYPE_CHECKING:
    from warmtalk.pipeline.core import Pipeline

log = logging.getLogger(__name__)


def load(profile: Profile, on_block: Callable[[int, int], None] | None = None) -> Pipeline:
    """`warmtalk.load`, by way of the workspace's restore as far as that still holds."""
    if not any((profile.home / name).exists() for name in ("calibration", "prepared", "proof")):
        return warmtalk.load(profile, on_block=on_block)
    if os.access(profile.home, os.W_OK):
        os.environ.update(kernel_caches(profile) | dict(os.environ))
    context = StepContext("load", profile, Digests(profile.home, remember=False))
    asked = profile.backend
    if asked == "tensorrt" and (built := engines.check(context)).status != "ok":
        advice = (
            "`warmtalk restore --backend tensorrt` builds them" if built.status == "needed" else "use --backend auto"
        )
        raise UnavailableError(f"The engines cannot be used ({built.detail}); {advice}.")
    # Under `auto`, engines that are stale or not yet proved take nothing from the rest of the proof.
    proving = replace(context, profile=replace(profile, backend="fp8")) if asked == "auto" else context
    prepared, proved = prepare.check(context), prove.standing(proving)
    if proved.status == "ok":
        profile = _chosen(profile, _standing_trials(context))
    elif proved.status == "needed":
        stale = next(each for each in (calibrate.check(context), prepared, proved) if each.status == "needed")
        slowly = ", and the weights are merged anew" if prepared.status == "needed" else ""
        log.warning(
            "The restore does not hold (%s), so this run is unproved%s; `warmtalk restore` mends that.",
            stale.detail,
            slowly,
        )
        if earlier := prove.earlier_verdict(context):  # a kernel that was wrong on this machine still is
            profile = _chosen(profile, [each for each in earlier if asked == "tensorrt" or each.backend != "tensorrt"])
    folder = profile.paths.engines if profile.backend == "tensorrt" else None
    if folder:
        profile = replace(profile, backend=asked)  # `auto` keeps `fp8` for the requests that the engines do not fit
    if prepared.status != "ok":
        return warmtalk.load(profile, engines=folder, on_block=on_block)
    profile = replace(profile, weights=profile.weights_folder)
    return warmtalk.load(profile, prepared=prepare.derived(context).folder, engines=folder, on_block=on_block)


def _standing_trials(context: StepContext) -> list[Trial]:
    """The verdict, less what it says of engines that are no longer the ones here."""
    trials = read_verdict(prove.derived(context).folder)
    others = [trial for trial in trials if trial.backend != "tensorrt"]
    if others == trials or prove.has_tried(context, engines.fingerprint(context)):
        return trials
    if context.profile.backend == "auto" and context.profile.gpus == 1 and trials[0].backend == "tensorrt":
        log.warning("Running without the engines, which are no longer as they were proved; a restore mends that.")
    return others


def _chosen(profile: Profile, trials: list[Trial]) -> Profile:
    """The best way that passed, of those that the profile allows."""
    allowed = allowed_by(profile, trials)
    rejected = [trial for trial in allowed if trial.outcome == "rejected"]
    if not allowed or allowed[0].outcome != "passed":
        if rejected:
            raise UnavailableError(f"The restore rejected {rejected[0]} on this machine: {rejected[0].reason}")
        if profile.backend == "tensorrt" and not allowed:
            log.warning("The engines are unproved, since they are tried only in the ways that fp8 passed.")
        return profile  # it cannot run here at all, and loading will say why
    best = allowed[0]
    for trial in rejected:
        log.warning("Running %s. The restore rejected %s: %s", best, trial, trial.reason)
    for trial in allowed:  # an absent library is no news, but our own kernel is expected
        if (trial.attention, trial.outcome) == ("hopper", "unavailable") and trial.backend == best.backend:
            log.warning("Running %s, which is slower. %s", best, trial.reason)
    return replace(profile, backend=best.backend, attention=best.attention, compile=best.compile and profile.compile)
