"""Step `host`: is this machine enough? It answers in seconds, before anything is downloaded."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from bootstrap.restore.disk import prepared_size
from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.steps import weights
from warmtalk.config.profile import FIRST_WITH_FP8, Profile
from warmtalk.errors import UnavailableError
from warmtalk.system import machine
from warmtalk.system.machine import GB, gigabytes
from warmtalk.system.toolchain import toolchain_problems
from warmtalk.weights.derived.folder import RECORD

RAM, TINY_RAM = 30 * GB, 2 * GB  # a machine sold as 32 GB reports a little less
RAM_PER_RANK = 13 * GB  # most of it the text encoder's file, which is mapped while it loads


def check(context: StepContext) -> CheckResult:
    profile = context.profile
    visible = machine.find_gpus()
    gpus: Sequence[machine.Gpu | str] = [visible] if isinstance(visible, str) else visible[: profile.gpus]
    gpu = gpus[0]
    problems = [] if profile.tiny else list(dict.fromkeys(chain(*map(machine.gpu_problems, gpus))))
    needs_fp8 = not profile.tiny and profile.backend not in ("auto", "reference")
    if needs_fp8 and isinstance(gpu, machine.Gpu) and gpu.capability and gpu.capability < FIRST_WITH_FP8:
        problems.append(f"The {profile.backend} backend needs FP8, which the {gpu.name} lacks: use --backend auto.")
    if isinstance(gpu, machine.Gpu) and len(gpus) < profile.gpus:
        problems.append(f"--gpus asks for {profile.gpus} GPUs, and this machine shows {len(gpus)}.")
    if not profile.tiny and isinstance(gpu, machine.Gpu):
        if profile.backend == "tensorrt" and (fault := machine.tensorrt_driver_problem(gpu)):
            problems.append(f"TensorRT cannot run, because {fault}: use --backend auto.")
        if profile.compile and profile.backend != "reference":
            problems += toolchain_problems()
    if not machine.is_writable(profile.home):
        problems.append(f"The workspace {profile.home} cannot be written: choose another with --workspace.")

    to_write = _bytes_to_write(context)
    ram = machine.memory_limit()
    problems += _ram_problems(profile, ram, to_write) + machine.disk_problems(to_write)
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
    return CheckResult("ok", ", ".join(found))


def run(context: StepContext) -> None:
    """Never needed: what this step finds is not ours to fix, so its check fails outright."""


def _bytes_to_write(context: StepContext) -> dict[Path, int]:
    """What the later steps have yet to write, and where. Engines are left out: `auto` serves without them."""
    profile, prepared = context.profile, context.profile.paths.prepared
    to_prepare = 0
    if not any(prepared.rglob(RECORD)):
        written = sum(map(machine.bytes_under, (prepared, *profile.home.glob(f".{prepared.name}.*"))))
        to_prepare = max(0, prepared_size(profile) - written)
    return weights.bytes_to_write(context) | {prepared: to_prepare}


def _ram_problems(profile: Profile, ram: int, to_write: dict[Path, int]) -> list[str]:
    working = TINY_RAM if profile.tiny else max(RAM, profile.gpus * RAM_PER_RANK)
    files = sum(size + machine.bytes_under(folder) for folder, size in to_write.items() if machine.is_in_memory(folder))
    if ram >= working + files:
        return []
    of_which = f" ({gigabytes(files)} of it for files on a tmpfs)" if files else ""
    return [f"{gigabytes(working + files)} of RAM is needed{of_which}, and this process may use {gigabytes(ram)}."]
