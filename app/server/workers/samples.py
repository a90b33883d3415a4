"""Synthetic input files, for running a job's code path once before a user does."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image

from warmtalk.config.geometry import Size
from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME


def write_sample(folder: Path, size: Size, frames: int) -> dict[str, Path]:
    """Each file is named after its role."""
    files = {role: folder / role for role in ("source", "audio")}
    Image.radial_gradient("L").resize(size).convert("RGB").save(files["source"], "PNG", compress_level=1)
    with wave.open(str(files["audio"]), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes((3000 * np.sin(np.arange(frames * SAMPLES_PER_FRAME) / 10)).astype("int16").tobytes())
    return files
