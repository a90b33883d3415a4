"""The profile's `files:`: a part of the model that is read from a file of the user's own."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from warmtalk.config.options import Validated, option

FOUND_FORMAT = 1  # of the record of what a restore found

_file = partial(option, None, when_unset="found in the weights folder, or fetched")


@dataclass(frozen=True, kw_only=True)
class WeightFiles(Validated):
    dit: Path | None = _file("The DiT.")
    adapter: Path | None = _file("The audio adapter for one speaker.")
    two_speaker_adapter: Path | None = _file("The audio adapter for two speakers.")
    text_encoder: Path | None = _file("umT5.")
    image_encoder: Path | None = _file("CLIP.")
    vae: Path | None = _file("The VAE.")
    audio_encoder: Path | None = _file("wav2vec2.")

    @property
    def named(self) -> dict[str, Path]:
        """By part, as absolute paths."""
        return {part: Path(os.path.expanduser(path)).absolute() for part, path in vars(self).items() if path}  # noqa: PTH111


NO_FILES = WeightFiles()
