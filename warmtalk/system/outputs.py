"""Writing to a path that a user names. What is there is replaced only if warmtalk made it, or with `overwrite`.

Each kind of output has its own `is_ours`, which is true of a file that warmtalk wrote and that nobody has edited.
"""

import secrets
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from warmtalk.errors import GenerationError, InputError
from warmtalk.system.atomic import AtomicFile

IsOurs = Callable[[Path], bool]


def check_output(path: Path, is_ours: IsOurs, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
    """Before any work: refuse a path that cannot be written, or must not be. An input is never overwritten."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file.")
        with tempfile.TemporaryFile(dir=path.resolve().parent):
            pass
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} cannot be written: the folder {path.parent} does not exist.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
    if (identity := file_identity(path)) and identity in map(file_identity, inputs):
        raise InputError(f"{path} is one of the inputs, and would be overwritten.")
    if not (overwrite or _may_replace(path, is_ours)):
        raise InputError(
            f"{path} exists, and warmtalk did not make it, or it has been changed since: "
            "choose another name, or replace it with --overwrite (in Python, overwrite=True)."
        )


@contextmanager
def output_file(path: Path, is_ours: IsOurs, *, overwrite: bool = False, private: bool = False) -> Iterator[Path]:
    """An `AtomicFile` for a path that `check_output` passed. If someone takes that path meanwhile, both are kept."""
    file = AtomicFile(path.resolve(), private=private)
    with file as partial:
        yield partial
        if is_taken := not (overwrite or _may_replace(path, is_ours)):
            file.target = file.target.with_stem(f"{file.target.stem}-{secrets.token_hex(3)}")
    if is_taken:
        raise GenerationError(f"Something else wrote {path} meanwhile. It is kept, and the result is {file.target}.")


def file_identity(path: Path) -> tuple[int, int] | None:
    """The same for all the names of one file. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _may_replace(path: Path, is_ours: IsOurs) -> bool:
    try:
        return path.stat().st_size == 0 or is_ours(path)
    except FileNotFoundError:
        return True
    except OSError:
        return False
