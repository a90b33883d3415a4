"""Which folders of a workspace hold a user's prompts, faces and voices, and keeping those from other users."""

import json
from pathlib import Path

from warmtalk.config.models import MODELS
from warmtalk.config.workspace import Workspace
from warmtalk.system.private import make_private
from warmtalk.weights.derived.calibration import DRAWN, FETCHED, REPORT


def private_folders(home: Path) -> list[Path]:
    """The rest, such as the weights, follows the umask, so that users of one machine can share it."""
    folders = [Workspace(home).jobs, Workspace(home).calibration_sample]
    for paths in (Workspace(home, model) for model in MODELS):
        if not _has_public_sample(paths.calibration):  # both folders have videos of the sample
            folders += [paths.calibration, paths.proof]
    return folders


def protect_workspace(home: Path) -> list[str]:
    """Make those folders private, whoever made them. Returns a warning for each that stays open."""
    return [
        f"Other users of this machine can read {folder}: it is not yours, or its volume ignores permissions."
        for folder in private_folders(home)
        if not make_private(folder)
    ]


def _has_public_sample(calibration: Path) -> bool:
    try:
        return json.loads((calibration / REPORT).read_bytes())["sample"] in (FETCHED, DRAWN)
    except (OSError, ValueError, LookupError, TypeError):
        return False
