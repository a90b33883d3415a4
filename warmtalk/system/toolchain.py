"""What Triton needs to build its C launchers at run time, looked for where Triton looks. Standard library only."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from warmtalk.system.machine import numbers
from warmtalk.system.packages import installed_version

LDCONFIG = "/sbin/ldconfig"


def toolchain_problems() -> list[str]:
    """A sentence for each missing part, with the command that supplies it on Debian or Ubuntu."""
    problems = []
    compiler = _compiler()
    if not compiler:
        problems.append("Triton needs a C compiler, and none was found: run `apt-get install -y gcc libc6-dev`.")
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        problems.append(f"Triton needs {header}, which is missing: run `apt-get install -y {package}`.")
    if not (folders := _driver_folders()):
        problems.append(
            "Triton cannot find the driver's libcuda.so.1: run `ldconfig FOLDER` on the folder that has it, or start "
            "the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    elif compiler and _links_by_short_name() and not _linker_finds_libcuda(compiler, folders):
        target, link = (shlex.quote(str(folders[0] / name)) for name in ("libcuda.so.1", "libcuda.so"))
        problems.append(f"Triton links against libcuda.so, which is missing: run `ln -s {target} {link}`.")
    return problems


def _compiler() -> str | None:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def _driver_folders() -> list[Path]:
    if chosen := os.environ.get("TRITON_LIBCUDA_PATH"):
        return [Path(chosen)]
    cached = [Path(path).parent for path in re.findall(r"libcuda\.so\.1 .*=> (.*)", _output(LDCONFIG, "-p"))]
    folders = cached or map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return [folder for folder in folders if (folder / "libcuda.so.1").exists()]


def _links_by_short_name() -> bool:
    """The locked Triton passes -lcuda. Later ones may name libcuda.so.1, and are given the benefit of the doubt."""
    return (version := installed_version("triton")) is not None and numbers(version) < (3, 5)


def _linker_finds_libcuda(compiler: str, folders: list[Path]) -> bool:
    on_default_path = Path(_output(compiler, "-print-file-name=libcuda.so").strip()).is_absolute()
    return on_default_path or any((folder / "libcuda.so").exists() for folder in folders)


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    except OSError:
        return ""
