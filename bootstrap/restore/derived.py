"""A folder made from other things: it records what from, appears whole or not at all, and knows when it is stale."""

import glob
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bootstrap.restore.step import StepContext
from warmtalk.errors import abbreviate
from warmtalk.system.atomic import fsync
from warmtalk.system.records import read_record, write_record

RECORD = "record.json"


@dataclass(frozen=True)
class Derived:
    """`check` reports `why_stale()`, and `run` writes its files inside `with building() as folder`.

    The folder is this one's alone: a rebuild discards all that is in it.
    """

    context: StepContext
    folder: Path
    version: int  # of the format; raise it when the same inputs should give other files
    made_from: Mapping[str, Any]  # JSON values, under names that a user can read in "<name> changed"

    def why_stale(self) -> str | None:
        """None if the folder is whole and was made from exactly these inputs."""
        if not (self.folder / RECORD).exists():
            return "not made yet"
        record = self._record()
        if not {"made_from", "files"} <= record.keys():
            return "its record is damaged, or in another format"
        then, now = record["made_from"], json.loads(json.dumps(dict(self.made_from)))
        if changed := sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name)):
            return f"{abbreviate(changed)} changed"
        files = record["files"]
        found = self.context.sha256(*(self.folder / name for name in files))
        if damaged := [name for name, sha256 in zip(files, found, strict=True) if sha256 != files[name]]:
            return f"{abbreviate(damaged)} missing or damaged"
        return None

    def fingerprint(self) -> str | None:
        """A hash of the files as they were built, for the `made_from` of whatever is made from them."""
        files = self._record().get("files")
        return None if files is None else hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()

    @contextmanager
    def building(self) -> Iterator[Path]:
        """An empty folder to write into, which takes this one's place if the block ends well."""
        parent, prefix = self.folder.parent, f".{self.folder.name}.partial-"
        parent.mkdir(parents=True, exist_ok=True)
        # The stale files go first, so that the disk never has to hold two copies.
        (self.folder / RECORD).unlink(missing_ok=True)
        for old in (self.folder, *parent.glob(f"{glob.escape(prefix)}*")):
            shutil.rmtree(old, ignore_errors=True)

        # A name of its own, in case a killed restore left a subprocess that is still writing.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch:
            partial = Path(scratch) / self.folder.name
            partial.mkdir()
            yield partial
            paths = sorted(path for path in partial.rglob("*") if path.is_file())
            names = [str(path.relative_to(partial)) for path in paths]
            files = dict(zip(names, self.context.sha256(*paths), strict=True))
            for path in paths:
                fsync(path)
            write_record(partial / RECORD, self.version, {"made_from": dict(self.made_from), "files": files})
            partial.rename(self.folder)
            for name in names:
                self.context.digests.moved(partial / name, self.folder / name)

    def _record(self) -> dict[str, Any]:
        return read_record(self.folder / RECORD, self.version)
