"""Step `weights`: the published files, fetched or adopted, and known by their hashes to be the right ones."""

import hashlib
import json
import re
import shutil
import threading
from dataclasses import replace
from pathlib import Path

from bootstrap.restore.disk import file_size
from bootstrap.restore.step import StepCheck, StepContext
from bootstrap.steps.weights import own_files, stand_ins
from bootstrap.steps.weights.headers import check_headers
from bootstrap.steps.weights.hub import HubClient, HubError, Listing
from bootstrap.steps.weights.report import describe
from bootstrap.steps.weights.scan import is_foreign
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.runtime.required_files import required_files
from warmtalk.system import machine
from warmtalk.system.atomic import rename_durably
from warmtalk.system.machine import gigabytes
from warmtalk.system.records import locked, read_record, write_record
from warmtalk.weights.derived import prepared
from warmtalk.weights.derived.workspace_state import WorkspaceState
from warmtalk.weights.manifest import PublishedFile
from warmtalk.weights.parts import parts_of

FORMAT = 1


def check(context: StepContext) -> StepCheck:
    profile = context.profile
    if profile.weights_folder.is_file():
        raise WeightsError(f"{profile.weights_folder} is a file, and --weights must name a folder.")
    if why := own_files.why_stale(context):
        return StepCheck("needed", why)
    result = _check_published(context)
    remark = describe(profile) if result.status == "ok" else _why_the_dit_is_needed(context.workspace_state)
    return replace(result, detail=result.detail + remark)


def _why_the_dit_is_needed(workspace: WorkspaceState) -> str:
    """Said before the download, which a user with a backup can often avoid by changing the profile."""
    has_only_prepared = workspace.profile.paths.prepared.exists() and workspace.missing_checkpoint_files()
    why = has_only_prepared and prepared.why_stale(workspace)
    return f"; the prepared weights cannot replace the DiT's: {why}" if why else ""


def _check_published(context: StepContext) -> StepCheck:
    profile, folder = context.profile, context.profile.download_folder
    files = required_files(context.workspace_state)
    if profile.tiny or profile.stand_in:
        return stand_ins.check(context, files)
    if (folder / stand_ins.MARKER).exists():
        raise WeightsError(f"{folder} contains stand-in weights, not the published ones: name another with --weights.")

    if unverified := _unverified(context, files):
        missing = [file.name for file in unverified if not (folder / file.path).exists()]
        present = [file.name for file in unverified if (folder / file.path).exists()]
        groups = {"missing": missing, "not known to be the published file": present}
        return StepCheck("needed", "; ".join(f"{abbreviate(names)} {how}" for how, names in groups.items() if names))
    size = gigabytes(sum((folder / file.path).stat().st_size for file in files))
    spared = "; the prepared weights replace the DiT's" if context.workspace_state.missing_checkpoint_files() else ""
    return StepCheck("ok", f"{len(files)} files, {size}, in {folder}{spared}")


def run(context: StepContext) -> None:
    if own_files.search(context):
        _announce_missing(context)
    # Twice, because what has just arrived can make the calibration stale, and then the DiT is needed after all.
    for _ in range(2):
        files = required_files(context.workspace_state)
        if context.profile.tiny or context.profile.stand_in:
            stand_ins.run(context, files)
        else:
            _fetch_or_adopt(context, _unverified(context, files))


def bytes_to_write(context: StepContext) -> dict[Path, int]:
    """Roughly what this step has yet to write, and where. It counts only the missing files."""
    profile, folder = context.profile, own_files.download_folder(context)
    own = {path for key in own_files.likely_parts(context) for path in parts_of(profile.model_spec)[key].paths}
    files = [file for file in required_files(context.workspace_state) if file.path not in own]
    return _by_disk(folder, {file: file_size(profile, file) for file in files if not (folder / file.path).exists()})


def _announce_missing(context: StepContext) -> None:
    profile, folder = context.profile, context.profile.download_folder
    if missing := [file for file in required_files(context.workspace_state) if not (folder / file.path).exists()]:
        labels = {path: part.label for part in parts_of(profile.model_spec).values() for path in part.paths}
        names = ", ".join(dict.fromkeys(labels.get(file.path, file.path) for file in missing))
        size = gigabytes(sum(file_size(profile, file) for file in missing))
        context.info(f"Still to {'write' if profile.uses_stand_ins else 'fetch'}, {size} into {folder}: {names}.")


def _fetch_or_adopt(context: StepContext, files: list[PublishedFile]) -> None:
    profile, folder, hub = context.profile, context.profile.download_folder, HubClient(context.warn)
    listings = hub.map(lambda file: _adopt_or_list(context, hub, file), files)
    if not (to_fetch := {file: listing for file, listing in listings.items() if listing}):
        return
    if not machine.is_writable(folder) or (folder == profile.weights and is_foreign(profile)):
        names = abbreviate([file.path for file in to_fetch])
        raise WeightsError(f"{folder} lacks a good copy of {names}, and cannot be written.")

    # Other workspaces may share this folder.
    with locked(folder / ".download.lock", lambda: context.info(f"Waiting for another download into {folder}.")):
        to_fetch = {file: listing for file, listing in to_fetch.items() if not _adopt(context, file, listing)}
        if problems := machine.disk_problems(_by_disk(folder, {file: it.size for file, it in to_fetch.items()})):
            raise WeightsError(" ".join(problems))
        check_headers(context, hub, list(to_fetch))
        largest_first = sorted(to_fetch, key=lambda file: -to_fetch[file].size)
        hub.map(lambda file: _fetch(context, hub, file, to_fetch[file]), largest_first)


def _by_disk(folder: Path, sizes: dict[PublishedFile, int]) -> dict[Path, int]:
    """Less what has arrived already. Part of a user's folder may be a link to another disk."""
    to_write = {folder: 0}
    for file, size in sizes.items():
        parent = (folder / file.path).parent
        place = folder if machine.disk_of(parent) == machine.disk_of(folder) else parent
        to_write[place] = to_write.get(place, 0) + max(0, size - machine.bytes_under(_staging(folder, file)))
    return to_write


def _unverified(context: StepContext, files: list[PublishedFile]) -> list[PublishedFile]:
    """Those that are missing, or whose hash is neither the manifest's nor one that was accepted before."""
    accepted, found = _accepted(context), context.fingerprints(*(file.path for file in files))
    return [it for it in files if not found[it.path] or found[it.path] != accepted.get(it.origin, it.sha256)]


def _adopt_or_list(context: StepContext, hub: HubClient, file: PublishedFile) -> Listing | None:
    """The hub's listing of a file that has to be fetched, or None if the one that is there will do."""
    path = context.profile.download_folder / file.path
    try:
        listing = hub.listing(file)
    except HubError as error:
        if file.sha256 or file.origin in _accepted(context) or not _is_well_formed(file, path):
            state = "is damaged" if path.exists() else "is missing"
            raise WeightsError(f"{file.path} {state}. {error}") from error
        context.warn(f"{file.path} is well formed, and is accepted with no hash to compare it with. {error}")
        _accept(context, file)
        return None
    if file.sha256 and len(listing.etag) == len(file.sha256) and listing.etag != file.sha256:
        context.warn(f"The hub's SHA-256 of {file.path} is {listing.etag}, not our {file.sha256}: using the hub's.")
    return None if _adopt(context, file, listing) else listing


def _adopt(context: StepContext, file: PublishedFile, listing: Listing) -> bool:
    path = context.profile.download_folder / file.path
    has_the_size = path.is_file() and path.stat().st_size == listing.size
    if adopted := has_the_size and _matches(path, context.sha256(path)[0], file, listing):
        _accept(context, file)
    return adopted


def _fetch(context: StepContext, hub: HubClient, file: PublishedFile, listing: Listing) -> None:
    staging, path = _staging(context.profile.download_folder, file), context.profile.download_folder / file.path
    downloaded = staging / file.path_in_repository

    def on_bytes(done: int) -> None:
        context.progress(file.name, done, listing.size, "bytes")

    for last_try in (False, True):
        sha256 = hub.download(file, listing, staging, on_bytes, force=last_try)
        if _matches(downloaded, sha256, file, listing):  # the library checks only the size
            break
        shutil.rmtree(staging)
        if last_try:
            raise WeightsError(f"{file.path} arrived twice with the wrong hash: a proxy or mirror may be damaging it.")
        context.warn(f"{file.path} arrived with the wrong hash, and is being fetched again.")

    if path.exists():  # it may be something that the user made
        aside = path.with_name(f"{path.name}.rejected-{str(context.sha256(path)[0])[:8]}")
        path.replace(aside)
        context.warn(f"{file.path} was not the published file. It is kept as {aside}, which you may delete.")
    rename_durably(downloaded, path)
    context.digests.record({path: sha256})
    _accept(context, file)
    shutil.rmtree(staging)


def _matches(path: Path, sha256: str | None, file: PublishedFile, listing: Listing) -> bool:
    if re.fullmatch(r"[0-9a-f]{64}", listing.etag):
        return sha256 == listing.etag
    if re.fullmatch(r"[0-9a-f]{40}", listing.etag):
        with path.open("rb") as content:
            blob = hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % listing.size))
        return blob.hexdigest() == listing.etag
    # A mirror with tags of its own.
    return sha256 == file.sha256 if file.sha256 else _is_well_formed(file, path)


def _is_well_formed(file: PublishedFile, path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if file.name.endswith(".json"):
            json.loads(path.read_bytes())
        else:
            safe_open(path, "numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return file.size in (None, path.stat().st_size)


def _staging(folder: Path, file: PublishedFile) -> Path:
    """Beside the file, and so on its disk. A download stays here until it is whole and checked."""
    return (folder / file.path).with_name(f".{file.name}.incoming")


_accepting = threading.Lock()


def _accepted(context: StepContext) -> dict[str, str]:
    return read_record(context.profile.paths.accepted_weights, FORMAT).get("accepted", {})


def _accept(context: StepContext, file: PublishedFile) -> None:
    """Remember the hash of the file that is now in place, so that no later restore has to ask the hub."""
    (sha256,) = context.fingerprints(file.path).values()
    with _accepting:
        accepted = _accepted(context) | {file.origin: sha256}
        write_record(context.profile.paths.accepted_weights, FORMAT, {"accepted": accepted})
