"""Small versioned JSON records, and the file locks that guard them."""

import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from warmtalk.system.atomic import write_atomically


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold `path` alone. The kernel lets go when the process dies, so the file that stays behind is never stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def read_record(path: Path, version: int) -> dict[str, Any]:
    """A stored record, or an empty one if it is missing, damaged or in another format."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == version else {}


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    """Replace a record atomically. The caller holds the lock that covers it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(record | {"format": version}, indent=1, sort_keys=True) + "\n")
