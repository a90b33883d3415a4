"""The `prepare` step: merge and quantise the DiT once, for the backend that will serve, by the calibration's plan.

`calibrate` usually leaves nothing to do here. This step runs when only prepared/ is damaged, or the plan changed.
"""

from bootstrap.restore.disk import prepared_size
from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker
from warmtalk.config.precision import EightBitFormat
from warmtalk.config.residency import expected_calibration_budget
from warmtalk.errors import WarmtalkError
from warmtalk.runtime.select import format_to_prepare
from warmtalk.system.machine import Gpu, bytes_under, disk_problems, gigabytes
from warmtalk.weights.derived import calibration, prepared, proof
from warmtalk.weights.derived.workspace_state import WorkspaceState


def check(context: StepContext) -> StepCheck:
    workspace, folder = context.workspace_state, context.profile.paths.prepared
    if why := workspace.cannot_run_model:
        return StepCheck("skipped", why)
    if calibration.why_stale(workspace):
        return StepCheck("needed", "it follows calibrate, which has to run")
    if why := prepared.why_stale(workspace):
        return StepCheck("needed", why)
    stored, format = prepared.read_plan(folder), wanted_format(workspace)
    if format != stored.format:
        return StepCheck("needed", f"it is in {stored.format.upper()}, and {format.upper()} is wanted")
    if (
        not why_irreplaceable(workspace)
        and stored != calibration.read_plans(context.profile, not workspace.lacks_fp8)[format]
    ):
        return StepCheck("needed", "the layers to promote changed")
    detail = f"the DiT, merged and in {format.upper()}: {gigabytes(bytes_under(folder))} in {folder}"
    if context.profile.backend == "auto" and format == "fp8" and (why := why_irreplaceable(workspace)):
        detail += f"; int8 has half the error, but {why}"
    return StepCheck("ok", detail)


def run(context: StepContext) -> None:
    workspace = context.workspace_state
    if why := calibration.why_stale(workspace):
        raise WarmtalkError(f"prepare needs calibrate to run first: {why}.")
    workspace.require_checkpoint()
    plan = calibration.read_plans(context.profile, not workspace.lacks_fp8).get(format := wanted_format(workspace))
    if not plan:
        raise WarmtalkError(f"prepare needs calibrate to run first: {format} has not been measured on this GPU.")
    with prepared.building(workspace) as folder:
        list(run_worker(context, "bootstrap.steps.prepare.gpu:prepare", folder, plan))


def wanted_format(workspace: WorkspaceState) -> EightBitFormat:
    """Unless another backend is named, weights that can serve are replaced only if that needs no download."""
    stored = prepared.usable_plan(workspace)
    if stored and workspace.profile.backend == "auto" and why_irreplaceable(workspace):
        return stored.format
    return _best_format(workspace) or (stored.format if stored else "int8")


def _best_format(workspace: WorkspaceState) -> EightBitFormat | None:
    results = {} if proof.folder(workspace).why_stale() else proof.current_results(workspace)
    return format_to_prepare(workspace.profile, workspace.compute_capability, results)


def why_irreplaceable(workspace: WorkspaceState) -> str | None:
    """Why no new weights can be written beside those that are there."""
    if workspace.missing_checkpoint_files():
        return "it takes the 16-bit model, which `warmtalk restore --backend int8` fetches"
    profile, gpu, size = workspace.profile, workspace.gpu, prepared_size(workspace, _best_format(workspace))
    if disk_problems({profile.paths.prepared: size}):
        return f"the disk lacks {gigabytes(size)} for it"
    must_calibrate = calibration.folder(workspace).version != calibration.FORMAT and not profile.tiny
    if must_calibrate and isinstance(gpu, Gpu) and (problem := expected_calibration_budget(profile, gpu).problem()):
        return f"calibrating for it needs {problem}"
    return None
