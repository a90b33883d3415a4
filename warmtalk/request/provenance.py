"""What a video records of how it was made, so that it can be made again, or need not be."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings, format_settings
from warmtalk.media.read.earlier_video import PROVENANCE_FORMAT, read_provenance
from warmtalk.media.read.kept_speech import SPEECH_LEVELS, speech_levels
from warmtalk.request.inputs import Inputs
from warmtalk.request.model_record import model_record
from warmtalk.request.request import Request
from warmtalk.speech import Voice, with_text_hash
from warmtalk.system.digests import sha256_of


def input_hashes(request: Request, voice: Voice, sha256: Callable[[Path], str] = sha256_of) -> dict[str, str]:
    """By role, and the same before and after the text is spoken."""
    hashes = {role: sha256(path) for role, path in request.files.items() if path.is_file()}
    if not request.text:
        return hashes
    return with_text_hash(hashes, request.text, voice.choose(request.settings.voice, request.text))


def provenance(inputs: Inputs, profile: Profile) -> dict[str, Any]:
    # A video's own sound shows what its lips say, unless a soundtrack has taken its place.
    levels = {SPEECH_LEVELS: speech_levels(inputs.waveforms)} if "soundtrack" in inputs.hashes else {}
    return {
        "format": PROVENANCE_FORMAT,
        "settings": {name: value for name, value in asdict(inputs.settings).items() if value is not None},
        "requested": format_settings(inputs.requested or inputs.settings),
        "model": model_record(profile),
        "inputs": dict(inputs.hashes),
        **levels,
    }


def was_made_from(video: Path, hashes: Mapping[str, str], requested: Settings, profile: Profile | None) -> bool:
    """Whether that file is the video of this request. With no `profile`, as for a server's, any model will do."""
    record = read_provenance(video) if video.is_file() else {}
    same_request = (record.get("inputs"), record.get("requested")) == (hashes, format_settings(requested))
    return same_request and (profile is None or record.get("model") == model_record(profile))
