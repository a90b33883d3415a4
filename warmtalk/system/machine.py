"""What this machine has: GPU, memory and file systems. Standard library only, so it works before any install."""

import csv
import errno
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

GB = 10**9
MINIMUM_DRIVER = "525.60.13"  # the first for CUDA 12, whose later releases run on it
MINIMUM_TENSORRT_DRIVER = "535"
FIRST_WITH_FP8 = (8, 9)  # compute capability
HOPPER = (9, 0)  # of the H100 and H200
NO_GPU = "To try the pipeline on a CPU, with small stand-in weights, add --tiny."

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_FIELDS = "index,uuid,name,driver_version,memory.total,memory.used,compute_cap"


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    memory: int | None  # bytes; nvidia-smi withholds this on a MIG slice
    memory_used: int | None
    capability: tuple[int, ...]
    machine: str  # the UUID of the machine's first GPU, whichever this one is

    @property
    def lacks_fp8(self) -> bool:
        return bool(self.capability) and self.capability < FIRST_WITH_FP8

    def __str__(self) -> str:
        memory = gigabytes(self.memory) if self.memory else "memory unknown"
        return f"{self.name} ({memory}, driver {self.driver})"


def gigabytes(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / 10**6:.1f} MB"


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def find_gpu() -> Gpu | str:
    """The GPU that CUDA will use, or why there is none."""
    found = find_gpus()
    return found if isinstance(found, str) else found[0]


def find_gpus() -> list[Gpu] | str:
    """Every GPU that CUDA will see, or why there is none."""
    command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20)
    except OSError:
        return "nvidia-smi is not installed (a container gets it from --gpus all)"
    except subprocess.TimeoutExpired:
        return "nvidia-smi did not answer in 20 s"
    rows = [row for row in csv.reader(result.stdout.splitlines(), skipinitialspace=True) if len(row) == 7]
    if not rows:
        output = (result.stdout + result.stderr).strip().partition("\n")[0].rstrip(".")
        if "compute_cap" in output:
            return f"the driver is too old to describe its GPU ({MINIMUM_DRIVER} or later is needed)"
        return f"nvidia-smi reports: {output or 'nothing'}"

    machine, visible = rows[0][1], os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.startswith("MIG-"):
        named = (_find_row(name.strip(), rows) for name in visible.split(","))
        rows = list(takewhile(bool, named))  # as CUDA does, which stops at the first name that it does not know
        if not rows:
            return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    return [_gpu(machine, *row[2:]) for row in rows]


def _find_row(name: str, rows: list[list[str]]) -> list[str]:
    return next((row for row in rows if name == row[0] or (name.startswith("GPU-") and row[1].startswith(name))), [])


def _gpu(machine: str, name: str, driver: str, total: str, used: str, capability: str) -> Gpu:
    memory, memory_used = (int(mebibytes) * 2**20 if mebibytes.isdigit() else None for mebibytes in (total, used))
    return Gpu(name, driver, memory, memory_used, numbers(capability), machine)


def gpu_problems(gpu: Gpu | str) -> list[str]:
    """What keeps the full-size model from running on it, as sentences."""
    if isinstance(gpu, str):
        return [f"An NVIDIA GPU such as the H100 is needed, but {gpu}. {NO_GPU}"]
    problems = []
    if numbers(gpu.driver) < numbers(MINIMUM_DRIVER):
        problems.append(f"NVIDIA driver {MINIMUM_DRIVER} or later is needed, and this is {gpu.driver}.")
    if gpu.capability and gpu.capability < (8, 0):
        problems.append(f"A GPU with bf16 (compute capability 8.0 or later) is needed, and the {gpu.name} has none.")
    return problems


def tensorrt_driver_problem(gpu: Gpu | str) -> str | None:
    if isinstance(gpu, Gpu) and numbers(gpu.driver) < numbers(MINIMUM_TENSORRT_DRIVER):
        return f"it needs NVIDIA driver {MINIMUM_TENSORRT_DRIVER} or later, and this is {gpu.driver}"
    return None


def memory_limit(root: Path = Path("/")) -> int:
    """The RAM that this process may use: the machine's, or the lowest limit of the control groups around it."""
    limits = [numbers((root / "proc/meminfo").read_text().partition("MemTotal:")[2])[0] * 1024]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # version 1, or 2
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            limits += numbers(_read(root / "sys/fs/cgroup" / mount / folder / name))
    return min(limits)


def nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def is_writable(folder: Path) -> bool:
    """Whether files can be made in `folder`, once it has been made itself."""
    existing = nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def disk_of(path: Path) -> int:
    return nearest_existing(path).stat().st_dev


def disk_problems(to_write: dict[Path, int]) -> list[str]:
    """A sentence for each disk that has no room for the bytes that are to go into its folders."""
    problems = []
    for disk in dict.fromkeys(map(disk_of, to_write)):
        folders = [folder for folder, size in to_write.items() if size and disk_of(folder) == disk]
        needed = sum(to_write[folder] for folder in folders)
        if folders and needed > (free := free_bytes(folders[0])):
            where = " and ".join(map(str, folders))
            problems.append(f"{gigabytes(needed)} of disk is needed for {where}, and {gigabytes(free)} is free.")
    return problems


def is_disk_full(error: BaseException | str) -> bool:
    """True for a full disk or an exhausted quota. Of one from safetensors or a child, only the text tells."""
    if getattr(error, "errno", None) in _DISK_FULL or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL":
        return True
    return any(os.strerror(code) in str(error) for code in _DISK_FULL)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def is_in_memory(path: Path) -> bool:
    """Whether `path` is on a tmpfs, where files count against the RAM limit."""
    mounts = (line.split() for line in _read(Path("/proc/self/mounts")).splitlines())
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
    path = path.resolve()
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None) == "tmpfs"


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # renamed meanwhile
                total += Path(parent, name).lstat().st_size
    return total


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
