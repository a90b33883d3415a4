"""What a video records of the model that made it. Files go by their content: no name or path goes into a video."""

import hashlib
from collections.abc import Mapping
from typing import Any

from warmtalk.config.profile import Profile
from warmtalk.system.digests import cached_sha256, sampled_hash
from warmtalk.weights import manifest
from warmtalk.weights.origin import unpublished_files, weights_origin
from warmtalk.weights.parts import WeightPaths

ModelRecord = Mapping[str, Any]


def model_record(profile: Profile) -> ModelRecord:
    """All of the profile that decides what a request looks like. A LoRA that is not on this machine has no hash."""
    paths, own_files = WeightPaths.of(profile), unpublished_files(profile)
    files = {file.path: sampled_hash(paths[file.path]) for file in manifest.files_for(profile)}
    return {
        "name": profile.model,
        "weights": weights_origin(profile),
        "files": {name: found for name, found in files.items() if found},
        **({"own_files": own_files} if own_files else {}),
        "lora_scale": profile.distillation_strength,
        "loras": [[cached_sha256(path), strength] for path, strength in profile.extra_loras],
        "defaults": hashlib.sha256(
            repr((profile.default_sizes, profile.window, profile.first_window, profile.motion_frames)).encode()
        ).hexdigest()[:16],
    }


def is_same_model(recorded: ModelRecord, model: ModelRecord) -> bool:
    """Files that only one of the two had are not compared: a restore may fetch or remove some, and change nothing."""
    files, origins = recorded.get("files", {}), {recorded.get("weights"), model["weights"]}
    return (
        all(recorded.get(key) == model[key] for key in ("name", "lora_scale", "defaults"))
        and recorded.get("own_files") == model.get("own_files")
        and (len(origins) == 1 or origins in ({"unverified", "published"}, {"unverified", "custom"}))
        and all(files.get(name, found) == found for name, found in model["files"].items())
        and _has_same_loras(recorded.get("loras", []), model["loras"])
    )


def model_change_notes(recorded: ModelRecord, profile: Profile, name: str) -> list[str]:
    """A sentence if the video `name`, whose record has this "model", is continued by another model or other LoRAs."""
    hashes = [[cached_sha256(path), strength] for path, strength in profile.extra_loras]
    names = [[path.name, strength] for path, strength in profile.extra_loras]  # as format 1 recorded them
    loras, scale = recorded.get("loras", names), recorded.get("lora_scale", profile.distillation_strength)
    if recorded.get("name", profile.model) != profile.model:
        cause = f"{name} was made by {recorded['name']}, and is continued by {profile.model}"
    elif scale != profile.distillation_strength or not (loras == names or _has_same_loras(loras, hashes)):
        cause = f"{name} was made with other LoRAs or strengths than those that continue it"
    elif recorded and recorded.get("own_files", {}) != unpublished_files(profile):
        cause = f"{name} was made with other files of weights than those that continue it"
    else:
        return []
    return [f"{cause}, so the look may change at the join."]


def _has_same_loras(recorded: Any, loras: list[list[Any]]) -> bool:
    """The head of a cluster may lack a LoRA that its workers have, and can then compare only its strength."""
    if not isinstance(recorded, list) or len(recorded) != len(loras):
        return False
    return all(
        old == [digest, strength] if digest else old[1:] == [strength]
        for old, (digest, strength) in zip(recorded, loras, strict=True)
    )
