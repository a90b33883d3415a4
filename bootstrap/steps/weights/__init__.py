"""Step `weights`: the published files, fetched or adopted, and known by their hashes to be the right ones."""

import hashlib
import json
import re
import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.steps.weights import stand_ins
from bootstrap.steps.weights.hub import Hub, HubError, Listing, parse_header
from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.system import machine
from warmtalk.system.atomic import fsync
from warmtalk.system.machine import gigabytes
from warmtalk.system.records import locked, read_record, write_record
from warmtalk.weights import layout, manifest
from warmtalk.weights.manifest import PublishedFile

FORMAT = 1
AT_ONCE = 8
UNKNOWN_SIZE = 400 * 10**6  # no file whose size the manifest lacks is larger
UNUSED = re.compile(r"quantizer\.|project_|wav2vec2\.masked_spec_embed")  # left from wav2vec2's pretraining

T = TypeVar("T")


def check(context: StepContext) -> CheckResult:
    profile, folder = context.profile, context.profile.weights_folder
    if folder.is_file():
        raise WeightsError(f"{folder} is a file, and --weights must name a folder.")
    if profile.tiny or profile.stand_in:
        return stand_ins.check(context)
    if (folder / stand_ins.MARKER).exists():
        raise WeightsError(f"{folder} holds stand-in weights, not the published ones: name another with --weights.")

    files = manifest.files_for(profile)
    if unsettled := _unsettled(context):
        missing = [file.name for file in unsettled if not (folder / file.path).exists()]
        doubtful = [file.name for file in unsettled if (folder / file.path).exists()]
        told = {"missing": missing, "not known to be the published file": doubtful}
        return CheckResult("needed", "; ".join(f"{abbreviate(names)} {how}" for how, names in told.items() if names))
    size = sum((folder / file.path).stat().st_size for file in files)
    return CheckResult("ok", f"{len(files)} files, {gigabytes(size)}, in {folder}")


def run(context: StepContext) -> None:
    profile, folder = context.profile, context.profile.weights_folder
    if profile.tiny or profile.stand_in:
        return stand_ins.run(context)

    hub = Hub(context.warn, threading.Event())
    unsettled = _unsettled(context)
    listings = _in_parallel(hub, lambda file: _adopt_or_list(context, hub, file), unsettled)
    if not (to_fetch := {file: listing for file, listing in listings.items() if listing}):
        return None
    if not machine.is_writable(folder):
        names = abbreviate([file.path for file in to_fetch])
        raise WeightsError(f"{folder} lacks a good copy of {names}, and cannot be written.")

    # Other workspaces may share this folder.
    with locked(folder / ".download.lock", lambda: context.info(f"Waiting for another download into {folder}.")):
        to_fetch = {file: listing for file, listing in to_fetch.items() if not _adopt(context, file, listing)}
        if problems := machine.disk_problems(_by_disk(profile, {file: it.size for file, it in to_fetch.items()})):
            raise WeightsError(" ".join(problems))
        _check_headers(context, hub, list(to_fetch))
        largest_first = sorted(to_fetch, key=lambda file: -to_fetch[file].size)
        _in_parallel(hub, lambda file: _fetch(context, hub, file, to_fetch[file]), largest_first)
    return None


def bytes_to_write(profile: Profile) -> dict[Path, int]:
    """Roughly what this step has yet to write, and where. It reads no file, so it counts only the missing ones."""
    missing = [file for file in manifest.files_for(profile) if not (profile.weights_folder / file.path).exists()]
    drawn = profile.tiny or profile.stand_in
    return _by_disk(profile, {it: stand_ins.size(profile, it) if drawn else it.size or UNKNOWN_SIZE for it in missing})


def _by_disk(profile: Profile, sizes: dict[PublishedFile, int]) -> dict[Path, int]:
    """Less what has arrived already. Part of a user's folder may be a link to another disk."""
    folder = profile.weights_folder
    to_write = {folder: 0}
    for file, size in sizes.items():
        parent = (folder / file.path).parent
        place = folder if machine.disk_of(parent) == machine.disk_of(folder) else parent
        to_write[place] = to_write.get(place, 0) + max(0, size - machine.bytes_under(_staging(profile, file)))
    return to_write


def _unsettled(context: StepContext) -> list[PublishedFile]:
    """The files that are missing, or whose hash is neither the manifest's nor one that was accepted before."""
    files, accepted = manifest.files_for(context.profile), _accepted(context)
    found = context.fingerprints(*(file.path for file in files))
    return [it for it in files if not found[it.path] or found[it.path] != accepted.get(it.origin, it.sha256)]


def _adopt_or_list(context: StepContext, hub: Hub, file: PublishedFile) -> Listing | None:
    """The hub's listing of a file that has to be fetched, or None if the one that is there will do."""
    path = context.profile.weights_folder / file.path
    try:
        listing = hub.listing(file)
    except HubError as error:
        if file.sha256 or file.origin in _accepted(context) or not _is_well_formed(file, path):
            state = "is damaged" if path.exists() else "is missing"
            raise WeightsError(f"{file.path} {state}. {error}") from error
        context.warn(f"{file.path} is well formed, and is taken with no hash to compare it with. {error}")
        _accept(context, file)
        return None
    if file.sha256 and len(listing.etag) == len(file.sha256) and listing.etag != file.sha256:
        context.warn(f"The hub's SHA-256 of {file.path} is {listing.etag}, not our {file.sha256}: going by the hub's.")
    return None if _adopt(context, file, listing) else listing


def _adopt(context: StepContext, file: PublishedFile, listing: Listing) -> bool:
    if matches := _matches(context, context.profile.weights_folder / file.path, file, listing):
        _accept(context, file)
    return matches


def _fetch(context: StepContext, hub: Hub, file: PublishedFile, listing: Listing) -> None:
    staging, path = _staging(context.profile, file), context.profile.weights_folder / file.path

    def on_bytes(done: int) -> None:
        context.progress(file.name, min(done, listing.size), listing.size, "bytes")

    for last_try in (False, True):
        fetched = hub.download(file, staging, on_bytes)
        on_bytes(listing.size)
        if _matches(context, fetched, file, listing):
            break
        shutil.rmtree(staging)
        if last_try:
            raise WeightsError(f"{file.path} arrived twice with the wrong hash: a proxy or mirror may be damaging it.")
        context.warn(f"{file.path} arrived with the wrong hash, and is being fetched again.")

    fsync(fetched)
    if path.exists():  # it may be something that the user made
        aside = path.with_name(f"{path.name}.rejected-{str(context.sha256(path)[0])[:8]}")
        path.replace(aside)
        context.warn(f"{file.path} was not the published file. It is kept as {aside}, which you may delete.")
    fetched.replace(path)
    context.digests.moved(fetched, path)
    _accept(context, file)
    shutil.rmtree(staging)


def _matches(context: StepContext, path: Path, file: PublishedFile, listing: Listing) -> bool:
    if not path.is_file() or path.stat().st_size != listing.size:
        return False
    if re.fullmatch(r"[0-9a-f]{64}", listing.etag):
        return context.sha256(path) == [listing.etag]
    if re.fullmatch(r"[0-9a-f]{40}", listing.etag):
        with path.open("rb") as content:
            blob = hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % listing.size))
        return blob.hexdigest() == listing.etag
    # A mirror with tags of its own.
    return context.sha256(path) == [file.sha256] if file.sha256 else _is_well_formed(file, path)


def _is_well_formed(file: PublishedFile, path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            safe_open(path, "numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return file.size in (None, path.stat().st_size)


def _check_headers(context: StepContext, hub: Hub, to_fetch: list[PublishedFile]) -> None:
    """Compare the tensors' names and shapes with what the model needs, before spending an hour on their values."""

    def header(file: PublishedFile) -> layout.Shapes | None:
        if file in to_fetch:
            return hub.shapes(file)
        with (context.profile.weights_folder / file.path).open("rb") as content:
            return parse_header(lambda _, length: content.read(length))

    models = {manifest.tensors_of(file) for file in to_fetch if file.path.endswith(".safetensors")}
    parts = [file for file in manifest.files_for(context.profile) if manifest.tensors_of(file) in models]
    headers = _in_parallel(hub, header, [file for file in parts if file.path.endswith(".safetensors")])
    for model in sorted(models):
        own = [shapes for file, shapes in headers.items() if manifest.tensors_of(file) == model]
        if None in own:
            context.info(f"The hub gave no header for {model}, so its tensors are checked when it is loaded.")
            continue
        found = {name: shape for shapes in own for name, shape in (shapes or {}).items() if not UNUSED.match(name)}
        needed = {
            name: shape for name, shape in layout.shapes(manifest.LAYOUT, model).items() if not UNUSED.match(name)
        }
        if wrong := [name for name in needed if found.get(name) != needed[name]]:
            told = [f"{name} is {found.get(name, 'missing')}, not {needed[name]}" for name in wrong]
            raise WeightsError(
                f"The hub's {model} does not fit the model, so it was not downloaded: {abbreviate(told, 2)}."
            )
        if extra := sorted(found.keys() - needed.keys()):
            context.warn(f"The hub's {model} has tensors that we do not know: {abbreviate(extra)}.")


def _in_parallel(
    hub: Hub, work: Callable[[PublishedFile], T], files: Iterable[PublishedFile]
) -> dict[PublishedFile, T]:
    """The first failure stops the others, which keep what they have for the next restore."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        futures = {pool.submit(work, file): file for file in files}
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            hub.stop.set()
            pool.shutdown(cancel_futures=True)
            raise
    return {file: future.result() for future, file in futures.items()}


def _staging(profile: Profile, file: PublishedFile) -> Path:
    """Beside the file, and so on its disk. A download stays here until it is whole and checked."""
    return (profile.weights_folder / file.path).with_name(f".{file.name}.incoming")


_accepting = threading.Lock()


def _accepted(context: StepContext) -> dict[str, str]:
    return read_record(context.profile.paths.accepted_weights, FORMAT).get("accepted", {})


def _accept(context: StepContext, file: PublishedFile) -> None:
    """Remember the hash of the file that is now in place, so that no later restore has to ask the hub."""
    (sha256,) = context.fingerprints(file.path).values()
    with _accepting:
        accepted = _accepted(context) | {file.origin: sha256}
        write_record(context.profile.paths.accepted_weights, FORMAT, {"accepted": accepted})
