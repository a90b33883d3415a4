"""The picture and the recording that a restore calibrates on, and makes its proof from."""

import hashlib
import os
import shutil
import urllib.request
import wave
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path

from bootstrap.restore.derived import Derived
from bootstrap.restore.step import StepContext
from warmtalk.config.settings import SAMPLE_RATE

FORMAT = 1
PICTURE, SPEECH = "sample-picture", "sample-speech"  # read by content, so they need no extension
NAME = "name.txt"
FETCHED, DRAWN = "InfiniteTalk's sample", "the built-in drawn sample"

# InfiniteTalk's own example, under Apache-2.0.
PUBLISHED = (
    "https://raw.githubusercontent.com/MeiGen-AI/InfiniteTalk/0107cd96421b3b1bef7728bde14447dbff7b2db2/examples/single"
)
FILES = {
    PICTURE: ("ref_image.png", "5a47d458721c4a7419d3c8ef9a5c3d89cf161ab31de9451b9bb4f321a37bc705"),
    SPEECH: ("1.wav", "ba2733897f561f747e6508734bff4eeee29d0a73638e5c39c0c0b806701d4e8b"),
}
LARGEST = 2**23  # bytes


def kept(context: StepContext) -> Derived:
    """A copy of the user's own sample, which outlives the calibrations that are made on it."""
    return Derived(context, context.profile.paths.calibration_sample, FORMAT, {})


def keep(context: StepContext, files: Iterable[Path], name: str) -> None:
    contents = [path.read_bytes() for path in files]  # they may lie in the folder that is about to be replaced
    with kept(context).building() as folder:
        for file, content in zip((*FILES, NAME), (*contents, os.fsencode(name)), strict=True):
            (folder / file).write_bytes(content)


def place_sample(context: StepContext, folder: Path) -> str:
    """Put the sample's two files in `folder`, and say which sample it is."""
    own = kept(context)
    if not (why := own.why_stale()):
        for name in FILES:
            shutil.copyfile(own.folder / name, folder / name)
        return os.fsdecode((own.folder / NAME).read_bytes())
    if own.folder.exists():
        context.warn(f"The copy of your sample cannot be used ({why}): name it again with --calibrate-with.")
    if not (context.profile.tiny or context.profile.stand_in):
        try:
            _fetch(folder)
        except (OSError, HTTPException) as error:
            context.warn(
                f"InfiniteTalk's sample could not be fetched ({error}), so a drawn one is used. "
                "A real face and voice are a better test: name them with --calibrate-with IMAGE AUDIO."
            )
        else:
            return FETCHED
    _draw_face(folder / PICTURE)
    _hum_syllables(folder / SPEECH)
    return DRAWN


def _fetch(folder: Path) -> None:
    for name, (published, sha256) in FILES.items():
        with urllib.request.urlopen(f"{PUBLISHED}/{published}", timeout=20) as response:
            content = response.read(LARGEST)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise OSError(f"{published} came with the wrong hash")
        (folder / name).write_bytes(content)


def _draw_face(path: Path) -> None:
    from PIL import Image, ImageDraw, ImageFilter, ImageOps

    picture = ImageOps.colorize(Image.linear_gradient("L"), "#c9d6e3", "#6c7f94").resize((832, 448))
    draw = ImageDraw.Draw(picture)
    for box, colour in (
        ((236, 330, 596, 620), "#35506b"),  # shoulders
        ((306, 40, 526, 280), "#3b2a20"),  # hair
        ((326, 80, 506, 330), "#dfae8c"),  # face
        ((365, 175, 395, 193), "#2a211c"),  # eyes
        ((437, 175, 467, 193), "#2a211c"),
        ((384, 260, 448, 282), "#a34a4a"),  # mouth
    ):
        draw.ellipse(box, colour)
    picture.filter(ImageFilter.GaussianBlur(1.5)).save(path, "PNG")


def _hum_syllables(path: Path) -> None:
    """Four seconds of something like speech: a gliding pitch under a moving formant, four syllables a second."""
    import numpy as np

    t = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
    pitch, formant = 140 + 25 * np.sin(2.1 * t), 900 + 550 * np.sin(9 * t)
    harmonic = np.arange(1, 25)[:, None]
    strength = np.exp(-(((harmonic * pitch - formant) / 400) ** 2)) + 0.5 / harmonic
    voice = (strength * np.sin(harmonic * 2 * np.pi * pitch.cumsum() / SAMPLE_RATE)).sum(0) * np.sin(4 * np.pi * t) ** 2
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((voice / np.abs(voice).max() * 2**14).astype("<i2").tobytes())
