"""The `prepare` step: merge and quantise the DiT once, by the calibration's plan."""

from bootstrap.restore.derived import Derived
from bootstrap.restore.sources import dit_sources, without_gpu
from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import from_worker
from bootstrap.steps import calibrate
from warmtalk.config.profile import FIRST_WITH_FP8
from warmtalk.errors import WarmtalkError
from warmtalk.system.machine import Gpu, bytes_under, find_gpu, gigabytes

FORMAT = 1


def derived(context: StepContext) -> Derived:
    """Only for a calibration that holds."""
    made_from = dit_sources(context) | {"the layers kept in 16 bits": calibrate.plan(context)}
    return Derived(context, context.profile.paths.prepared, FORMAT, made_from)


def check(context: StepContext) -> CheckResult:
    if skipped := without_gpu(context):
        return skipped
    if isinstance(gpu := find_gpu(), Gpu) and gpu.capability and gpu.capability < FIRST_WITH_FP8:
        return CheckResult("skipped", f"the {gpu.name} has no FP8")
    if calibrate.derived(context).why_stale():
        return CheckResult("needed", "it follows calibrate, which does not hold")
    made = derived(context)
    if why := made.why_stale():
        return CheckResult("needed", why)
    return CheckResult("ok", f"the DiT, merged and in FP8: {gigabytes(bytes_under(made.folder))} in {made.folder}")


def run(context: StepContext) -> None:
    if why := calibrate.derived(context).why_stale():
        raise WarmtalkError(f"prepare needs calibrate to run first: {why}.")
    with derived(context).building() as folder:
        list(from_worker(context, "bootstrap.steps.prepare.gpu:work", folder, *calibrate.plan(context)))
