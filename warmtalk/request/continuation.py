"""What a request takes over from the video that it continues: settings, prompts and frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import DEFAULT_PROMPT, FPS, ResolvedSettings, Settings
from warmtalk.errors import InputError
from warmtalk.request.model_record import model_change_notes
from warmtalk.request.prompts import INHERITED, find_prompt, text_hash

if TYPE_CHECKING:
    from warmtalk.media.read.source import Source


def inherited_settings(
    settings: Settings, size: Size, record: dict[str, Any], name: str, profile: Profile
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Where `settings` leave them open, the size, the focus and the prompts are the earlier video's.

    Each note comes with the field that it is about.
    """
    recorded = record.get("settings", {})
    framing = _framing(settings, _even(size), recorded)
    inherited = {key: value for key, value in framing.items() if not getattr(settings, key)}
    notes = [("continue_from", note) for note in model_change_notes(record.get("model", {}), profile, name)]
    if settings.prompt == DEFAULT_PROMPT:  # a new prompt replaces them all
        inherited |= _prompts(settings, recorded, name, profile)
    elif (
        recorded.get("prompt_sha256") == text_hash(settings.prompt)
        and "prompt_at_sha256" in recorded
        and not settings.prompt_at
    ):
        notes.append(("prompt_at", f"{name} had timed prompts too, which the result lacks unless they are given."))
    if recorded.get("subtitles") and not settings.subtitles:
        notes.append(("continue_from", f"{name} had subtitles, which the result lacks unless they are asked for."))
    return inherited, notes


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


def count_kept_frames(earlier: Source, name: str, settings: ResolvedSettings) -> int:
    length = round((earlier.seconds or 0) * FPS)
    kept = length if settings.at is None else round(settings.at * FPS)
    if settings.region == "frame" and (size := settings.video_size) != _even(earlier.size):
        raise InputError(f"{name} is {earlier.size}, and cannot be continued at {size}.", "continue_from")
    if kept > length:
        raise InputError(f"at ({settings.at:g} s) is past the end of {name}, at {length / FPS:g} s.")
    if kept < settings.motion_frames:
        raise InputError(f"At least {settings.motion_frames / FPS:g} s of {name} must be kept, as the motion frames.")
    return kept


def _even(size: Size) -> Size:
    return Size(size.width // 2 * 2, size.height // 2 * 2)
