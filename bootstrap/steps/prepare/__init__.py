"""The `prepare` step: merge and quantise the DiT once, by the calibration's plan.

`calibrate` usually leaves nothing to do here. This step runs when only prepared/ is damaged, or the plan changed.
"""

from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker
from warmtalk.errors import WarmtalkError
from warmtalk.system.machine import bytes_under, gigabytes
from warmtalk.weights.derived import calibration, prepared


def check(context: StepContext) -> StepCheck:
    workspace, folder = context.workspace_state, context.profile.paths.prepared
    if why := workspace.cannot_run_model or workspace.lacks_fp8:
        return StepCheck("skipped", why)
    if calibration.why_stale(workspace):
        return StepCheck("needed", "it follows calibrate, which has to run")
    if why := prepared.why_stale(workspace):
        return StepCheck("needed", why)
    return StepCheck("ok", f"the DiT, merged and in FP8: {gigabytes(bytes_under(folder))} in {folder}")


def run(context: StepContext) -> None:
    if why := calibration.why_stale(context.workspace_state):
        raise WarmtalkError(f"prepare needs calibrate to run first: {why}.")
    context.workspace_state.require_checkpoint()
    with prepared.folder(context.workspace_state).building() as folder:
        list(run_worker(context, "bootstrap.steps.prepare.gpu:prepare", folder))
