"""What a video records of the model that made it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from warmtalk.config.profile import Profile
from warmtalk.weights.origin import weights_origin


def model_record(profile: Profile) -> dict[str, Any]:
    """All of the profile that decides what a request looks like. No path of this machine goes into a video."""
    return {
        "name": profile.model,
        "weights": weights_origin(profile),
        "lora_scale": profile.distillation_strength,
        "loras": [[path.name, strength] for path, strength in profile.extra_loras],
        "defaults": hashlib.sha256(
            repr((profile.default_sizes, profile.window, profile.first_window, profile.motion_frames)).encode()
        ).hexdigest()[:16],
    }


def model_change_notes(recorded: Mapping[str, Any], profile: Profile, name: str) -> list[str]:
    """A sentence if the video `name`, whose record has this "model", is continued by another model or other LoRAs."""
    model = model_record(profile)
    changed = {key for key in ("name", "lora_scale", "loras") if recorded.get(key, model[key]) != model[key]}
    if "name" in changed:
        cause = f"{name} was made by {recorded['name']}, and is continued by {profile.model}"
    elif changed:
        cause = f"{name} was made with other LoRAs or strengths than those that continue it"
    else:
        return []
    return [f"{cause}, so the look may change at the join."]
