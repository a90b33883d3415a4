"""Reading pip-freeze.txt and constraints.txt. Standard library only.

The lock is one requirements file in sections, each headed by the groups that need it: `base`, an extra or a
dependency group of pyproject.toml. So one resolution serves every choice of extras.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LOCK = "pip-freeze.txt"
CONSTRAINTS = "constraints.txt"
SECTION = "# Needed by: "
PYTHONS = ("3.11", "3.12")


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    text: str  # the requirement, with its hashes


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def parse(text: str) -> list[Pin]:
    """The exact pins of a requirements file."""
    entries = re.finditer(r"^([\w.-]+)==([^\s;\\]+)(?:.*\\\n)*.*", text, re.MULTILINE)
    return [Pin(canonical(entry[1]), entry[2], entry[0]) for entry in entries]


def locked_pins(root: Path, *groups: str) -> list[Pin]:
    """What any of `groups` needs."""
    sections = (section.partition("\n") for section in (root / LOCK).read_text().split(SECTION)[1:])
    return [pin for heading, _, body in sections if set(groups) & set(heading.split(", ")) for pin in parse(body)]


def constrained_version(root: Path, name: str) -> str:
    return next(pin.version for pin in parse((root / CONSTRAINTS).read_text()) if pin.name == name)


def as_requirements(pins: list[Pin]) -> str:
    return "".join(f"{pin.text}\n" for pin in pins)


@contextmanager
def requirements_file(pins: list[Pin]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write(as_requirements(pins))
        file.flush()
        yield file.name
