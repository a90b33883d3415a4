"""`warmtalk backup`, and the `--from` of `restore` and `up`."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Annotated

import typer
from rich.console import Console

from app.cli.options import Overwrite, with_profile
from app.cli.restore_progress import show_restore
from app.cli.terminal import console
from bootstrap.restore.step import Event, StepState
from warmtalk.config.profile import Profile, expand_home
from warmtalk.errors import InputError, UnavailableError
from warmtalk.system.outputs import check_output, output_file

PIPE = "-"

FromBackup = Annotated[
    str | None,
    typer.Option("--from", metavar="FILE.tar", help="First unpack this backup into the workspace; - reads a pipe."),
]


@with_profile
def backup(
    profile: Profile,
    file: Annotated[str, typer.Argument(metavar="FILE.tar", help="Where to write it; - writes to a pipe.")],
    jobs: Annotated[bool, typer.Option("--jobs", help="Include the jobs; stop the server first.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Save what a restore derived, so that the next machine is ready sooner. No published weights, and no token."""
    from bootstrap.restore.backup.pack import pack

    try:
        with _open_output(file, overwrite) as output, show_restore(Console(stderr=True)) as show:
            earlier = expand_home(file) if file != PIPE and expand_home(file).is_file() else None
            pack(profile, output, jobs=jobs, replaces=earlier, on_event=show)
    except OSError as error:
        where = "the pipe" if file == PIPE else file
        raise UnavailableError(f"The backup could not be written to {where}: {error}.") from error


def unpack_backup(profile: Profile, file: str, on_event: Callable[[Event], None]) -> StepState:
    from bootstrap.restore.backup.unpack import unpack

    if file == PIPE and sys.stdin.isatty():
        raise InputError("--from - reads a backup from a pipe, and the input is a terminal.")
    try:
        source = nullcontext(sys.stdin.buffer) if file == PIPE else expand_home(file).open("rb")
    except OSError as error:
        raise InputError(f"The backup {file} cannot be read: {error.strerror}.") from error
    with source as stream:
        return unpack(profile, stream, "The backup from the pipe" if file == PIPE else file, on_event)


@contextmanager
def _open_output(file: str, overwrite: bool) -> Iterator[IO[bytes]]:
    """A regular file appears only when complete, so an earlier backup of that name survives a failure."""
    from bootstrap.restore.backup.index import is_our_backup

    if file == PIPE and sys.stdout.isatty():
        raise InputError("`backup -` writes to a pipe, and the output is a terminal.")
    with ExitStack() as stack:
        target = sys.stdout.fileno() if file == PIPE else expand_home(file)
        if isinstance(target, Path) and (target.is_file() or not target.exists()):
            check_output(target, is_our_backup, overwrite=overwrite)
            target = stack.enter_context(output_file(target, is_our_backup, overwrite=overwrite, private=True))
        output = stack.enter_context(open(target, "wb", closefd=file != PIPE))
        if stat.S_ISREG(os.fstat(output.fileno()).st_mode):  # also one that the shell made, for `backup - > FILE`
            with suppress(OSError):
                os.fchmod(output.fileno(), 0o600)
            if os.fstat(output.fileno()).st_mode & 0o077:
                console.print("Other users can read the backup: its permissions cannot be changed.", style="yellow")
        yield output
