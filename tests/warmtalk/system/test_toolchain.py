import os
import shutil
import subprocess
import sysconfig

import pytest

from warmtalk.system import toolchain
from warmtalk.system.toolchain import toolchain_problems


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder with all that Triton looks for, and nothing else in sight."""
    for name in ("Python.h", "libcuda.so.1", "libcuda.so"):
        (tmp_path / name).touch()
    scripts = {"gcc": "echo libcuda.so", "ldconfig": f"echo '\tlibcuda.so.1 (libc6,x86-64) => {tmp_path}/libcuda.so.1'"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ln").symlink_to(shutil.which("ln"))
    for name in ("CC", "TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "LDCONFIG", str(tmp_path / "ldconfig"))
    monkeypatch.setattr(toolchain, "installed_version", lambda _: "3.4.0")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("missing", "command"),
    [
        ("gcc", "apt-get install -y gcc"),
        ("Python.h", f"apt-get install -y python{sysconfig.get_python_version()}-dev"),
        ("libcuda.so.1", "ldconfig"),
    ],
)
def test_a_missing_part_is_named_with_its_command(machine, missing, command):
    assert toolchain_problems() == []
    (machine / missing).unlink()
    (problem,) = toolchain_problems()
    assert command in problem


def test_the_command_for_a_missing_libcuda_so_works(machine):
    (machine / "libcuda.so").unlink()
    (problem,) = toolchain_problems()
    subprocess.run(problem.split("`")[1], shell=True, check=True)
    assert toolchain_problems() == []


@pytest.mark.parametrize("variable", ["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"])
def test_the_driver_may_be_named_by_a_variable(machine, monkeypatch, variable):
    (machine / "ldconfig").unlink()
    monkeypatch.setenv(variable, os.fspath(machine))
    assert toolchain_problems() == []


@pytest.mark.gpu
def test_a_machine_that_runs_our_kernels_has_no_problem():
    assert toolchain_problems() == []
