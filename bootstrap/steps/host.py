"""Step `host`: is this machine enough? It answers in seconds, before anything is downloaded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from bootstrap.restore.disk import expected_plan, prepared_size
from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.steps import stack, weights
from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.config.residency import NO_ROOM_FOR_GRAPHS, MemoryBudget, expected_budget, expected_calibration_budget
from warmtalk.errors import UnavailableError
from warmtalk.runtime.required_files import will_calibrate
from warmtalk.system import machine
from warmtalk.system.machine import GB, gigabytes
from warmtalk.system.toolchain import toolchain_problems
from warmtalk.weights.derived import engines, prepared
from warmtalk.weights.derived.calibration import calibrated_shape
from warmtalk.weights.derived.folder import RECORD
from warmtalk.weights.derived.workspace_state import WorkspaceState

RAM, TINY_RAM = 30 * GB, 2 * GB  # a machine sold as 32 GB reports a little less
RAM_PER_RANK = 13 * GB  # most of it the text encoder's file, which is mapped while it loads


def check(context: StepContext) -> StepCheck:
    profile = context.profile
    visible = machine.find_gpus()
    gpus: Sequence[machine.Gpu | str] = [visible] if isinstance(visible, str) else visible[: profile.gpus]
    gpu = gpus[0]
    problems = [] if profile.tiny else list(dict.fromkeys(chain(*map(machine.gpu_problems, gpus))))
    needs_fp8 = not profile.tiny and profile.named_format == "fp8"
    if needs_fp8 and isinstance(gpu, machine.Gpu) and gpu.lacks_fp8:
        problems.append(f"The {profile.backend} backend needs FP8, which the {gpu.name} lacks: use --backend auto.")
    if isinstance(gpu, machine.Gpu) and len(gpus) < profile.gpus:
        problems.append(f"--gpus asks for {profile.gpus} GPUs, and this machine shows {len(gpus)}.")
    if not profile.tiny and isinstance(gpu, machine.Gpu):
        if profile.needs_engines:
            problems += _engine_problems(context.workspace_state, gpu)
        if profile.compile and profile.backend != "reference":
            problems += toolchain_problems()
    if not machine.is_writable(profile.home):
        problems.append(f"The workspace {profile.home} cannot be written: choose another with --workspace.")

    budgets = {}
    if cards := [each for each in gpus if isinstance(each, machine.Gpu) and not profile.tiny]:
        smallest = min(cards, key=lambda each: each.memory or math.inf)
        budgets = _budgets(context, smallest)
        problems += _gpu_memory_problems(context, smallest, budgets)
    to_write, ram = _bytes_to_write(context), machine.memory_limit()
    problems += _ram_problems(context, ram, budgets, to_write) + _disk_problems(context, to_write)
    if problems:
        raise UnavailableError(" ".join(problems))

    free = machine.free_bytes(profile.home)
    found = [
        "no GPU" if isinstance(gpu, str) else str(gpu),
        f"{gigabytes(ram)} of RAM",
        f"{gigabytes(free)} of disk free",
    ]
    if isinstance(gpu, machine.Gpu) and gpu.memory_used and gpu.memory_used > 2 * GB:
        found.append(f"{gigabytes(gpu.memory_used)} of the GPU is in use already")
    return StepCheck("ok", ", ".join(found) + (f"; {budgets['serving'].require()}" if budgets else ""))


def run(context: StepContext) -> None:
    """Never needed: what this step finds is not ours to fix, so its check fails outright."""


def _engine_problems(workspace: WorkspaceState, gpu: machine.Gpu) -> list[str]:
    if fault := machine.tensorrt_driver_problem(gpu):
        return [f"TensorRT cannot run, because {fault}: use --backend auto."]
    if problem := engines.memory_problem(workspace, gpu):
        return [f"Engines cannot be streamed, and need {problem}: use --backend auto."]
    return []


def _budgets(context: StepContext, gpu: machine.Gpu) -> dict[str, MemoryBudget]:
    """Of each stage that is still to come, the hungriest first. RAM is left to `_ram_problems`."""
    profile = context.profile
    calibrating = expected_calibration_budget(profile, gpu)
    serving = expected_budget(profile, gpu, plan=_serving_plan(context.workspace_state))
    budgets = {"calibrating": calibrating} if will_calibrate(context.workspace_state) else {}
    budgets |= {"proving": replace(serving.for_proving(), ranks=1), "serving": serving}
    return {stage: replace(budget, host=math.inf) for stage, budget in budgets.items()}


def _serving_plan(workspace: WorkspaceState) -> PrecisionPlan:
    """As far as it is known. A backup's weights serve as they are."""
    named = workspace.profile.named_format
    stored = None if will_calibrate(workspace) else prepared.usable_plan(workspace)
    if stored and named in (None, stored.format):
        return stored
    return expected_plan(workspace, named or "int8") or ALL_EIGHT_BIT


def _gpu_memory_problems(context: StepContext, gpu: machine.Gpu, budgets: dict[str, MemoryBudget]) -> list[str]:
    profile = context.profile
    try:
        residencies = {stage: budget.require() for stage, budget in budgets.items()}
    except UnavailableError as shortage:
        return [str(shortage)]
    if profile.cuda_graphs and residencies["serving"].encoders:
        return [NO_ROOM_FOR_GRAPHS]
    if "calibrating" not in budgets and (problem := budgets["proving"].problem(shape := calibrated_shape(profile))):
        return [
            f"The calibration was made on {shape}, and a proof on that needs {problem}: "
            f"delete {profile.paths.calibration} to calibrate on this GPU."
        ]
    return []


def _bytes_to_write(context: StepContext) -> dict[Path, int]:
    """What the later steps have yet to write, and where. Engines are left out: `auto` serves without them."""
    workspace, folder = context.workspace_state, context.profile.paths.prepared
    to_prepare = 0
    unfinished = sum(map(machine.bytes_under, context.profile.home.glob(f".{folder.name}.*")))
    if not any(folder.rglob(RECORD)):
        to_prepare = prepared_size(workspace) - unfinished - machine.bytes_under(folder)
    elif _will_prepare_beside(workspace):
        to_prepare = prepared_size(workspace) - unfinished
    return weights.bytes_to_write(context) | {folder: max(0, to_prepare)}


def _will_prepare_beside(workspace: WorkspaceState) -> bool:
    """Whether the prepared weights are whole, but in another format or with too few layers promoted."""
    named = workspace.profile.named_format
    if (will_calibrate(workspace) and not named) or prepared.folder(workspace).why_stale():
        return False
    stored = prepared.usable_plan(workspace)
    return not stored or named not in (None, stored.format)


def _disk_problems(context: StepContext, to_write: dict[Path, int]) -> list[str]:
    tensorrt = stack.bytes_to_write(context)
    if problems := machine.disk_problems(to_write | tensorrt):
        weights.own_files.explain_downloads(context)
    if problems and not machine.disk_problems(to_write):
        size = gigabytes(sum(tensorrt.values()))
        problems.append(f"Installing TensorRT takes {size}; without it, there is room: use --backend int8.")
    return problems


def _ram_problems(
    context: StepContext, ram: int, budgets: dict[str, MemoryBudget], to_write: dict[Path, int]
) -> list[str]:
    profile = context.profile
    working, cause = float(TINY_RAM if profile.tiny else max(RAM, profile.gpus * RAM_PER_RANK)), ""
    for stage, budget in budgets.items():
        residency = budget.choose(budget.usual)
        if (needed := budget.ram_bytes(residency)) > working:
            working, cause = needed, f" While {stage} on this GPU, {residency}."
            if stage == "calibrating":
                cause += " With --from, a backup from another machine spares that step."
    files = sum(size + machine.bytes_under(folder) for folder, size in to_write.items() if machine.is_in_memory(folder))
    if ram >= working + files:
        return []
    of_which = f" ({gigabytes(files)} of it for files on a tmpfs)" if files else ""
    return [
        f"{gigabytes(working + files)} of RAM is needed{of_which}, and this process may use {gigabytes(ram)}.{cause}"
    ]
