"""Whether a profile's weights are the published ones, as far as that is known without reading them. No torch."""

from pathlib import Path
from typing import Literal

from warmtalk.config.profile import Profile, WeightsKind
from warmtalk.system.digests import Digests
from warmtalk.system.records import read_record
from warmtalk.weights import layout, manifest

WeightsOrigin = WeightsKind | Literal["unverified", "custom"]


def weights_origin(profile: Profile) -> WeightsOrigin:
    """They count as published once a restore has hashed them, and until one of them changes."""
    folder = profile.weights_folder
    if profile.weights_kind != "published":
        return profile.weights_kind
    if (folder / layout.STAND_IN_MARKER).exists():
        return "stand-in"
    digests = Digests(profile.home, remember=False)
    accepted = read_record(profile.paths.accepted_weights, 1).get("accepted", {})  # where the hub's hash is not ours

    def origin(file: manifest.PublishedFile, path: Path) -> WeightsOrigin:
        expected, found = accepted.get(file.origin, file.sha256), digests.known(path)
        if expected and found:
            return "published" if found == expected else "custom"
        return "unverified" if file.size in (None, path.stat().st_size) else "custom"

    # Prepared weights stand in for the DiT's files, which may then be absent.
    present = [file for file in manifest.files_for(profile) if (folder / file.path).is_file()]
    origins = {origin(file, folder / file.path) for file in present if file.sha256}
    return "custom" if "custom" in origins else "published" if origins == {"published"} else "unverified"
