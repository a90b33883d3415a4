"""75 files of the kinds that people bring, all made from one drawn picture and one synthetic voice.

expected.json says of each whether it equals the clean file, is merely accepted, or is refused.
"""

import json
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import warmtalk
from app.cli import main
from tests.support.media_samples import VALUES, difference, likeness
from warmtalk import Job, Profile, Settings, read_job

CASES = VALUES.with_name("real_world_inputs")
EXPECTED = json.loads((CASES / "expected.json").read_text(encoding="utf-8"))
REFUSED = [name for name, case in EXPECTED.items() if case["expect"].startswith("refused")]
AS_CLEAN = Settings(size="240x320")
QUICK = Settings(size="16x16", steps=1, window=101, motion_frames=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(CASES / "files.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("inputs"), filter="data")
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def pair(name):
    return ("clean.png", name) if EXPECTED[name]["role"] == "audio" else (name, "clean.wav")


def read(name, settings):
    job = read_job(name, settings) if EXPECTED[name]["role"] == "job" else Job(*map(Path, pair(name)), settings)
    return job.read(Profile(tiny=True))


def square(pixels):
    """The left edge of the white square that moves across a video."""
    return np.argmax((pixels.min(axis=2) > 225).sum(axis=0) >= 8)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in REFUSED])
def test_accepted(name, tiny_pipeline, tmp_path):
    case, inputs = EXPECTED[name], read(name, AS_CLEAN)
    assert abs(inputs.frames - case["frames"]) <= case["slack"]
    if case["expect"] == "same as clean":
        assert abs(likeness(inputs.waveforms[0], read("clean.wav", AS_CLEAN).waveforms[0])) >= 0.95
        for frame in range(100 if case["role"] == "video" else 1):
            assert difference(inputs.picture(frame), Image.open("clean.png").convert("RGB")) <= 6
            assert case["role"] != "video" or abs(square(inputs.picture(frame)) - 2 * frame) <= 4

    warmtalk.generate(tiny_pipeline(), read(name, QUICK), tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as container:
        assert container.streams.video[0].frames == inputs.frames and container.streams.audio


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("warmtalk.load", None)
    given = ["--job", name] if EXPECTED[name]["role"] == "job" else pair(name)
    assert main.run(["generate", *given, "--tiny", "-o", str(tmp_path / "out.mp4")]) == 2
    said = capsys.readouterr().err
    assert name in said and any(word.lower() in said.lower() for word in EXPECTED[name]["words"])
    assert not any(tmp_path.iterdir())
