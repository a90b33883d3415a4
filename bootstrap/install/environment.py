"""The checkout's own .venv: making it from the lock, and noticing when it has drifted. Standard library only.

Packages are added and replaced, never pruned: what else a user has installed there is theirs.
"""

import csv
import hashlib
import shutil
import subprocess
import sys
import venv
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from bootstrap.install.pins import CONSTRAINTS, LOCK, Pin, canonical, locked_pins, requirements_file
from bootstrap.install.uv import SetupError, fetch_uv, print_to_stderr
from warmtalk.system.records import locked, read_record, write_record

SERVING = ("base", "xformers", "tts")  # the lock's groups that a plain `up` installs
FORMAT = 1


@dataclass
class Environment:
    root: Path  # the checkout
    report: Callable[[str], None] = print_to_stderr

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
    def locked(self) -> Iterator[None]:
        """Everything that changes the environment happens in here. It is created if need be."""
        waiting = partial(self.report, "Waiting for another install to finish.")
        with locked(self.folder / "setup.lock", waiting) as handle:
            self._lock_handles = (handle,)  # uv inherits the lock, in case it outlives us
            try:
                if not self._is_usable():
                    for link in self.folder.glob("bin/python*"):  # to a Python that this machine does not have
                        link.unlink()
                    venv.create(self.folder, symlinks=True)
                yield
            finally:
                self._lock_handles = ()

    def version(self, name: str) -> str | None:
        return next((_version(info) for info in self._installed()[name]), None)

    def drift(self, *groups: str) -> dict[str, str]:
        """Each package that differs from the lock, and how."""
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
            raise SetupError(f"After installing, {describe_drift(drift)}.")

    def has_project(self) -> bool:
        installed = self.python.exists() and (self.folder / "bin/warmtalk").exists()
        return installed and read_record(self._project, FORMAT) == self._project_record()

    def install_project(self) -> None:
        if not self.has_project():
            with requirements_file(locked_pins(self.root, "setup")) as builders:
                self.pip(
                    "install", "--no-deps", "--reinstall", "--build-constraints", builders, "--editable", self.root
                )
            write_record(self._project, FORMAT, self._project_record())

    def pip(self, verb: str, *arguments: str | Path) -> None:
        """Run `uv pip`. Its output goes to stderr, since stdout may be carrying --json."""
        command = [self.uv(), "pip", verb, "--python", self.python, "--no-python-downloads", *arguments]
        output = []
        with subprocess.Popen(
            command,
            cwd=self.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            pass_fds=self._lock_handles,
        ) as process:
            for line in process.stdout or ():
                output.append(line.strip())
                if line.lstrip().startswith(("Downloading", "Building", "Installed", "Uninstalled")):
                    self.report(line.strip())
        if process.returncode:
            start = next((i for i, line in enumerate(output) if line.startswith(("error", "×"))), 0)
            raise SetupError(f"uv could not {verb}: {' '.join(filter(None, output[start:][:12]))}")

    def uv(self) -> Path:
        return fetch_uv(self.root, self.report)

    def _install(self, pins: list[Pin], options: list[str]) -> None:
        self.report(f"Installing {len(pins)} of the locked packages into {self.folder}")
        names = {pin.name for pin in pins}
        for name, infos in self._installed().items():
            for info in infos:
                if name in names and not ((info / "RECORD").exists() and (info / "METADATA").exists()):
                    shutil.rmtree(info)  # half written, which uv cannot uninstall
        # A killed install can leave a package that looks complete, so first record which ones are being installed.
        others = set(read_record(self._unfinished, FORMAT).get("packages", [])) - names
        write_record(self._unfinished, FORMAT, {"packages": sorted(others | names)})
        with requirements_file(pins) as requirements:
            strict = ["--no-deps", "--require-hashes", "--constraints", CONSTRAINTS]
            again = [f"--reinstall-package={name}" for name in names if self.version(name)]
            self.pip("install", *strict, *options, *again, "--requirements", requirements)
        write_record(self._unfinished, FORMAT, {"packages": sorted(others)})

    def _is_usable(self) -> bool:
        complete = self.python.exists() and (self.folder / "bin/activate").exists()
        return complete and subprocess.run([self.python, "-c", ""], capture_output=True).returncode == 0

    @cached_property
    def _site_packages(self) -> Path:
        code = "import sysconfig; print(sysconfig.get_path('purelib'))"
        return Path(subprocess.check_output([self.python, "-I", "-c", code], text=True).strip())

    def _installed(self) -> dict[str, list[Path]]:
        installed = defaultdict(list)
        for info in self._site_packages.glob("*.dist-info"):
            installed[canonical(info.name.partition("-")[0])].append(info)
        return installed

    def _project_record(self) -> dict[str, object]:
        sha256 = hashlib.sha256((self.root / "pyproject.toml").read_bytes()).hexdigest()
        return {"format": FORMAT, "pyproject": sha256, "root": str(self.root), "into": str(self._site_packages)}


def describe_drift(drift: dict[str, str]) -> str:
    differences = [f"{name} {how}" for name, how in drift.items()]
    return "; ".join(differences[:4]) + (f"; and {len(differences) - 4} more" if len(differences) > 4 else "")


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
            return f"has a missing or overwritten {library.name}"
    return None
