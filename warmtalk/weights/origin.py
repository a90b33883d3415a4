"""Whether a profile's weights are the published ones, as far as that is known without reading them. No torch."""

from pathlib import Path
from typing import Literal

from warmtalk.config.profile import Profile, WeightsKind
from warmtalk.system.digests import Digests
from warmtalk.system.records import read_record
from warmtalk.weights import layout, manifest
from warmtalk.weights.derived.folder import RECORD, stored_version
from warmtalk.weights.derived.prepared import READABLE_FORMATS
from warmtalk.weights.derived.workspace_state import own_marker
from warmtalk.weights.parts import WeightPaths, parts_of

WeightsOrigin = WeightsKind | Literal["unverified", "custom"]


def weights_origin(profile: Profile) -> WeightsOrigin:
    """They count as published once a restore has hashed them, and until one of them changes."""
    folder = profile.download_folder
    if profile.weights_kind != "published":
        return profile.weights_kind
    if (folder / layout.STAND_IN_MARKER).exists():
        return "stand-in"
    if unpublished_files(profile):
        return "custom"
    paths, digests = WeightPaths.of(profile), Digests(profile.home, remember=False)
    accepted = read_record(profile.paths.accepted_weights, 1).get("accepted", {})  # where the hub's hash is not ours

    def origin(file: manifest.PublishedFile, path: Path) -> WeightsOrigin:
        expected, found = accepted.get(file.origin, file.sha256), digests.known(path)
        if expected and found:
            return "published" if found == expected else "custom"
        return "unverified" if file.size in (None, path.stat().st_size) else "custom"

    # Prepared weights stand in for the DiT's files, which may then be absent.
    present = [file for file in manifest.files_for(profile) if paths[file.path].is_file()]
    origins = {"published" if it.path in paths.own else origin(it, paths[it.path]) for it in present if it.sha256}
    return "custom" if "custom" in origins else "published" if origins == {"published"} else "unverified"


def unpublished_files(profile: Profile) -> dict[str, str | None]:
    """By part, the SHA-256 of each file of the user's own that is not known to be the published one.

    It is None until a restore has hashed the file. Prepared weights remember those that have since been deleted.
    """
    paths, own, prepared = WeightPaths.of(profile), profile.own_files, profile.paths.prepared
    made_from = read_record(prepared / RECORD, stored_version(prepared, READABLE_FORMATS)).get("made_from", {})
    published = {file.path: file.sha256 for file in manifest.FILES if file.sha256}
    files: dict[str, str | None] = {}
    for key, part in parts_of(profile.model_spec).items():
        hashed = [path for path in part.paths if path in published]
        is_present = any(paths[path].is_file() for path in hashed)
        if key in own and is_present:
            digests = Digests(profile.home, remember=False)
            hashes = [digests.known(paths[path]) if paths[path].is_file() else None for path in hashed]
        elif own_marker(key) in made_from and not is_present:
            hashes = [made_from.get(path) for path in hashed]
        else:
            continue
        if not set(hashes) <= {published[path] for path in hashed}:
            files[key] = hashes[0]
    return files


def stand_in_notice(profile: Profile) -> str:
    is_noise = weights_origin(profile) in ("tiny", "stand-in")
    return "Made with stand-in weights, so it is coloured noise." if is_noise else ""
