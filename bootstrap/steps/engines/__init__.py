"""The `engines` step: build the TensorRT plans that are missing or bad, and check them on each new machine.

Under `auto`, whatever goes wrong here ends as a skipped step with its reason, and `fp8` serves.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from bootstrap.restore.sources import dit_sources
from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import WorkerError, describe, from_worker
from bootstrap.steps import calibrate, stack
from bootstrap.steps.engines.store import EngineStore
from bootstrap.steps.prepare import FIRST_WITH_FP8
from warmtalk.backends.tensorrt import library
from warmtalk.backends.tensorrt.recipe import GRAPH, RECIPE, TIMING_CACHE, Recipe
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.errors import UnavailableError, WarmtalkError
from warmtalk.system import machine
from warmtalk.system.machine import GB, Gpu, bytes_under, find_gpu, gigabytes

WORK = "bootstrap.steps.engines.gpu"
PATIENCE = 10 * 60  # seconds for one plan
SPARE_DISK = 2 * GB  # left for the proof and the first jobs
RETRY = "`warmtalk restore --backend tensorrt` tries again"


def check(context: StepContext) -> CheckResult:
    profile, gpu = context.profile, find_gpu()
    if profile.backend not in ("auto", "tensorrt"):
        return CheckResult("skipped", f"the {profile.backend} backend uses no engines")
    if profile.gpus > 1:
        return CheckResult("skipped", f"engines take a whole window, and {profile.gpus} GPUs each take a part")
    if not isinstance(gpu, Gpu):
        return CheckResult("skipped", f"it needs a GPU, but {gpu}")
    optional = profile.backend == "auto"
    if why := _obstacle(context, gpu):
        return CheckResult("skipped" if optional else "needed", why)
    if calibrate.derived(context).why_stale():
        why = _plans(context, gpu, None).why_stale(partly_known=True)
        return CheckResult("needed", f"{why}, and " * bool(why) + "they follow calibrate, which does not hold")

    recipe = recipe_of(context)
    plans = _plans(context, gpu, recipe)
    if optional and not plans.why_stale() and plans.failure:
        return CheckResult("skipped", f"{plans.failure.rstrip('.')}; {RETRY}")
    if why := _why_needed(plans, recipe):
        if optional and (short := _no_room(plans)):
            return CheckResult("skipped", short)
        return CheckResult("needed", why)
    scales = "" if plans.per_channel else ", with one scale for each weight matrix"
    return CheckResult(
        "ok",
        f"{recipe.blocks} engines for {recipe.fit.window} frames of {recipe.fit.size}, built by {library.installed()}"
        f"{scales}: {gigabytes(bytes_under(plans.folder))} in {plans.folder}",
    )


def run(context: StepContext) -> None:
    gpu = find_gpu()
    assert isinstance(gpu, Gpu)
    if why := _obstacle(context, gpu):
        raise UnavailableError(f"No engines can be built, because {why}.")
    if why := calibrate.derived(context).why_stale():
        raise WarmtalkError(f"engines needs calibrate to run first: {why}.")
    recipe = recipe_of(context)
    plans = _plans(context, gpu, recipe)
    if short := _no_room(plans):
        raise UnavailableError(short)
    if plans.why_stale():
        plans.start_over()
    plans.note_failure(None)
    try:
        _mend(context, gpu, plans, recipe)
    except Exception as error:
        (plans.folder / TIMING_CACHE).unlink(missing_ok=True)  # it may be the cause
        if context.profile.backend == "tensorrt":
            raise
        reason = str(error) if isinstance(error, WarmtalkError) else describe(error)
        context.warn(f"Carrying on without engines, on the fp8 backend: {reason}")
        if machine.free_bytes(plans.folder) < SPARE_DISK:
            plans.start_over()
        plans.note_failure(reason)


def fingerprint(context: StepContext) -> str | None:
    """A hash of the plans, if the step holds."""
    if check(context).status != "ok" or not isinstance(gpu := find_gpu(), Gpu):
        return None
    return _plans(context, gpu, recipe_of(context)).fingerprint()


def recipe_of(context: StepContext) -> Recipe:
    """Only for a calibration that holds."""
    found, (linears, attentions) = calibrate.report(context), calibrate.plan(context)
    scales = {
        name: scale
        for name, scale in found["static_scales"].items()
        if name not in linears and found["static_errors"][name] <= calibrate.LARGEST_ERROR
    }
    fit = replace(EngineSpec.of(context.profile), timesteps=found["timesteps"])
    return Recipe(fit, len(found["attention_errors"]), scales, attentions)


def _plans(context: StepContext, gpu: Gpu, recipe: Recipe | None) -> EngineStore:
    fit = EngineSpec.of(context.profile)
    made_from: dict[str, Any] = dit_sources(context) | {
        "the GPU model": gpu.name,
        "TensorRT's version": library.installed(),
        "the size or window": [fit.frame_tokens, fit.window],
        "the graph's version": GRAPH,
    }
    if recipe:
        scales = calibrate.report(context)["static_scales"]
        made_from["the calibration"] = hashlib.sha256(json.dumps(scales, sort_keys=True).encode()).hexdigest()
        made_from["the layers kept in 16 bits"] = sorted(scales.keys() - recipe.scales.keys())
    return EngineStore(context, made_from, f"{gpu.machine}, driver {gpu.driver}")


def _obstacle(context: StepContext, gpu: Gpu) -> str | None:
    profile = context.profile
    if gpu.capability and gpu.capability < FIRST_WITH_FP8:
        return f"the {gpu.name} has no FP8"
    if (profile.first_window or profile.window) < profile.window:
        return "the profile's shorter first_window would fit no engine"
    if fault := stack.rejected(profile).get("tensorrt"):
        return f"TensorRT does not work here ({fault})"
    return None if library.installed() else "TensorRT is not installed"


def _no_room(plans: EngineStore) -> str | None:
    """The engines hold the same weights as the prepared folder, and are about its size."""
    if not machine.is_writable(plans.folder):
        return f"{plans.folder} cannot be written."
    to_write = bytes_under(plans.folder.with_name("prepared")) - bytes_under(plans.folder)
    if to_write < SPARE_DISK:  # they are small, or all but there
        return None
    return next(iter(machine.disk_problems({plans.folder: to_write + SPARE_DISK})), None)


def _why_needed(plans: EngineStore, recipe: Recipe) -> str | None:
    if why := plans.why_stale():
        return why
    if damaged := plans.damaged(recipe.plans):
        return f"{plans.names(damaged)} missing or damaged"
    if unvalidated := plans.unvalidated(recipe.plans):
        return f"{plans.names(unvalidated)} not yet checked on this GPU and driver"
    path, wanted = plans.folder / RECIPE, replace(recipe, per_channel=bool(plans.per_channel)).to_json()
    return None if path.is_file() and path.read_bytes() == wanted.encode() else f"{RECIPE} missing or damaged"


def _mend(context: StepContext, gpu: Gpu, plans: EngineStore, recipe: Recipe) -> None:
    if plans.per_channel is None:
        _try_one(context, plans, recipe)
    recipe = replace(recipe, per_channel=bool(plans.per_channel))
    bad = plans.damaged(recipe.plans)
    inherited = [plan for plan in plans.unvalidated(recipe.plans) if plan not in bad]
    for plan, fault in _faults(context, plans, recipe, inherited):
        context.warn(f"{plans.names([plan])} will be rebuilt: {fault}")
        bad.append(plan)
    build(context, plans, recipe, sorted(bad))
    _require_sound(context, plans, recipe, sorted(bad))
    _replace_text(plans.folder / RECIPE, recipe.to_json())
    versions = {"TensorRT": library.installed(), "GPU": gpu.name, "driver": gpu.driver}
    versions |= {"torch": metadata.version("torch"), "graph": str(GRAPH)}
    if bad or not (plans.folder / "VERSIONS.txt").exists():
        _replace_text(plans.folder / "VERSIONS.txt", "".join(f"{name:<12}{it}\n" for name, it in versions.items()))


def _try_one(context: StepContext, plans: EngineStore, recipe: Recipe) -> None:
    """Before minutes go into the rest, see that one block builds, has FP8 products and gives the right answer."""
    plan = max(range(recipe.blocks), key=lambda block: len(recipe.scales_of(block)))
    for per_channel in (True, False):
        context.progress("try one engine", 0, 1, "plans")
        trial = replace(recipe, per_channel=per_channel)
        try:
            (products,) = from_worker(context, f"{WORK}:try_one", plans.folder, trial, plan, patience=PATIENCE)
        except WorkerError as error:
            fault = str(error)
        else:
            if products is None:
                context.warn("TensorRT does not say which of its products are in FP8, so only their speed will tell.")
            if products != 0 or not recipe.scales:
                plans.built(plan)
                _require_sound(context, plans, trial, [plan])
                context.progress("try one engine", 1, 1, "plans")
                return plans.settle_scales(per_channel)
            fault = "TensorRT did not make FP8 products of the linears."
        if per_channel:
            context.warn(f"With a weight scale for each channel: {fault} Trying one for each matrix.")
    raise UnavailableError(fault)


def build(context: StepContext, plans: EngineStore, recipe: Recipe, which: list[int]) -> None:
    if which:
        context.progress("build engines", 0, len(which), "plans")
        made = from_worker(context, f"{WORK}:build", plans.folder, recipe, which, patience=PATIENCE)
        for done, plan in enumerate(made, 1):
            plans.built(plan)
            context.progress("build engines", done, len(which), "plans")


def _require_sound(context: StepContext, plans: EngineStore, recipe: Recipe, which: list[int]) -> None:
    for plan, fault in _faults(context, plans, recipe, which):
        raise UnavailableError(f"{plans.names([plan])} is newly built, and yet fails its check: {fault}")


def _faults(context: StepContext, plans: EngineStore, recipe: Recipe, which: list[int]) -> Iterator[tuple[int, str]]:
    """One worker runs them in order. When it dies, the plan in hand is at fault, and another takes the rest."""
    left = list(which)
    while left:
        faults = from_worker(context, f"{WORK}:validate", plans.folder, recipe, left, patience=PATIENCE)
        next(faults)  # a worker that cannot even start says nothing of any plan
        try:
            for fault in faults:
                plan = left.pop(0)
                context.progress("check engines", len(which) - len(left), len(which), "plans")
                if fault:
                    yield plan, fault
                else:
                    plans.validated(plan)
        except WorkerError as error:
            if left:
                yield left.pop(0), str(error)


def _replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
