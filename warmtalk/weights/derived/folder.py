"""A folder made from other things: it records what from, appears whole or not at all, and knows when it is stale."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmtalk.errors import abbreviate
from warmtalk.system.atomic import atomic_folder
from warmtalk.system.records import read_record, write_record
from warmtalk.weights.derived.workspace_state import WorkspaceState

RECORD = "record.json"


@dataclass(frozen=True)
class DerivedFolder:
    """A step's `check` reports `why_stale()`, and its `run` writes inside `with building() as folder`."""

    workspace: WorkspaceState
    path: Path
    version: int  # of the format; raise it when the same inputs should give other files
    made_from: Mapping[str, Any]  # JSON values, under names that a user can read in "<name> changed"

    def why_stale(self) -> str | None:
        """None if the folder is whole, and none of its inputs has changed."""
        if not (self.path / RECORD).exists():
            return "not made yet"
        record = self.record()
        if not {"made_from", "files"} <= record.keys():
            return "its record is damaged, or from another release"
        if changed := describe_changes(record["made_from"], self.made_from):
            return changed
        if damaged := self.workspace.damaged(self.path, record["files"]):
            return f"{abbreviate(damaged)} missing or damaged"
        return None

    def record(self) -> dict[str, Any]:
        return read_record(self.path / RECORD, self.version)

    def fingerprint(self) -> str | None:
        """A hash of the files as they were built, for the `made_from` of whatever is made from them."""
        files = self.record().get("files")
        return None if files is None else hash_json(files)

    @contextmanager
    def building(self, keep_old: bool = False) -> Iterator[Path]:
        """An empty folder to write into, which takes this one's place if the block raises nothing.

        Unless the old files can still serve and are to be kept until then, they go first, to make room on the disk.
        """
        if not keep_old:
            (self.path / RECORD).unlink(missing_ok=True)
            shutil.rmtree(self.path, ignore_errors=True)
        with atomic_folder(self.path) as new:
            yield new
            names = sorted(str(path.relative_to(new)) for path in new.rglob("*") if path.is_file())
            files = dict(zip(names, self.workspace.sha256(*(new / name for name in names)), strict=True))
            write_record(new / RECORD, self.version, {"made_from": dict(self.made_from), "files": files})
        for name in names:
            self.workspace.digests.moved(new / name, self.path / name)

    def register(self, name: str) -> None:
        """Record a file that was added to the finished folder, or replaced in it."""
        record = self.record()
        (record["files"][name],) = self.workspace.sha256(self.path / name)
        write_record(self.path / RECORD, self.version, record)


def stored_version(path: Path, versions: Sequence[int]) -> int:
    """Which of the formats that are still read the folder is in. If none, the last."""
    return next((version for version in versions if read_record(path / RECORD, version)), versions[-1])


def describe_changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Which inputs differ from the recorded ones.

    Only what both sides know is compared. A missing file's hash is None, so deleting a source makes nothing stale.
    """
    known = {name: value for name, value in json.loads(json.dumps(dict(now))).items() if value is not None}
    changed = sorted(name for name in known.keys() & then.keys() if known[name] != then[name])
    return f"{abbreviate(changed)} changed" if changed else None


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
