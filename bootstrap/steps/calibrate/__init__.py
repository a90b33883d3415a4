"""The `calibrate` step: run the 16-bit model on a sample, and measure what 8 bits would cost each layer.

It is the one step that has to read all of the DiT, so it does the work of `prepare` in the same pass.
"""

import json
from contextlib import ExitStack
from dataclasses import replace

from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.restore.worker import run_worker, start_worker
from bootstrap.steps import prepare
from bootstrap.steps.calibrate.sample import choose_sample
from warmtalk.config.residency import ALL_RESIDENT, expected_calibration_budget
from warmtalk.system.machine import GB, Gpu
from warmtalk.weights.derived import calibration, engines, guard, prepared
from warmtalk.weights.derived.workspace_state import WorkspaceState

WORKER = "bootstrap.steps.calibrate.gpu"
PRECOMPILING = 8 * GB  # of GPU memory, for three more processes


def check(context: StepContext) -> StepCheck:
    workspace = context.workspace_state
    if why := workspace.cannot_run_model:
        return StepCheck("skipped", why)
    if why := calibration.why_stale(workspace) or _why_outdated(workspace):
        return StepCheck("needed", why)
    profile, stored, format = context.profile, prepared.usable_plan(workspace), prepare.wanted_format(workspace)
    report, plans = calibration.read_report(profile), calibration.read_plans(profile, not workspace.lacks_fp8)
    keeps_stored = stored and stored.format == format and prepare.why_irreplaceable(workspace)
    plan = stored if keeps_stored else plans.get(format)
    return StepCheck("ok", f"on {report['sample']}" + (f", {guard.describe(report, plan)}" if plan else ""))


def run(context: StepContext) -> None:
    # A file that cannot be read must not cost the calibration that is there.
    workspace = context.workspace_state
    workspace.require_checkpoint()
    sample, format = choose_sample(context), prepare.wanted_format(workspace)
    stored = prepared.usable_plan(workspace)
    with ExitStack() as stack:
        if context.profile.compile and _has_room_to_precompile(workspace):
            for part in ("dit", "gemm", "vae"):  # their messages are never read
                stack.enter_context(start_worker(replace(context, spare=None), f"{WORKER}:precompile", part, format))
        to_prepare = None if stored and stored.format == format else stack.enter_context(prepared.building(workspace))
        # Prepared weights cannot be proved, and so cannot serve, without a calibration.
        folder = stack.enter_context(calibration.new_folder(workspace).building(keep_old=True))
        sample.write(folder)
        has_fp8 = not workspace.lacks_fp8
        for message in run_worker(context, f"{WORKER}:calibrate_and_prepare", folder, to_prepare, format, has_fp8):
            match message:
                case "loaded" if context.spare:
                    context.spare.start()  # for `prove`, now that the CPU has little to do
                case list(finished):
                    context.sha256(*finished)  # which the folder's record then need not wait for
                case dict(measured):
                    report = {"sample": sample.name} | measured
                    (folder / calibration.REPORT).write_text(json.dumps(report, indent=1) + "\n")


def _has_room_to_precompile(workspace: WorkspaceState) -> bool:
    if not isinstance(workspace.gpu, Gpu):
        return False
    budget = expected_calibration_budget(workspace.profile, workspace.gpu)
    return workspace.profile.tiny or budget.gpu >= budget.gpu_bytes(budget.usual, ALL_RESIDENT) + PRECOMPILING


def _why_outdated(workspace: WorkspaceState) -> str | None:
    """Why a valid calibration is worth redoing. Only engines that were asked for by name are worth a download."""
    profile, has_checkpoint = workspace.profile, not workspace.missing_checkpoint_files()
    is_older = has_checkpoint and calibration.folder(workspace).version != calibration.FORMAT
    # New figures may rule out the prepared weights, so there has to be room for others.
    if is_older and (
        profile.backend == "int8" or prepared.why_stale(workspace) or not prepare.why_irreplaceable(workspace)
    ):
        return "an earlier release made it, which did not measure INT8, or what rounded inputs cost an attention"
    wants_engines = profile.needs_engines or (has_checkpoint and engines.were_built(profile))
    if wants_engines and engines.can_be_built(workspace) and not calibration.fits_engines(profile):
        return "the size or window changed, and engines are calibrated for one"
    return None
