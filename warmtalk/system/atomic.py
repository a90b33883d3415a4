"""Files and folders that appear whole or not at all, whenever the process or the machine stops."""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class AtomicFile:
    """`with AtomicFile(target) as path:` write to `path`, which replaces `target` if the block raises nothing.

    Where the file system allows, the file has no name until then, so not even a killed process leaves it behind.
    The path must therefore be opened and written, never renamed or replaced. Only its owner can read a `private` one.
    """

    def __init__(self, target: Path, *, private: bool = False) -> None:
        self.target, self._mode = target, 0o600 if private else 0o666
        self._named = self._path = target.with_name(f".warmtalk-{secrets.token_hex(8)}.partial")
        self._descriptor: int | None = None
        if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
            with suppress(OSError):
                self._descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, self._mode)
                self._path = Path(f"/proc/self/fd/{self._descriptor}")

    def __enter__(self) -> Path:
        if self._descriptor is None:
            self._named.touch(self._mode)
        return self._path

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._publish()
        finally:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._named.unlink(missing_ok=True)

    def _publish(self) -> None:
        if self._descriptor is not None:
            try:  # a descriptor, though unused, makes Python call linkat, which alone follows the link in /proc
                os.link(self._path, self._named, src_dir_fd=self._descriptor)
            except OSError:
                self._named.touch(self._mode)
                shutil.copyfile(self._path, self._named)
        rename_durably(self._named, self.target)


def write_atomically(target: Path, content: bytes | memoryview | str) -> None:
    with AtomicFile(target) as path:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """An empty folder to write into, which replaces `target` if the block raises nothing.

    The caller holds a lock on `target`, since what a killed writer left beside it is removed here.
    """
    prefix = f".{target.name}.partial-"
    target.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in target.parent.glob(f"{glob.escape(prefix)}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        fsync(*new.rglob("*"))
        with suppress(FileNotFoundError):
            target.rename(Path(scratch, "old"))
        rename_durably(new, target)


def rename_durably(source: Path, target: Path) -> None:
    """The content reaches the disk before the name does."""
    fsync(source)
    source.replace(target)
    fsync(target.parent)


def fsync(*paths: Path) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            if not path.is_dir():  # not every file system can sync a folder
                raise
