"""The backup's format: a plain tar whose first member lists every other one, with its size and SHA-256.

The list comes first so that a reader of a pipe can refuse early, and can tell a cut archive from a complete one.
"""

import hashlib
import json
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated

from pydantic import AfterValidator, BaseModel, NonNegativeInt, ValidationError

from warmtalk.config.models import MODELS
from warmtalk.config.profile import WeightsKind
from warmtalk.config.workspace import Workspace
from warmtalk.errors import InputError

FORMAT = 1
INDEX, VERSIONS = "warmtalk-backup.json", "VERSIONS.txt"
CHUNK = 2**20

PATHS = Workspace(Path())  # as they are named in the archive
_EACH_MODELS = [Workspace(Path(), model) for model in MODELS]
# Not the proof: each machine makes its own.
DERIVED = tuple(path for paths in _EACH_MODELS for path in (paths.calibration, paths.prepared, paths.engines))
FOLDERS = (PATHS.kernel_cache, PATHS.calibration_sample, *DERIVED, PATHS.jobs)


def _check_name(name: str) -> str:
    folder, *rest = parts = name.split("/")
    is_plain = not {"", ".", ".."} & set(parts) and name.isprintable()
    if name != VERSIONS and not (is_plain and rest and Path(folder) in FOLDERS):
        raise ValueError(f"{name!r} does not belong in a workspace")
    return name


class IndexEntry(BaseModel):
    size: NonNegativeInt
    sha256: str


class BackupIndex(BaseModel):
    format: int = FORMAT
    weights: WeightsKind
    files: dict[Annotated[str, AfterValidator(_check_name)], IndexEntry]

    def names_in(self, folder: Path) -> list[str]:
        return [name for name in self.files if Path(name).is_relative_to(folder)]


def parse_index(content: bytes, label: str) -> BackupIndex:
    try:
        fields = json.loads(content)
        if fields["format"] != FORMAT:
            raise InputError(f"{label} is in backup format {fields['format']}, and this release reads {FORMAT}.")
        return BackupIndex.model_validate(fields)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{label} is damaged: in its list of files, {cause}.") from error
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(f"{label} is damaged: its list of files cannot be read.") from error


def is_our_backup(path: Path) -> bool:
    """True for a backup, even one that is cut short, unless files have been added to it or replaced."""
    index = None
    try:
        with tarfile.open(path, "r:") as archive:
            first = archive.next()
            if not first or first.name != INDEX or not (content := archive.extractfile(first)):
                return False
            index = parse_index(content.read(), path.name)
            unseen = {name: entry.size for name, entry in index.files.items()}
            return all(member is first or unseen.pop(member.name, None) == member.size for member in archive)
    except (tarfile.TarError, InputError):
        return index is not None


class HashingReader:
    """Hashes each chunk on another thread, while the caller writes it."""

    _hasher = ThreadPoolExecutor(1)

    def __init__(self, file: IO[bytes], on_bytes: Callable[[int], None]) -> None:
        self._file, self._on_bytes = file, on_bytes
        self._digest = hashlib.sha256()
        self._hashed = self._hasher.submit(self._digest.update, b"")

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self._hashed.result()
        self._hashed = self._hasher.submit(self._digest.update, chunk)
        self._on_bytes(len(chunk))
        return chunk

    def sha256(self) -> str:
        self._hashed.result()
        return self._digest.hexdigest()
