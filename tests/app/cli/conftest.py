import json
import logging
import os
from pathlib import Path

import pytest

from app.cli import main
from app.cli.terminal import Announcer
from tests.support.cli import JOB
from tests.support.media_samples import picture, voice, write_audio
from warmtalk.request.model_record import model_record


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with a picture, 0.6 s of speech and a job."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WARMTALK_")]:
        monkeypatch.delenv(name)
    picture().save("face.png")
    write_audio("speech.wav", voice(0.6))
    Path("job.json").write_text(json.dumps(JOB))
    return tmp_path


@pytest.fixture
def generate(home, capsys, monkeypatch):
    """`generate(*arguments)`: the exit status, and the lines that the user saw."""
    for package in ("warmtalk", "app"):
        monkeypatch.setattr(logging.getLogger(package), "handlers", [Announcer()])

    def run(*arguments):
        capsys.readouterr()  # what a fixture said as it loaded
        status = main.run(["generate", *arguments])
        shown = capsys.readouterr()
        assert not shown.out
        return status, shown.err.splitlines()

    return run


@pytest.fixture
def loads(monkeypatch, tiny_pipeline):
    """The profiles that were loaded. They share one real pipeline, to save the loading time."""
    profiles, pipeline = [], tiny_pipeline()

    def load(profile, **_):
        profiles.append(profile)
        monkeypatch.setattr(pipeline, "model_record", model_record(profile))
        return pipeline

    monkeypatch.setattr("warmtalk.load", load)
    return profiles
