"""One job, and upstream InfiniteTalk's JSON file for one."""

import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from warmtalk.config.geometry import Box, Size
from warmtalk.config.limits import DEFAULT_LIMITS
from warmtalk.config.profile import Profile, expand_home
from warmtalk.config.script import dialogue_turns
from warmtalk.config.settings import FORM_OPTIONS, Settings, Speaking, override_settings
from warmtalk.errors import InputError
from warmtalk.media.read.files import check_file, unreadable_error
from warmtalk.media.read.source import read_source
from warmtalk.request.cells import unquoted
from warmtalk.request.files import FILES, SILENCE, StrPath, given_files
from warmtalk.request.inputs import Inputs, read_request
from warmtalk.request.request import Request
from warmtalk.request.script import read_script, refuse_file_name
from warmtalk.system.text import decode_text

log = logging.getLogger(__name__)

_UPSTREAM_ROLES = ("source", "audio", "second_audio")  # any other file goes by its role
_SPEAKING: dict[str, Speaking] = {"para": "together", "add": "in-turn"}
_MAX_BYTES = 10**6
_BACKSLASH_ADVICE = "; write each \\ in a path as / or \\\\"


@dataclass(frozen=True)
class Job:
    """A request as Python's users see it, with a field for each of the usual files."""

    source: Path
    audio: Path | None  # None until `text` has been spoken
    settings: Settings = field(default_factory=Settings)
    second_audio: Path | None = None
    text: str | None = None
    soundtrack: Path | None = None
    continue_from: Path | None = None
    other_files: Mapping[str, Path] = field(default_factory=dict, hash=False)  # by role

    def read(self, profile: Profile | None = None) -> Inputs:
        """As `read_inputs`."""
        if self.audio is None:
            raise InputError("The job has a text and no recording: speak it first, and set the job's audio.")
        files = given_files({role: getattr(self, role, self.other_files.get(role)) for role in FILES})
        return read_request(Request(files, self.text or "", self.settings, spoken=True), profile or Profile())


def read_job(file: StrPath, settings: Settings | None = None, profile: Profile | None = None) -> Job:
    """Read one of upstream's `--input_json` files. Its values override those in `settings`. Raises `InputError`."""
    request = read_job_file(Path(file), settings or Settings(), profile or Profile())
    files = dict(request.files)
    named: dict[str, Any] = {role: files.pop(role, None) for role in FILES if role in Job.__dataclass_fields__}
    return Job(**named, settings=request.settings, text=request.text or None, other_files=files)


def read_job_file(path: Path, settings: Settings, profile: Profile) -> Request:
    content = _read_json(path)
    try:
        return _parse_job(content, path, settings, profile)
    except InputError as error:
        raise InputError(f"In {path.name}, {error}", error.field) from error


def _read_json(path: Path) -> dict[str, Any]:
    name = path.name or str(path)
    check_file(path, name, DEFAULT_LIMITS)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{name} is too large to be a job, which is a few lines of JSON.")

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                log.warning("In %s, %r is given %d times, and only the last is used.", name, key, count)
        return dict(pairs)

    try:
        content = json.loads(decode_text(path.read_bytes(), name), strict=False, object_pairs_hook=to_dict)
    except OSError as error:
        raise unreadable_error(name, error) from error
    except InputError as error:
        raise InputError(f"In {name}, {error}") from error
    except json.JSONDecodeError as error:
        advice = _BACKSLASH_ADVICE if "escape" in error.msg else ""
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno} ({cause}){advice}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not a job: a number is too long, or the nesting is too deep.") from error
    if not isinstance(content, dict):
        raise InputError(f"{name} must hold one JSON object, with prompt, cond_video and cond_audio.")
    return content


def _parse_job(content: dict[str, Any], path: Path, settings: Settings, profile: Profile) -> Request:
    content = {key: value for key, value in content.items() if value is not None}
    prompt = content.get("prompt", settings.prompt)
    if not isinstance(prompt, str):
        raise InputError("prompt must be text.")
    if not isinstance(nested := content.pop("settings", {}), dict):
        raise InputError('settings must be like {"seed": 7}.')
    own = {key: content.pop(key) for key in FORM_OPTIONS if key in content and key != "prompt"}
    settings = override_settings(replace(settings, prompt=prompt or settings.prompt), nested | own)
    further = [role for role in FILES if role in content and role not in _UPSTREAM_ROLES]
    files = {role: find_file(role, content.pop(role), path.parent) for role in further}
    files["source"] = find_file("cond_video", content.get("cond_video", content.get("cond_image")), path.parent)
    text = "" if content.get("cond_audio") else _parse_text(content.get("tts_audio"), path.name)
    refuse_file_name(text, path.parent, Path())
    script = None
    if "script" in content:
        if text or content.get("cond_audio"):
            raise InputError("script takes the place of cond_audio and tts_audio: give only one of them.", "script")
        text = read_script(script := find_file("script", content.pop("script"), path.parent))
    if not text:
        files |= _parse_recordings(content.get("cond_audio"), path.parent)

    two_voices = Request(files, text, settings).has_two_voices
    used = ["prompt", "cond_video", "cond_image", "cond_audio"]
    if text:
        used.append("tts_audio")
    if two_voices:
        used += ["audio_type", "bbox"]
    if unused := [key for key in content if key not in used]:
        log.warning("In %s, nothing uses %s.", path.name, " or ".join(map(repr, unused)))
    if two_voices and "audio_type" in content:
        if (kind := str(content["audio_type"]).strip().lower()) not in _SPEAKING:
            raise InputError(f'audio_type must be "para" (together) or "add" (in turn), not {kind!r}.')
        if "second_audio" in files:  # a dialogue, and the channels of one recording, set their own timing
            settings = replace(settings, speaking=_SPEAKING[kind])
    if SILENCE in files.values():
        if settings.speaking == "in-turn":
            log.warning("In %s, the silent speaker takes no turn: the video is as long as the recording.", path.name)
        settings = replace(settings, speaking="together")
    if two_voices and "bbox" in content:
        boxes = _parse_boxes(content["bbox"], read_source(files["source"], profile.limits).size, path.name)
        settings = replace(settings, boxes=";".join(",".join(map(str, box)) for box in boxes))
    return Request(given_files(files), text, settings, script=script)


def _parse_text(tts_audio: object, name: str) -> str:
    if tts_audio is None:
        return ""
    if not isinstance(tts_audio, dict) or not isinstance(text := tts_audio.get("text"), str) or not text.strip():
        raise InputError('tts_audio must be like {"text": "Good morning."}.')
    if tts_audio.get("human2_voice") and not dialogue_turns(text):
        raise InputError("tts_audio has two speakers, so its text must mark their turns, as in (s1) Hello. (s2) Hi.")
    for key in filter(tts_audio.get, ("human1_voice", "human2_voice")):
        log.warning("In %s, %s is not used: the setting voice chooses among the profile's voices.", name, key)
    return text


def _parse_recordings(cond_audio: object, folder: Path) -> dict[str, Path]:
    if not isinstance(cond_audio, dict) or cond_audio.keys() not in ({"person1"}, {"person1", "person2"}):
        raise InputError('cond_audio must be like {"person1": "speech.wav"}, with "person2" for a second speaker.')
    found = [
        SILENCE if value in ("None", None) else find_file(person, value, folder)
        for person, value in sorted(cond_audio.items())
    ]
    if set(found) == {SILENCE}:
        raise InputError("cond_audio names no recording.")
    return dict(zip(("audio", "second_audio"), found, strict=False))


def find_file(key: str, value: object, folder: Path) -> Path:
    """Beside the job first, and then in the working folder, which is where upstream looks."""
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{key} is missing." if value is None else f"{key} must be the path of a file.")
    plain = unquoted(value.strip()).replace("\\", "/").replace("\0", "\ufffd")
    plain = unquote(plain.removeprefix("file://")) if plain.startswith("file:///") else str(expand_home(plain))
    spellings = value, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)  # macOS's
    for path in (base / spelling for base in (folder, Path()) for spelling in spellings):
        if os.path.exists(path):  # noqa: PTH110  (pathlib's raises on a name that is too long)
            return path
    advice = "" if value.isprintable() else _BACKSLASH_ADVICE
    raise InputError(f"{key} is {value!r}, which exists neither beside the job nor in the working folder{advice}.")


def _parse_boxes(value: object, picture: Size, name: str) -> list[Box]:
    """Upstream takes the boxes in the order written, each as [top, left, bottom, right], and cuts them to fit."""
    given = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(given, list) or len(given) != 2 or not all(map(_is_box, given)):
        raise InputError("bbox must hold two boxes, each [top, left, bottom, right] in pixels.")
    if isinstance(value, dict) and list(value) == ["person2", "person1"]:
        log.warning("In %s, the box named person2 goes to person1: boxes count by their order, as upstream.", name)
    boxes = []
    for box in given:
        top, left, bottom, right = map(int, box)
        boxes.append(fitted := Box(max(left, 0), max(top, 0), min(right, picture.width), min(bottom, picture.height)))
        if fitted.left >= fitted.right or fitted.top >= fitted.bottom:
            raise InputError(
                f"the box {box}, read as [top, left, bottom, right], covers none of the {picture} picture."
            )
        if fitted != (left, top, right, bottom):
            log.warning("In %s, the box %s ([top, left, bottom, right]) is cut to the %s picture.", name, box, picture)
    return boxes


def _is_box(box: object) -> bool:
    return isinstance(box, list) and len(box) == 4 and all(type(x) in (int, float) and abs(x) < 1e6 for x in box)
