"""Fetching uv, and with it a Python that the lock supports. This runs on any Python from 3.8 on."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bootstrap.install.pins import PYTHONS, locked_pins, requirements_file


class SetupError(Exception):
    """The environment cannot be made as the lock describes it."""


def print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def fetch_uv(root: Path, report: Callable[[str], None] = print_to_stderr) -> Path:
    """The locked uv, fetched once with pip into the checkout's .venv. With no pip, a uv on the PATH is used."""
    pin = next(pin for pin in locked_pins(root, "setup") if pin.name == "uv")
    uv = root / ".venv" / f"uv-{pin.version}"
    if uv.exists():
        return uv
    uv.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=uv.parent) as scratch, requirements_file([pin]) as requirements:
        python = _python_with_pip(Path(scratch))
        if python is None:
            if on_path := shutil.which("uv"):
                return Path(on_path)
            raise SetupError("This Python has no pip to fetch uv with: install python3-venv, or uv itself.")
        report(f"Fetching uv {pin.version}")
        options = ("--require-hashes", "--target", scratch, "-r", requirements)
        result = _run(python, "-m", "pip", "install", *options, PIP_USER="0")
        if result.returncode:
            raise SetupError(f"pip could not fetch uv: {_tail(result.stderr)}")
        Path(scratch, "bin/uv").replace(uv)
    return uv


def find_python(root: Path) -> str:
    """A supported Python: the one that made .venv, one on the PATH, one that uv finds, or one that it downloads."""
    for candidate in (str(root / ".venv/bin/python"), *(f"python{version}" for version in PYTHONS[::-1])):
        python = shutil.which(candidate)
        if python and _run(python, "-V").stdout.startswith(tuple(f"Python {version}." for version in PYTHONS)):
            return os.path.realpath(python)

    uv = fetch_uv(root)
    find = (uv, "python", "find", "--system", "--no-project", "--no-python-downloads")
    for version in PYTHONS[::-1]:
        if python := _run(*find, version).stdout.strip():
            return python
    print_to_stderr(f"Fetching Python {PYTHONS[-1]} with uv")
    installed = _run(uv, "python", "install", "--no-bin", PYTHONS[-1])
    if python := _run(*find, PYTHONS[-1]).stdout.strip():
        return python
    raise SetupError(f"uv could not fetch Python {PYTHONS[-1]}: {_tail(installed.stderr)}")


def _python_with_pip(scratch: Path) -> str | Path | None:
    if _run(sys.executable, "-m", "pip", "--version").returncode == 0:
        return sys.executable
    return scratch / "pip/bin/python" if _run(sys.executable, "-m", "venv", scratch / "pip").returncode == 0 else None


def _run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """Without our stdin, which may be carrying a backup."""
    environment = {**os.environ, **variables}
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)


def _tail(output: str) -> str:
    return " ".join(output.split()[-60:])
