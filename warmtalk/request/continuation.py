"""What a request takes over from the video that it continues: settings, prompts, frames and sound."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import DEFAULT_PROMPT, FPS, Settings, override_settings
from warmtalk.errors import InputError
from warmtalk.media.read.audio import Samples
from warmtalk.media.read.earlier_video import KeptPart, read_provenance, recorded_files
from warmtalk.media.read.kept_speech import HOW_TO_EXTEND, SPEECH_LEVELS, check_kept_speech, speech_levels
from warmtalk.media.read.recording import place_speakers
from warmtalk.media.read.video import VideoFile
from warmtalk.request.checked import CheckedRequest
from warmtalk.request.model_record import model_change_notes
from warmtalk.request.prompts import INHERITED, find_prompt, text_hash
from warmtalk.request.request import Request
from warmtalk.system.digests import cached_sha256, sha256_of

_MIXED = {"soundtrack": "a soundtrack", "music": "music"}


def read_earlier_video(check: CheckedRequest) -> None:
    files = check.request.files
    if "continue_from" not in files:
        check.refuse("at", check.asked.at is not None, "at has no effect without a video to continue from.")
        return
    with check.about("continue_from"):
        path, name, region = files["continue_from"], check.request.name("continue_from"), check.asked.region
        earlier = check.read.source(path, check.profile.limits, name)
        if earlier.still:
            raise InputError(f"{name} is a picture, and only a video can be continued.")
        record = read_provenance(path)
        was_dubbed = record.get("settings", {}).get("region") == "face"
        if was_dubbed and region != "face":
            raise InputError(f"{name} was made with region face, and can be continued only with that.")
        if region == "face" and not was_dubbed:
            raise InputError(f"{name} was not made with region face, and cannot be continued with it.")
        may_hash = check.source and isinstance(earlier, VideoFile)  # hashing the source takes too long for a draft
        if was_dubbed and may_hash and record["inputs"].get("source") != sha256_of(files["source"]):
            raise InputError(f"{name} is a dub of another source, and cannot be continued from this one.")
        check.earlier = earlier
        _inherit_settings(check, _even(earlier.size), record, name)


def check_kept_part(check: CheckedRequest) -> None:
    """What depends on the audio waits until any text has been spoken."""
    earlier, settings = check.earlier, check.settings
    if not (earlier and settings):
        return
    name, length = check.request.name("continue_from"), round((earlier.seconds or 0) * FPS)
    kept = length if settings.at is None else round(settings.at * FPS)
    with check.about("continue_from" if settings.at is None else "at"):
        if settings.region == "frame" and (size := settings.video_size) != _even(earlier.size):
            raise InputError(f"{name} is {earlier.size}, and cannot be continued at {size}.", "continue_from")
        if kept > length:
            raise InputError(f"at ({settings.at:g} s) is past the end of {name}, at {length / FPS:g} s.")
        if kept < (least := settings.motion_frames):
            raise InputError(f"At least {least / FPS:g} s of {name} must be kept, as the motion frames.")
        check.kept_frames = kept
        if check.request.unspoken_text:
            return
        if 0 < check.frames <= kept:
            raise InputError(
                f"Nothing is left to make: {kept / FPS:g} s of {name} are kept, and the audio "
                f"ends at {check.frames / FPS:g} s. {HOW_TO_EXTEND}"
            )
        if check.speech and isinstance(earlier, VideoFile):  # a draft's readers keep neither frames nor samples
            _continue_sound(check, earlier)


def read_kept_part(check: CheckedRequest) -> KeptPart | None:
    """An output size crops each frame. In the motion frames, their edges are repeated in place of what it removed."""
    if not (check.earlier and check.settings and (crop := check.crop)):
        return None
    count, (width, height) = check.kept_frames, Size.parse(check.settings.size)
    last = [check.earlier.frame(index, crop.size) for index in range(count - check.settings.motion_frames, count)]
    margins = (0, 0), (crop.top, height - crop.bottom), (crop.left, width - crop.right), (0, 0)
    path, name = check.request.files["continue_from"], check.request.name("continue_from")
    return KeptPart(path.absolute(), name, check.profile.limits, count, np.pad(last, margins, "edge"))


def _inherit_settings(check: CheckedRequest, size: Size, record: dict[str, Any], name: str) -> None:
    """Where the request leaves them open, the size, the focus and the prompts are the earlier video's."""
    settings, recorded = check.asked, record.get("settings", {})
    inherited = {key: value for key, value in _framing(settings, size, recorded).items() if not getattr(settings, key)}
    check.note("continue_from", *model_change_notes(record.get("model", {}), check.profile, name))
    drops_timed_prompts = "prompt_at_sha256" in recorded and not settings.prompt_at
    if settings.prompt == DEFAULT_PROMPT:  # a new prompt replaces them all
        inherited |= _prompts(settings, recorded, name, check.profile)
    elif drops_timed_prompts and recorded.get("prompt_sha256") == text_hash(settings.prompt):
        check.note("prompt_at", f"{name} had timed prompts too, which the result lacks unless they are given.")
    if recorded.get("subtitles") and not settings.subtitles:
        check.note("continue_from", f"{name} had subtitles, which the result lacks unless they are asked for.")
    check.asked, check.inherits_timed_prompts = override_settings(settings, inherited), "prompt_at" in inherited


def _framing(settings: Settings, size: Size, recorded: dict[str, Any]) -> dict[str, Any]:
    if settings.region == "face":
        has_own_face = settings.focus or settings.boxes
        return {key: recorded.get(key) for key in (("size",) if has_own_face else ("size", "focus", "boxes"))}
    if str(size) == recorded.get("output_size", recorded.get("size")):
        return {key: recorded.get(key) for key in ("size", "output_size", "focus")}
    if settings.size is None and not (size.width % 16 or size.height % 16) and max(size) <= 1280:
        return {"size": str(size)}
    return {"output_size": str(size)}


def _prompts(settings: Settings, recorded: dict[str, Any], name: str, profile: Profile) -> dict[str, Any]:
    """The video has only their hashes, unless its record is of format 1."""
    prompts = {}
    for key in ("prompt",) if settings.prompt_at else INHERITED:
        if key in recorded:
            prompts[key] = recorded[key]
        elif sha256 := recorded.get(f"{key}_sha256"):
            prompts[key] = find_prompt(sha256, profile.paths)
            if prompts[key] is None:
                what = "a prompt that is" if key == "prompt" else "timed prompts (prompt_at) that are"
                raise InputError(
                    f"{name} was made with {what} kept neither in the video nor in this workspace: "
                    "give the prompt for the rest, the same or a new one.",
                    "prompt",
                )
    return prompts


def _continue_sound(check: CheckedRequest, earlier: VideoFile) -> None:
    """The kept part must keep its speech, and whatever was mixed with that.

    The earlier video's sound has its speech mixed in, so it replaces a soundtrack or music only for that speech.
    """
    request, record = check.request, read_provenance(earlier.path)
    waveforms = place_speakers([each.speech for each in check.speech], check.asked.speaking == "in-turn")
    sound = check.read.recording(earlier.path, check.profile.limits, earlier.name) if earlier.has_sound else None
    notes = check_kept_speech(earlier, sound, check.kept_frames, waveforms, check.soundtrack, bool(request.text))
    check.note("continue_from", *notes)

    had = {role: digest for role, digest in recorded_files(record).items() if role in _MIXED}
    missing = [role for role in had if role not in request.files]
    if not missing or "soundtrack" in request.files:  # which is all of the sound that the user wants
        return
    is_long_enough = sound is not None and sound.frames >= check.frames - 1
    if not (len(missing) == len(had) and is_long_enough and _is_same_speech(record, request, waveforms)):
        raise InputError(
            f"{earlier.name} has {' and '.join(_MIXED[role] for role in missing)}, which the result would lose: "
            f"give the {' and the '.join(missing)} for the whole result. "
            "To go without, give the speech alone as the soundtrack.",
            missing[0],
        )
    check.inherited, check.soundtrack = had, sound


def _is_same_speech(record: Mapping[str, Any], request: Request, waveforms: Sequence[Samples]) -> bool:
    """A spoken text is known by its levels, since the record has no hash of its recording."""
    if record.get(SPEECH_LEVELS) == speech_levels(waveforms):
        return True
    hashes = {role: cached_sha256(path) for role, path in request.files.items() if role in ("audio", "second_audio")}
    return all(hashes.get(role) == record["inputs"].get(role) for role in ("audio", "second_audio"))


def _even(size: Size) -> Size:
    return Size(size.width // 2 * 2, size.height // 2 * 2)
