"""Writing a backup."""

import json
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from bootstrap.restore.backup.index import (
    CHUNK,
    DERIVED,
    INDEX,
    PATHS,
    VERSIONS,
    BackupIndex,
    HashingReader,
    IndexEntry,
)
from bootstrap.restore.backup.jobs import (
    DamagedDatabaseError,
    copy_database,
    damaged_files,
    exclusive_job_database,
    job_folders,
)
from bootstrap.restore.doctor import installed_versions
from bootstrap.restore.privacy import private_folders
from bootstrap.restore.step import Event, StepContext, StepState
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, UnavailableError, abbreviate
from warmtalk.system.digests import Digests
from warmtalk.system.machine import gigabytes
from warmtalk.system.records import locked
from warmtalk.weights.derived.folder import RECORD


def pack(
    profile: Profile,
    output: IO[bytes],
    *,
    jobs: bool = False,
    replaces: Path | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> StepState:
    """Write the workspace's derived files, and on request its jobs. `output` may be a pipe.

    `replaces` is the earlier file that this backup will take the place of, if there is one.
    """
    home, paths = profile.home, profile.paths
    has_jobs = jobs and (paths.job_database.is_file() or bool(job_folders(paths)))
    if not has_jobs and not any((home / folder / RECORD).is_file() for folder in DERIVED):
        raise InputError(f"{home} has nothing to back up: check --workspace, --tiny and --stand-in, or restore first.")

    on_event(StepState("backup", "running", "checking"))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = StepContext("backup", profile, Digests(home, remember=False), on_event=on_event)
        stack.enter_context(locked(paths.restore_lock, lambda: context.info(f"Waiting for a restore of {home}.")))

        (scratch / VERSIONS).write_text(installed_versions())
        sources = {VERSIONS: scratch / VERSIONS}
        sources |= _files_under(home, paths.kernel_cache)  # first, since a running server may be adding to it
        for folder in (home / name for name in (PATHS.calibration_sample, *DERIVED)):
            if (folder / RECORD).is_file():
                _require_undamaged(context, folder)
                sources |= _files_under(home, folder)
        if has_jobs:
            sources |= _job_files(context, stack, scratch / "jobs", replaces)
        elif jobs:
            context.info(f"There are no jobs in {home}.")

        hashes = context.sha256(*sources.values())
        files = {
            name: IndexEntry(size=path.stat().st_size, sha256=str(sha256))
            for (name, path), sha256 in zip(sources.items(), hashes, strict=True)
        }
        index = BackupIndex(weights=profile.weights_kind, files=files)
        (scratch / INDEX).write_text(index.model_dump_json(indent=1) + "\n")
        _write(context, output, {INDEX: scratch / INDEX} | sources, index)

    contents = ", ".join(dict.fromkeys(name.partition("/")[0] for name in files))
    on_event(state := StepState("backup", "done", f"{gigabytes(sum(it.size for it in files.values()))}: {contents}"))
    return state


def _job_files(context: StepContext, locks: ExitStack, database_copy: Path, replaces: Path | None) -> dict[str, Path]:
    """By their names in the archive. Damage is announced but stops nothing: a failing disk is when a backup matters."""
    home, paths = context.profile.home, context.profile.paths
    files, rows = {}, {}
    rebuilt = "A server rebuilds it from the jobs' folders, which are in the backup."
    if paths.job_database.is_file():
        try:
            database = locks.enter_context(exclusive_job_database(paths.job_database))
            rows = copy_database(database, paths.job_database, database_copy)
            files[str(PATHS.job_database)] = database_copy
        except DamagedDatabaseError:
            context.warn(f"{paths.job_database} is damaged, and is left out. {rebuilt}")
    else:
        context.warn(f"{paths.job_database} is missing. {rebuilt}")

    folders = job_folders(paths)
    damaged = damaged_files(folders, rows)
    if damaged and replaces:
        raise UnavailableError(
            f"{paths.jobs} has {abbreviate(damaged)} missing or damaged, and {replaces} may hold the only good copy: "
            "give this backup another name."
        )
    for name in damaged:
        context.warn(f"{paths.jobs / name} is missing or damaged, so the backup has no good copy of it.")
    for folder in folders:
        files |= _files_under(home, folder)
    return files


def _files_under(home: Path, folder: Path) -> dict[str, Path]:
    """By their names in the archive. Hidden files, and Triton's tmp.* folders, are still being written."""
    files = {path.relative_to(home): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {str(name): files[name] for name in files if not any(part.startswith((".", "tmp.")) for part in name.parts)}


def _require_undamaged(context: StepContext, folder: Path) -> None:
    """Better found now than on a machine that would have to fetch the DiT for it."""
    try:
        recorded = json.loads((folder / RECORD).read_bytes()).get("files", {})
    except (ValueError, AttributeError):
        damaged = [RECORD]
    else:
        damaged = context.workspace_state.damaged(folder, recorded)
    if damaged:
        raise UnavailableError(f"{folder} has {abbreviate(damaged)} missing or damaged: run `warmtalk restore` first.")


def _write(context: StepContext, output: IO[bytes], sources: dict[str, Path], index: BackupIndex) -> None:
    private = [folder.name for folder in private_folders(context.profile.home)]
    on_bytes = context.byte_counter("write", sum(path.stat().st_size for path in sources.values()))
    with tarfile.open(fileobj=output, mode="w|", bufsize=CHUNK, copybufsize=CHUNK) as archive:  # type: ignore[call-overload]
        for name, path in sources.items():
            member, stat = tarfile.TarInfo(name), path.stat()
            member.size, member.mtime = stat.st_size, int(stat.st_mtime)
            member.mode = 0o600 if name.partition("/")[0] in private else 0o644  # for whoever unpacks it with tar
            with path.open("rb") as file:
                archive.addfile(member, reader := HashingReader(file, on_bytes))
            if name != INDEX and reader.sha256() != index.files[name].sha256:
                raise UnavailableError(f"{path} changed while the backup was being written: try again.")
    output.flush()
