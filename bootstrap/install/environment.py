"""The checkout's own .venv: making it from the lock, and noticing when it has drifted. Standard library only.

Packages are added and replaced, never pruned: what else a user has installed there is theirs.
"""

import csv
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bootstrap.install.pins import CONSTRAINTS, LOCK, Pin, as_requirements, canonical, locked_pins
from warmtalk.system.records import locked, read_record, write_record

SERVING = ("base", "xformers")  # the lock's groups that a plain `up` installs
FORMAT = 1


class SetupError(Exception):
    """The environment cannot be made as the lock describes it."""


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Environment:
    root: Path  # the checkout
    say: Callable[[str], None] = _to_stderr

    def __post_init__(self) -> None:
        self.folder = self.root / ".venv"
        self.python = self.folder / "bin/python"
        self._unfinished = self.folder / "installing.json"
        self._project = self.folder / "project.json"
        self._lock_handles: tuple[int, ...] = ()

    def is_running(self) -> bool:
        """Whether this process runs in it. If not, we were installed by other means, and nothing is ours to change."""
        return (self.root / LOCK).is_file() and Path(sys.prefix).resolve() == self.folder.resolve()

    def is_sealed(self) -> bool:
        """The image's environment is complete when built, and never changes afterwards."""
        return (self.folder / "sealed").exists()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Everything that changes the environment happens in here. It is created if need be."""
        with locked(self.folder / "setup.lock", lambda: self.say("Waiting for another install to finish.")) as handle:
            self._lock_handles = (handle,)  # uv inherits the lock, in case it outlives us
            try:
                if not self._starts():
                    for link in self.folder.glob("bin/python*"):  # to a Python that this machine does not have
                        link.unlink()
                    venv.create(self.folder, symlinks=True)
                yield
            finally:
                self._lock_handles = ()

    def version(self, name: str) -> str | None:
        return next((_version(info) for info in self._installed()[name]), None)

    def drift(self, *groups: str) -> dict[str, str]:
        """Each package that is not as the lock has it, and how."""
        installed = self._installed()
        unfinished = read_record(self._unfinished, FORMAT).get("packages", [])
        found = {
            pin.name: "was being installed" if pin.name in unfinished else _difference(pin, installed[pin.name])
            for pin in locked_pins(self.root, *groups)
        }
        return {name: how for name, how in found.items() if how}

    def install(self, *groups: str, from_source: bool = False) -> None:
        """Bring these groups of the lock to their locked state."""
        # uv links files from its cache, so a library that was overwritten in place is damaged there too.
        for options in ([], ["--no-cache"]):
            if drift := self.drift(*groups):
                pins = [pin for pin in locked_pins(self.root, *groups) if pin.name in drift]
                self._install(pins, options if from_source else [*options, "--no-build"])
        if drift := self.drift(*groups):
            raise SetupError(f"After installing, {describe(drift)}.")

    def has_project(self) -> bool:
        installed = self.python.exists() and (self.folder / "bin/warmtalk").exists()
        return installed and read_record(self._project, FORMAT) == self._project_record()

    def install_project(self) -> None:
        if not self.has_project():
            with _requirements_file(locked_pins(self.root, "setup")) as builders:
                self.pip(
                    "install", "--no-deps", "--reinstall", "--build-constraints", builders, "--editable", self.root
                )
            write_record(self._project, FORMAT, self._project_record())

    def pip(self, verb: str, *arguments: str | Path) -> None:
        """Run `uv pip`. Its output goes to stderr, since stdout may be carrying --json."""
        command = [self.uv(), "pip", verb, "--python", self.python, "--no-python-downloads", *arguments]
        said = []
        with subprocess.Popen(
            command,
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            pass_fds=self._lock_handles,
        ) as process:
            for line in process.stdout or ():
                said.append(line.strip())
                if line.lstrip().startswith(("Downloading", "Building", "Installed", "Uninstalled")):
                    self.say(line.strip())
        if process.returncode:
            start = next((i for i, line in enumerate(said) if line.startswith(("error", "×"))), 0)
            raise SetupError(f"uv could not {verb}: {' '.join(filter(None, said[start:][:12]))}")

    def uv(self) -> Path:
        """The locked uv, fetched once with pip. A Python that has no pip makes do with a uv on the PATH."""
        pin = next(pin for pin in locked_pins(self.root, "setup") if pin.name == "uv")
        kept = self.folder / f"uv-{pin.version}"
        if kept.exists():
            return kept
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch, _requirements_file([pin]) as requirements:
            python = _python_with_pip(Path(scratch))
            if python is None:
                if on_path := shutil.which("uv"):
                    return Path(on_path)
                raise SetupError("This Python has no pip to fetch uv with: install python3-venv, or uv itself.")
            self.say(f"Fetching uv {pin.version}")
            command = [python, "-m", "pip", "install", "--require-hashes", "--target", scratch, "-r", requirements]
            answer = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PIP_USER": "0"})
            if answer.returncode:
                raise SetupError(f"pip could not fetch uv: {' '.join(answer.stderr.split()[-60:])}")
            Path(scratch, "bin/uv").replace(kept)
        return kept

    def _install(self, pins: list[Pin], options: list[str]) -> None:
        self.say(f"Installing {len(pins)} of the locked packages into {self.folder}")
        names = {pin.name for pin in pins}
        for name, infos in self._installed().items():
            for info in infos:
                if name in names and not ((info / "RECORD").exists() and (info / "METADATA").exists()):
                    shutil.rmtree(info)  # half written, which uv cannot uninstall
        # A killed install can leave a package that looks whole, so note first which ones are in doubt.
        others = set(read_record(self._unfinished, FORMAT).get("packages", [])) - names
        write_record(self._unfinished, FORMAT, {"packages": sorted(others | names)})
        with _requirements_file(pins) as requirements:
            strict = ["--no-deps", "--require-hashes", "--constraints", CONSTRAINTS]
            again = [f"--reinstall-package={name}" for name in names if self.version(name)]
            self.pip("install", *strict, *options, *again, "--requirements", requirements)
        write_record(self._unfinished, FORMAT, {"packages": sorted(others)})

    def _starts(self) -> bool:
        whole = self.python.exists() and (self.folder / "bin/activate").exists()
        return whole and subprocess.run([self.python, "-c", ""], capture_output=True).returncode == 0

    @cached_property
    def _site_packages(self) -> Path:
        question = "import sysconfig; print(sysconfig.get_path('purelib'))"
        return Path(subprocess.check_output([self.python, "-I", "-c", question], text=True).strip())

    def _installed(self) -> dict[str, list[Path]]:
        installed = defaultdict(list)
        for info in self._site_packages.glob("*.dist-info"):
            installed[canonical(info.name.partition("-")[0])].append(info)
        return installed

    def _project_record(self) -> dict[str, object]:
        sha256 = hashlib.sha256((self.root / "pyproject.toml").read_bytes()).hexdigest()
        return {"format": FORMAT, "pyproject": sha256, "root": str(self.root), "into": str(self._site_packages)}


def describe(drift: dict[str, str]) -> str:
    told = [f"{name} {how}" for name, how in drift.items()]
    return "; ".join(told[:4]) + (f"; and {len(told) - 4} more" if len(told) > 4 else "")


def _version(info: Path) -> str:
    return info.name.removesuffix(".dist-info").partition("-")[2]


def _difference(pin: Pin, infos: list[Path]) -> str | None:
    if not infos:
        return "is missing"
    if (versions := [_version(info) for info in infos]) != [pin.version]:
        return f"is {' and '.join(versions)}, not {pin.version}"
    # The same version is not enough: nvidia-cudnn-cu13, for one, installs over the libraries of nvidia-cudnn-cu12.
    try:
        record = (infos[0] / "RECORD").read_text()
    except FileNotFoundError:
        return "is half installed"
    for path, _, size in csv.reader(line for line in record.splitlines() if ".so" in line):
        library = infos[0].parent / path
        if ".so" in library.suffixes and size and not (library.exists() and library.stat().st_size == int(size)):
            return f"has lost its {library.name}"
    return None


def _python_with_pip(scratch: Path) -> str | Path | None:
    def works(*command: str | Path) -> bool:
        return subprocess.run(command, capture_output=True).returncode == 0

    if works(sys.executable, "-m", "pip", "--version"):
        return sys.executable
    return scratch / "pip/bin/python" if works(sys.executable, "-m", "venv", scratch / "pip") else None


@contextmanager
def _requirements_file(pins: list[Pin]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write(as_requirements(pins))
        file.flush()
        yield file.name
