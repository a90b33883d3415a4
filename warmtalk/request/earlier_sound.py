"""A video that is continued keeps its soundtrack and its music, or the request is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmtalk.errors import InputError
from warmtalk.media.read.audio import Samples
from warmtalk.media.read.kept_speech import SPEECH_LEVELS, speech_levels
from warmtalk.request.request import Request
from warmtalk.system.digests import cached_sha256

_MIXED = {"soundtrack": "a soundtrack", "music": "music"}


def inherited_sound(
    record: Mapping[str, Any], request: Request, waveforms: Sequence[Samples], is_long_enough: bool
) -> dict[str, str]:
    """The hashes of the files that the earlier video's own sound will stand for, by role. Empty if it is not needed.

    `record` is that video's. Its sound has the earlier speech mixed in, so it serves only for the same speech.
    """
    had = {role: digest for role, digest in recorded_files(record).items() if role in _MIXED}
    missing = [role for role in had if role not in request.files]
    if not missing or "soundtrack" in request.files:  # which is all of the sound that the user wants
        return {}
    if len(missing) == len(had) and is_long_enough and _is_same_speech(record, request, waveforms):
        return had
    way_out = "To go without, give the speech alone as the soundtrack."
    raise InputError(
        f"{request.name('continue_from')} has {' and '.join(_MIXED[role] for role in missing)}, which the result "
        f"would lose: give the {' and the '.join(missing)} for the whole result. {way_out}",
        missing[0],
    )


def recorded_files(record: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of a video's inputs, with those whose sound it took over from an earlier video."""
    inherited = record.get("inherited")
    return (inherited if isinstance(inherited, dict) else {}) | record.get("inputs", {})


def _is_same_speech(record: Mapping[str, Any], request: Request, waveforms: Sequence[Samples]) -> bool:
    """A spoken text is known by its levels, since the record has no hash of its recording."""
    if record.get(SPEECH_LEVELS) == speech_levels(waveforms):
        return True
    hashes = {role: cached_sha256(path) for role, path in request.files.items() if role in ("audio", "second_audio")}
    return all(hashes.get(role) == record["inputs"].get(role) for role in ("audio", "second_audio"))
