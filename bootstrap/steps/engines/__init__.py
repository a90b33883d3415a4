"""The `engines` step: build the TensorRT plans that are missing or bad, and check them on each new machine.

Under `auto` they can replace only `fp8`, and one engine is first timed beside it. If that loses, or anything goes
wrong, the step ends as skipped with its reason, and `fp8` serves.
"""

from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from bootstrap.restore.disk import dit_size
from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker
from bootstrap.steps import stack
from warmtalk.errors import UnavailableError, WarmtalkError, describe
from warmtalk.system import machine
from warmtalk.system.atomic import write_atomically
from warmtalk.system.machine import GB, bytes_under, gigabytes
from warmtalk.system.process import ChildError
from warmtalk.weights.derived import calibration, engines, prepared
from warmtalk.weights.derived.engine_build import (
    BUILD_CONFIG,
    GRAPH,
    TIMING_CACHE,
    EngineBuildConfig,
    installed_tensorrt,
)
from warmtalk.weights.derived.engines import BlockTimes, EngineStore
from warmtalk.weights.derived.results import is_transient

WORKER = "bootstrap.steps.engines.gpu"
PLAN_TIMEOUT = 10 * 60  # seconds
SPARE_DISK = 2 * GB  # left for the proof and the first jobs
BUILD_ANYWAY = "`warmtalk restore --backend tensorrt` builds them"


class _Attempt(NamedTuple):
    per_channel: bool  # weight scales, or else one for each matrix
    last_resort: bool = False


def check(context: StepContext) -> StepCheck:
    workspace, optional = context.workspace_state, context.profile.backend == "auto"
    if why := engines.why_not_applicable(workspace):
        return StepCheck("skipped", why)
    if optional and (plan := prepared.usable_plan(workspace)) and plan.format == "int8":
        return StepCheck("skipped", "int8 serves, with half the error of engines, which are FP8")
    if why := _why_unavailable(context):
        return StepCheck("skipped" if optional else "needed", why)
    why, store = engines.why_unusable(workspace), EngineStore(workspace)
    if why and optional and not calibration.why_stale(workspace) and (reason := _reason_to_skip(context, store)):
        return StepCheck("skipped", f"{reason.rstrip('.')}; {BUILD_ANYWAY}")
    if why:
        return StepCheck("needed", why)
    build_config = store.build_config()
    scales = "" if build_config.per_channel else ", with one scale for each weight matrix"
    times = f"; {store.block_times}" if store.block_times else ""
    return StepCheck(
        "ok",
        f"{build_config.blocks} engines for {build_config.spec.window} frames of {build_config.spec.size}, built by "
        f"{installed_tensorrt()}{scales}: {gigabytes(bytes_under(store.path))} in {store.path}{times}",
    )


def run(context: StepContext) -> StepCheck | None:
    if why := _why_unavailable(context):
        raise UnavailableError(f"No engines can be built, because {why}.")
    store = EngineStore(context.workspace_state)
    if not store.is_calibrated:
        raise WarmtalkError("engines needs calibrate to run first.")
    if short := _no_room(context, store):
        raise UnavailableError(short)
    if store.needs_building():
        context.workspace_state.require_checkpoint()
    if store.why_stale():
        store.clear()
    store.set_failure(None)
    try:
        _complete(context, store)
    except Exception as error:
        (store.path / TIMING_CACHE).unlink(missing_ok=True)  # it may be the cause
        reason = str(error) if isinstance(error, WarmtalkError) else describe(error)
        # A network volume shows the whole cluster's free space, so only the error tells of a quota.
        if disk_full := machine.is_disk_full(error) or machine.free_bytes(store.path) < SPARE_DISK:
            store.clear()
            reason = f"The disk is full, so the half-built engines were deleted. {_space_needed(context, store)}"
        if context.profile.needs_engines:
            raise UnavailableError(reason) from error
        context.warn(f"Carrying on without engines, on the fp8 backend: {reason}")
        if is_transient(reason) and not disk_full:
            return StepCheck("skipped", f"{reason.rstrip('.')}; the next restore tries again")
        store.set_failure(reason)
    return None


def _why_unavailable(context: StepContext) -> str | None:
    fault = stack.rejected(context).get("tensorrt")
    return f"TensorRT does not work here ({fault})" if fault else engines.why_unsupported(context.workspace_state)


def _reason_to_skip(context: StepContext, store: EngineStore) -> str | None:
    """Why `auto` does without engines that it could build or repair."""
    if not store.is_calibrated:
        return "the calibration was made at another size or window"
    if not store.why_stale():
        if store.failure:
            return store.failure
        if (times := store.block_times) and not times.engine_wins and not engines.were_built(context.profile):
            return f"{times}, so the other {store.build_config().blocks} were not built"
    if store.needs_building() and context.workspace_state.missing_checkpoint_files():
        return "they are not worth fetching the 16-bit model for"
    return _no_room(context, store)


def _no_room(context: StepContext, store: EngineStore) -> str | None:
    if not machine.is_writable(store.path):
        return f"{store.path} cannot be written."
    to_write = _engines_size(context, store) - bytes_under(store.path)
    if to_write < SPARE_DISK:  # they are small, or all but there
        return None
    return next(iter(machine.disk_problems({store.path: to_write + SPARE_DISK})), None)


def _engines_size(context: StepContext, store: EngineStore) -> int:
    profile = context.profile
    return bytes_under(profile.paths.prepared) if profile.tiny else dit_size(store.build_config().precision)


def _space_needed(context: StepContext, store: EngineStore) -> str:
    to_add, in_use = _engines_size(context, store) + SPARE_DISK, bytes_under(context.profile.home)
    return f"They take {gigabytes(to_add)}, so the workspace needs {gigabytes(in_use + to_add)} in all."


def _complete(context: StepContext, store: EngineStore) -> None:
    must_win = context.profile.backend == "auto" and not engines.were_built(context.profile)
    if store.per_channel is None or (must_win and not store.block_times):
        plan, times = _build_trial(context, store, timed=must_win)
        if times and not times.engine_wins:
            store.discard(plan)
            return
        if times:
            context.info(f"{str(times).capitalize()}, so the other {store.build_config().blocks} are built.")
        _require_valid(context, store, [plan])

    bad = store.damaged()
    for plan, fault in _validate(context, store, [plan for plan in store.unvalidated() if plan not in bad]):
        context.warn(f"{store.names([plan])} will be rebuilt: {fault}")
        store.discard(plan)
        bad.append(plan)
    build(context, store, sorted(bad))
    _require_valid(context, store, sorted(bad))
    write_atomically(store.path / BUILD_CONFIG, store.build_config().to_json())
    if bad or not (store.path / "VERSIONS.txt").exists():
        versions = {"TensorRT": installed_tensorrt(), "GPU": store.gpu.name, "driver": store.gpu.driver}
        versions |= {"torch": metadata.version("torch"), "graph": str(GRAPH)}
        write_atomically(store.path / "VERSIONS.txt", "".join(f"{name:<12}{it}\n" for name, it in versions.items()))


def _build_trial(context: StepContext, store: EngineStore, timed: bool) -> tuple[int, BlockTimes | None]:
    """Before minutes go into the rest, build one plan, and find the weight scales with which it is all FP8."""
    context.workspace_state.require_checkpoint()
    attempts = [_Attempt(per_channel=True), _Attempt(per_channel=False)]
    if not timed:  # engines that were asked for by name are built even if neither kind gives FP8
        attempts.append(_Attempt(per_channel=True, last_resort=True))
    for per_channel, last_resort in attempts:
        build_config = store.build_config(per_channel)
        plan = _trial_plan(build_config)
        context.progress("try one engine", 0, 1, "plans")
        try:
            ((is_fp8, times),) = run_worker(
                context, f"{WORKER}:build_trial", store.path, build_config, plan, timed, timeout=PLAN_TIMEOUT
            )
        except (ChildError, UnavailableError) as error:
            if last_resort or is_transient(str(error)):
                raise
            fault = str(error)
        else:
            if is_fp8 is None:
                context.warn("TensorRT does not say which of its products are in FP8, so only their speed will tell.")
            if is_fp8 is not False or last_resort:
                store.set_trial_result(per_channel, times)
                store.mark_built(plan)
                context.progress("try one engine", 1, 1, "plans")
                return plan, times
            fault = "TensorRT did not run all of the large products in FP8."
        if per_channel:
            context.warn(f"With a weight scale for each channel: {fault} Trying one for each matrix.")
        elif not timed:
            context.warn(f"With one for each matrix: {fault} Building them with one for each channel all the same.")
    raise UnavailableError(fault)


def _trial_plan(build_config: EngineBuildConfig) -> int:
    """The one that has the most in FP8, of those that span a whole block's work."""
    return max(range(max(build_config.blocks - 1, 1)), key=lambda plan: len(build_config.scales_of(plan)))


def build(context: StepContext, store: EngineStore, plans: list[int]) -> None:
    if plans:
        context.workspace_state.require_checkpoint()
        context.progress("build engines", 0, len(plans), "plans")
        built = run_worker(context, f"{WORKER}:build", store.path, store.build_config(), plans, timeout=PLAN_TIMEOUT)
        for done, plan in enumerate(built, 1):
            store.mark_built(plan)
            context.progress("build engines", done, len(plans), "plans")


def _require_valid(context: StepContext, store: EngineStore, plans: list[int]) -> None:
    for plan, fault in _validate(context, store, plans):
        raise UnavailableError(f"{store.names([plan])} is newly built, and yet fails its check: {fault}")


def _validate(context: StepContext, store: EngineStore, plans: list[int]) -> Iterator[tuple[int, str]]:
    """Yields those that fail. One worker runs them in order; when it dies, another takes the rest."""
    left = list(plans)
    while left:
        faults = run_worker(context, f"{WORKER}:validate", store.path, store.build_config(), left, timeout=PLAN_TIMEOUT)
        next(faults)  # a worker that cannot even start says nothing of any plan
        try:
            for fault in faults:
                plan = left.pop(0)
                context.progress("check engines", len(plans) - len(left), len(plans), "plans")
                if fault:
                    yield plan, fault
                else:
                    store.mark_validated(plan)
        except (ChildError, UnavailableError) as error:
            if is_transient(str(error)):
                raise
            if left:
                yield left.pop(0), str(error)
