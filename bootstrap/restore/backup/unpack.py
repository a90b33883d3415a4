"""Reading a backup. Nothing in the workspace changes until the whole archive has been read and verified.

tarfile only parses it: the files are written here, under names that the index has vetted.
"""

import json
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from bootstrap.restore.backup.index import (
    CHUNK,
    DERIVED,
    INDEX,
    PATHS,
    BackupIndex,
    HashingReader,
    parse_index,
)
from bootstrap.restore.backup.jobs import exclusive_job_database
from bootstrap.restore.privacy import protect_workspace
from bootstrap.restore.step import Event, StepContext, StepState
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, UnavailableError
from warmtalk.system import machine
from warmtalk.system.atomic import fsync, rename_durably
from warmtalk.system.digests import Digests
from warmtalk.system.machine import gigabytes
from warmtalk.system.records import locked

LARGEST_INDEX = 2**28  # bytes: a million files
_STAGING = ".backup.partial-"
_FLAGS = {"published": "leave out --tiny and --stand-in", "stand-in": "use --stand-in", "tiny": "use --tiny"}


def unpack(
    profile: Profile, source: IO[bytes], label: str, on_event: Callable[[Event], None] = lambda event: None
) -> StepState:
    """Put a backup's files into the workspace. `source` may be a pipe, and `label` names it in messages."""
    on_event(StepState("backup", "running", "checking"))
    home = profile.home
    archive, index = _open(source, label)
    if index.weights != profile.weights_kind:
        raise InputError(f"{label} was made from {index.weights} weights: {_FLAGS[index.weights]}.")

    size = gigabytes(sum(entry.size for entry in index.files.values()))
    context = StepContext("backup", profile, Digests(home, remember=False), on_event=on_event)
    try:
        with archive, locked(profile.paths.restore_lock, lambda: context.info(f"Waiting for a restore of {home}.")):
            for abandoned in home.glob(f"{_STAGING}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            wanted = _files_to_write(context, index)
            if problems := machine.disk_problems({home: sum(index.files[name].size for name in wanted)}):
                raise UnavailableError(" ".join(problems))
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=home) as staging:
                _extract(context, archive, label, index, {name: Path(staging, name) for name in wanted})
                while source.read(CHUNK):  # the padding, lest the pipe's writer fail
                    pass
                _install(context, index, Path(staging), wanted)
    except OSError as error:
        needed = f": it takes {size}, and the weights come on top" if machine.is_disk_full(error) else ""
        raise UnavailableError(f"{label} could not be unpacked into {home} ({error.strerror}){needed}.") from error

    detail = f"{len(wanted)} files unpacked" if wanted else "nothing to unpack"
    on_event(state := StepState("backup", "done" if wanted else "ok", f"{label}, {size}: {detail}"))
    return state


def _open(source: IO[bytes], label: str) -> tuple[tarfile.TarFile, BackupIndex]:
    try:
        archive = tarfile.open(fileobj=source, mode="r|*", bufsize=CHUNK)  # noqa: SIM115
        first = archive.next()
        if first and first.name == INDEX and first.isreg() and first.size <= LARGEST_INDEX:
            return archive, parse_index(_content(archive, first).read(), label)
    except (tarfile.TarError, EOFError, OSError) as error:
        raise InputError(f"{label} is cut short, damaged, or not a warmtalk backup ({error}).") from error
    raise InputError(f"{label} is not a warmtalk backup: it does not begin with {INDEX}.")


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    content = archive.extractfile(member)
    assert content, "only regular files are read"
    return content


def _files_to_write(context: StepContext, index: BackupIndex) -> list[str]:
    """Those that are not here already. A workspace's own jobs and sample win over the backup's."""
    home, paths = context.profile.home, context.profile.paths

    def differing(folder: Path) -> list[str]:
        return context.workspace_state.damaged(
            home, {name: index.files[name].sha256 for name in index.names_in(folder)}
        )

    wanted = [name for folder in (PATHS.kernel_cache, *DERIVED) for name in differing(folder)]
    for name in wanted:
        if not (home / name).parent.resolve().is_relative_to(home.resolve()):
            raise InputError(f"{(home / name).parent} is a link out of the workspace, where a backup never writes.")

    leftovers = {paths.job_scratch, paths.job_reserve, *paths.jobs.glob(f"{paths.job_database.name}*")}
    for folder in (PATHS.calibration_sample, PATHS.jobs):
        if not (home / folder).is_symlink() and set((home / folder).glob("*")) <= leftovers:
            wanted += index.names_in(folder)
        elif index.names_in(folder) and (folder == PATHS.jobs or differing(folder)):
            context.warn(f"{home / folder} is in use, so it is kept, and the backup's {folder}/ is not unpacked.")
    return wanted


def _extract(
    context: StepContext, archive: tarfile.TarFile, label: str, index: BackupIndex, targets: dict[str, Path]
) -> None:
    """Verify every member, and write those that have a target."""
    remaining, name = dict(index.files), INDEX
    on_bytes = context.byte_counter("unpack", sum(entry.size for entry in remaining.values()))

    def refusal(problem: str) -> InputError:
        return InputError(f"{label} {problem}. Nothing was unpacked.")

    try:
        while member := archive.next():
            entry = remaining.pop(name := member.name, None)
            if not (entry and member.isreg() and member.size == entry.size):
                raise refusal(f"is damaged: {name!r} is not in its list of files")
            reader = HashingReader(_content(archive, member), on_bytes)
            if target := targets.get(name):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("xb") as file:
                    shutil.copyfileobj(reader, file, CHUNK)
            while reader.read(CHUNK):
                pass
            if reader.sha256() != entry.sha256:
                raise refusal(f"is damaged: {name} has the wrong hash")
    except (tarfile.TarError, EOFError) as error:
        raise refusal(f"is cut short or damaged at {name} ({error})") from error
    if remaining:
        raise refusal(f"is cut short or damaged: it ends before {next(iter(remaining))}")


def _install(context: StepContext, index: BackupIndex, staging: Path, names: list[str]) -> None:
    """If this is interrupted, a derived folder disagrees with its record, which the next restore notices."""
    home, paths = context.profile.home, context.profile.paths
    fsync(*(staging / name for name in names))
    protect_workspace(staging)  # before the files move, so that none is open even for a moment
    with ExitStack() as stack:
        if (staging / PATHS.jobs).exists() and paths.job_database.exists():
            stack.enter_context(exclusive_job_database(paths.job_database))
        for folder in (PATHS.jobs, PATHS.calibration_sample):  # whole or not at all, since nothing can make them again
            if (staging / folder).exists():
                with suppress(FileNotFoundError):
                    (home / folder).rename(staging / f"empty-{folder}")
                rename_durably(staging / folder, home / folder)

    for name in names:
        if (staged := staging / name).exists():
            if staged.name.startswith("__grp__"):
                _relocate_triton_group(staged, (home / name).parent.resolve())
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            staged.replace(home / name)
    hashes = {home / name: index.files[name].sha256 for folder in DERIVED for name in index.names_in(folder)}
    for folder in DERIVED:
        if (staging / folder).exists():
            for path in {path for path in (home / folder).rglob("*") if path.is_file()} - hashes.keys():
                path.unlink()
    for warning in protect_workspace(home):
        context.warn(warning)
    Digests(home, remember=True).record(hashes)


def _relocate_triton_group(path: Path, folder: Path) -> None:
    """Triton lists a kernel's files by absolute path, and would compile it again in a workspace mounted elsewhere."""
    with suppress(ValueError, KeyError, TypeError):  # in another format, it is at worst compiled again
        group = json.loads(path.read_bytes())
        path.write_text(
            json.dumps(group | {"child_paths": {name: str(folder / name) for name in group["child_paths"]}})
        )
