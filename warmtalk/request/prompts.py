"""A user's words stay out of the video, which records their hashes. A retake finds the prompts in the workspace.

Each is a private file that is named by its hash: in `prompts/`, or in the folder of the job that used it, so that
deleting a job deletes its prompts.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from warmtalk.config.settings import DEFAULT_PROMPT, FORM_OPTIONS, Settings, format_settings
from warmtalk.config.workspace import Workspace
from warmtalk.system.atomic import AtomicFile

INHERITED = ("prompt", "prompt_at")  # by a retake

# Every setting of free text, so that a new one is private too. The others have choices, or a format that is checked.
_WORDS = {"prompt_at", *(name for name, each in FORM_OPTIONS.items() if each.value_type is str and not each.check)}


def hash_words(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `prompt_sha256` in place of `prompt`, and so on. Timed prompts are hashed as one text, a line for each."""
    hashed = {name: value for name, value in settings.items() if name not in _WORDS}
    for name, words in settings.items():
        if name in _WORDS and words:
            hashed[f"{name}_sha256"] = text_hash("\n".join(words) if isinstance(words, list | tuple) else str(words))
    return hashed


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def store_prompts(settings: Settings, folder: Path) -> None:
    for name, text in format_settings(settings).items():
        if name in INHERITED and _read(path := folder / f"prompt-{text_hash(text)}") is None:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with AtomicFile(path, private=True) as partial:
                partial.write_bytes(text.encode(errors="replace"))


def find_prompt(sha256: object, workspace: Workspace) -> str | None:
    """The text with this hash, if the workspace has it."""
    if sha256 == text_hash(DEFAULT_PROMPT):
        return DEFAULT_PROMPT
    if not re.fullmatch("[0-9a-f]{64}", str(sha256)):
        return None
    folders = chain([workspace.prompts], workspace.jobs.glob("*"))
    return next((text for folder in folders if (text := _read(folder / f"prompt-{sha256}")) is not None), None)


def _read(path: Path) -> str | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, UnicodeError):
        if path.name == f"prompt-{text_hash(text := path.read_bytes().decode())}":
            return text
    return None
