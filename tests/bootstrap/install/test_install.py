"""The committed project, installed afresh in each way that the manual gives. Each may take 8 GB."""

import json
import os
import shutil
import subprocess
import sys
import time

import av
import pytest

from bootstrap.install.environment import Environment
from bootstrap.install.pins import ROOT, as_requirements, locked_pins

pytestmark = pytest.mark.install

INPUTS = (ROOT / "tests/data/reference/inputs/portrait.png", ROOT / "tests/data/reference/inputs/speech_37.wav")
BARE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


@pytest.fixture
def run(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=BARE, check=True, stdout=subprocess.PIPE, text=True).stdout

    yield run
    shutil.rmtree(tmp_path)


def statuses(printed):
    return {step["name"]: step["status"] for step in json.loads(printed)["steps"]}


def test_a_fresh_clone_needs_only_python(run, tmp_path):
    run("git", "clone", "--quiet", ROOT, ".")
    restore = (os.path.realpath(sys.executable), "-S", "-m", "bootstrap", "restore", "--tiny", "--json")
    assert statuses(run(*restore))["weights"] == "done"
    started = time.monotonic()
    assert set(statuses(run(*restore)).values()) <= {"ok", "skipped"}
    assert time.monotonic() - started < 5
    assert not (tmp_path / ".venv/bin/pytest").exists()
    assert run("git", "status", "--short") == ""
    run(".venv/bin/warmtalk", "generate", "--tiny", INPUTS[0], "--text", "Good morning.", "-o", "spoken.mp4")
    with av.open(tmp_path / "spoken.mp4") as video:
        assert max(abs(frame.to_ndarray()).max() for frame in video.decode(audio=0)) > 0.1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_outside_the_checkout(run, tmp_path, source):
    uv, package = (Environment(ROOT).uv(), "--no-python-downloads"), f"git+file://{ROOT}"
    if source == "wheel":
        run(*uv, "build", "--wheel", "--python", sys.executable, "--out-dir", ".", ROOT)
        (package,) = tmp_path.glob("*.whl")
    (tmp_path / "pins.txt").write_text(as_requirements(locked_pins(ROOT, "base")))
    run(*uv, "venv", "--python", sys.executable, "env")
    run(*uv, "pip", "install", "--quiet", "--python", "env/bin/python", "--constraints", "pins.txt", package)

    run("env/bin/warmtalk", "generate", "--tiny", *INPUTS, "-o", "talk.mp4")
    with av.open(tmp_path / "talk.mp4") as video:
        assert len(list(video.decode(video=0))) == 37
    restored = statuses(run("env/bin/warmtalk", "restore", "--tiny", "--json"))
    assert (restored["stack"], restored["weights"]) == ("skipped", "done")
