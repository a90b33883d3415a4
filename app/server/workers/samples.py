"""Made-up input files, to take a job's path once before a user does."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image

from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME, Size


def write_sample(folder: Path, size: Size, frames: int) -> dict[str, Path]:
    files = {"source": folder / "sample.png", "audio": folder / "sample.wav"}
    Image.radial_gradient("L").resize(size).convert("RGB").save(files["source"], compress_level=1)
    with wave.open(str(files["audio"]), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes((3000 * np.sin(np.arange(frames * SAMPLES_PER_FRAME) / 10)).astype("int16").tobytes())
    return files
