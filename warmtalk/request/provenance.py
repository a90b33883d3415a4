"""What a video records of how it was made, so that it can be made again, or need not be."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warmtalk.config.settings import Settings, format_settings
from warmtalk.media.read.earlier_video import PROVENANCE_FORMAT, read_provenance, recorded_files
from warmtalk.media.read.kept_speech import SPEECH_LEVELS, speech_levels
from warmtalk.request.inputs import Inputs
from warmtalk.request.model_record import ModelRecord, is_same_model
from warmtalk.request.prompts import hash_words, text_hash
from warmtalk.request.request import Request, spoken_roles
from warmtalk.speech import Voice
from warmtalk.system.digests import cached_sha256, sha256_of


def input_hashes(request: Request, voice: Voice, sha256: Callable[[Path], str] = sha256_of) -> dict[str, str]:
    """By role, and the same before and after the text is spoken."""
    hashes = {role: sha256(path) for role, path in request.files.items() if path.is_file()}
    if not request.text:
        return hashes
    voices = voice.choose(request.settings.voice, request.text)
    voice_files = [cached_sha256(Path(each.voice)) for each in voices if each.voice and not each.url]
    if any(voice_files):  # an .onnx file may be replaced under its name
        hashes["voice"] = " ".join(filter(None, voice_files))
    # A text and its voices stand for the recordings made of them, which need not come out the same twice.
    described = json.dumps([request.text, [(Path(each.voice or "").name, each.model) for each in voices]])
    files = {role: digest for role, digest in hashes.items() if role not in spoken_roles(request.text)}
    return files | {"text": text_hash(described)}


def provenance(inputs: Inputs, model: ModelRecord) -> dict[str, Any]:
    # A video's own sound shows what its lips say, unless a soundtrack has taken its place, or music covers it.
    is_covered = inputs.inherited or inputs.hashes.keys() & {"soundtrack", "music"}
    levels = {SPEECH_LEVELS: speech_levels(inputs.waveforms)} if is_covered else {}
    return {
        "format": PROVENANCE_FORMAT,
        "settings": hash_words({name: value for name, value in asdict(inputs.settings).items() if value is not None}),
        "requested": hash_words(format_settings(inputs.requested or inputs.settings)),
        "model": dict(model),
        "inputs": dict(inputs.hashes),
        **({"inherited": dict(inputs.inherited)} if inputs.inherited else {}),
        **levels,
        **_first_requested(inputs),
    }


def was_made_from(video: Path, hashes: Mapping[str, str], requested: Settings, model: ModelRecord) -> bool:
    """Whether its record says that it is this request's video, or a retake of that. The file may still be damaged."""
    if not (record := read_provenance(video)):
        return False
    inputs: dict[str, str] = record["inputs"] if "continue_from" in hashes else recorded_files(record)
    settings = record["requested"]
    if "voice" not in hashes:  # only the machine that speaks a text can hash its voice's file
        inputs.pop("voice", None)
    if "continue_from" in inputs and "continue_from" not in hashes:
        del inputs["continue_from"]
        settings = record.get("first_requested")
    return (
        inputs == hashes
        and isinstance(settings, dict)
        and hash_words(settings) == hash_words(format_settings(requested))
        and is_same_model(record["model"], model)
    )


def is_retake(video: Path) -> bool:
    return "continue_from" in read_provenance(video).get("inputs", {})


def _first_requested(inputs: Inputs) -> dict[str, Any]:
    """A retake records what was asked of the video that it descends from, so that a batch takes it for that one."""
    earlier = read_provenance(inputs.continue_from) if inputs.continue_from else {}
    requested = earlier.get("first_requested", earlier.get("requested"))
    return {"first_requested": hash_words(requested)} if isinstance(requested, dict) else {}
