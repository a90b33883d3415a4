"""The picture and the recording that a restore calibrates on, and makes its proof from."""

import hashlib
import io
import os
import urllib.request
import wave
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from bootstrap.restore.step import StepContext
from warmtalk.config.settings import SAMPLE_RATE
from warmtalk.system.private import make_private
from warmtalk.weights.derived.calibration import DRAWN, FETCHED, PICTURE, SPEECH, read_report
from warmtalk.weights.derived.folder import DerivedFolder

FORMAT = 1
NAME = "name.txt"

# InfiniteTalk's own example, under Apache-2.0.
PUBLISHED = (
    "https://raw.githubusercontent.com/MeiGen-AI/InfiniteTalk/0107cd96421b3b1bef7728bde14447dbff7b2db2/examples/single"
)
FILES = {
    PICTURE: ("ref_image.png", "5a47d458721c4a7419d3c8ef9a5c3d89cf161ab31de9451b9bb4f321a37bc705"),
    SPEECH: ("1.wav", "ba2733897f561f747e6508734bff4eeee29d0a73638e5c39c0c0b806701d4e8b"),
}
MAX_BYTES = 2**23


class Sample(NamedTuple):
    name: str
    picture: bytes
    speech: bytes

    @classmethod
    def read(cls, name: str, folder: Path) -> "Sample":
        return cls(name, (folder / PICTURE).read_bytes(), (folder / SPEECH).read_bytes())

    def write(self, folder: Path) -> None:
        """A user's own sample makes the folder private."""
        (folder / PICTURE).write_bytes(self.picture)
        (folder / SPEECH).write_bytes(self.speech)
        if self.name not in (FETCHED, DRAWN):
            make_private(folder)


def choose_sample(context: StepContext) -> Sample:
    """The one that the user names now or named last; else InfiniteTalk's; else a drawn one."""
    profile, own = context.profile, _own_folder(context)
    if named := context.calibrate_with:
        from warmtalk.request.inputs import read_inputs

        read_inputs(*named, profile=profile)
        _save_own(context, Sample(" and ".join(path.name for path in named), *(path.read_bytes() for path in named)))
    preserve_own_sample(context)
    if not (why := own.why_stale()):
        return Sample.read(os.fsdecode((own.path / NAME).read_bytes()), own.path)
    if own.path.exists():
        context.warn(f"The copy of your sample cannot be used ({why}): name it again with --calibrate-with.")
    if not (profile.tiny or profile.stand_in):
        try:
            return Sample(FETCHED, *(_published(name, profile.paths.calibration) for name in FILES))
        except (OSError, HTTPException) as error:
            context.warn(
                f"InfiniteTalk's sample could not be fetched ({error}), so a drawn one is used. "
                "A real face and voice are a better test: name them with --calibrate-with IMAGE AUDIO."
            )
    return Sample(DRAWN, _draw_face(), _synthesise_speech())


def preserve_own_sample(context: StepContext) -> None:
    """Call this before calibration/ is replaced, since that may have the only copy of a user's sample."""
    profile = context.profile
    if profile.paths.calibration_sample.exists():
        return
    try:
        sample = Sample.read(read_report(profile)["sample"], profile.paths.calibration)
    except (FileNotFoundError, ValueError, KeyError):
        return
    if sample.name not in (FETCHED, DRAWN):
        _save_own(context, sample)


def _own_folder(context: StepContext) -> DerivedFolder:
    """A copy of the user's own sample, which outlives the calibrations that are made on it."""
    return DerivedFolder(context.workspace_state, context.profile.paths.calibration_sample, FORMAT, {})


def _save_own(context: StepContext, sample: Sample) -> None:
    with _own_folder(context).building() as folder:
        sample.write(folder)
        (folder / NAME).write_bytes(os.fsencode(sample.name))


def _published(name: str, earlier: Path) -> bytes:
    """One file of InfiniteTalk's sample: the earlier calibration's copy, or else a download."""
    remote, sha256 = FILES[name]
    content = (earlier / name).read_bytes() if (earlier / name).is_file() else b""
    if hashlib.sha256(content).hexdigest() != sha256:
        with urllib.request.urlopen(f"{PUBLISHED}/{remote}", timeout=20) as response:
            content = response.read(MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError(f"{remote} came with the wrong hash")
    return content


def _draw_face() -> bytes:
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
    picture.filter(ImageFilter.GaussianBlur(1.5)).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _synthesise_speech() -> bytes:
    """Four seconds of something like speech: a gliding pitch under a moving formant, four syllables a second."""
    import numpy as np

    t = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
    pitch, formant = 140 + 25 * np.sin(2.1 * t), 900 + 550 * np.sin(9 * t)
    harmonic = np.arange(1, 25)[:, None]
    strength = np.exp(-(((harmonic * pitch - formant) / 400) ** 2)) + 0.5 / harmonic
    voice = (strength * np.sin(harmonic * 2 * np.pi * pitch.cumsum() / SAMPLE_RATE)).sum(0) * np.sin(4 * np.pi * t) ** 2
    with wave.open(wav := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((voice / np.abs(voice).max() * 2**14).astype("<i2").tobytes())
    return wav.getvalue()
