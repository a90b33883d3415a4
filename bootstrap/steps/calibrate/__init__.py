"""The `calibrate` step: run the 16-bit model on a sample, and decide which layers cannot go to 8 bits.

It is the one step that has to read all of the DiT, so it does the work of `prepare` in the same pass.
"""

import json
from contextlib import ExitStack

from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker, start_worker
from bootstrap.steps.calibrate.sample import choose_sample
from warmtalk.config.residency import ALL_RESIDENT, expected_calibration_budget
from warmtalk.errors import abbreviate
from warmtalk.system.machine import GB, Gpu
from warmtalk.weights.derived import calibration, engines, prepared
from warmtalk.weights.derived.calibration import MAX_LAYER_ERROR
from warmtalk.weights.derived.workspace_state import WorkspaceState

WORKER = "bootstrap.steps.calibrate.gpu"
PRECOMPILING = 8 * GB  # of GPU memory, for three more processes


def check(context: StepContext) -> StepCheck:
    workspace = context.workspace_state
    if why := workspace.cannot_run_model:
        return StepCheck("skipped", why)
    if why := calibration.why_stale(workspace) or _why_outdated(workspace):
        return StepCheck("needed", why)
    report = calibration.read_report(context.profile)
    plan = calibration.plan_from(report)
    kept = sorted(plan.linears) + [f"block {index}'s attention" for index in sorted(plan.attentions)]
    outcome = (
        f"{abbreviate(kept)} kept in 16 bits" if kept else f"every layer is within {MAX_LAYER_ERROR:.0%} in 8 bits"
    )
    return StepCheck("ok", f"on {report['sample']}, {outcome}")


def run(context: StepContext) -> None:
    # A file that cannot be read must not cost the calibration that is there.
    workspace = context.workspace_state
    workspace.require_checkpoint()
    sample = choose_sample(context)
    has_fp8, to_prepare = not workspace.lacks_fp8, prepared.folder(workspace)
    with ExitStack() as stack:
        if has_fp8 and context.profile.compile and _has_room_to_precompile(workspace):
            for part in ("dit", "gemm", "vae"):  # their messages are never read
                stack.enter_context(start_worker(context, f"{WORKER}:precompile", part))
        prepared_folder = stack.enter_context(to_prepare.building()) if has_fp8 and to_prepare.why_stale() else None
        folder = stack.enter_context(calibration.new_folder(workspace).building())
        sample.write(folder)
        (measured,) = run_worker(context, f"{WORKER}:calibrate_and_prepare", folder, prepared_folder)
        (folder / calibration.REPORT).write_text(json.dumps({"sample": sample.name} | measured, indent=1) + "\n")


def _has_room_to_precompile(workspace: WorkspaceState) -> bool:
    if not isinstance(workspace.gpu, Gpu):
        return False
    budget = expected_calibration_budget(workspace.profile, workspace.gpu)
    return workspace.profile.tiny or budget.gpu >= budget.gpu_bytes(budget.usual, ALL_RESIDENT) + PRECOMPILING


def _why_outdated(workspace: WorkspaceState) -> str | None:
    """Why a valid calibration is worth redoing. Only engines that were asked for by name are worth a download."""
    profile, has_checkpoint = workspace.profile, not workspace.missing_checkpoint_files()
    if has_checkpoint and calibration.folder(workspace).version != calibration.FORMAT:
        return "an earlier release made it, and this one measures attention head by head"
    wants_engines = profile.needs_engines or (has_checkpoint and engines.were_built(profile))
    if wants_engines and engines.can_be_built(workspace) and not calibration.fits_engines(profile):
        return "the size or window changed, and engines are calibrated for one"
    return None
