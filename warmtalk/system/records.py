"""Small versioned JSON records, and the file locks that guard them."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from warmtalk.system.atomic import write_atomically

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """An exclusive lock on `path`. The kernel releases it when the process dies, so the file is never stale."""

    def acquire(path: Path) -> int:
        file = stack.enter_context(path.open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        return file.fileno()

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            descriptor = acquire(path)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("%s does not support file locks: use it from one machine at a time.", path.parent)
            name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
            descriptor = acquire(Path(tempfile.gettempdir(), f"warmtalk-{os.getuid()}-{name}.lock"))
        yield descriptor


def read_record(path: Path, version: int) -> dict[str, Any]:
    """A stored record, or an empty one if it is missing, damaged or in another format."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == version else {}


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    """Replace a record atomically. The caller has the lock that covers it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(record | {"format": version}, indent=1, sort_keys=True) + "\n")
