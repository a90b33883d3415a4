"""`warmtalk restore`, `warmtalk doctor` and `python3 -m bootstrap`, as a user runs them."""

import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from rich.console import Console

from app.cli.restore import shown
from bootstrap.install.pins import ROOT
from bootstrap.restore.runner import STEPS
from bootstrap.restore.step import StepProgress, StepState
from tests.support.restore import fake_nvidia_smi


def python(*arguments, cwd=ROOT, **variables):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


def test_check_prints_json_exits_1_and_neither_writes_nor_imports_torch(tmp_path):
    flags = ("--tiny", "--check", "--json", "--workspace", tmp_path / "workspace")
    answer = python("-X", "importtime", "-m", "app", "restore", *flags)
    steps = {step["name"]: step["status"] for step in json.loads(answer.stdout)["steps"]}
    assert (answer.returncode, tuple(steps), steps["host"], steps["weights"]) == (1, STEPS, "ok", "needed")
    assert "torch" not in {line.rpartition("|")[2].strip() for line in answer.stderr.splitlines()}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "said"), [(["--only", "wieghts"], "wieghts"), (["--calibrate-with", "no.png", "no.wav"], "no.png")]
)
def test_bad_input_exits_2_with_one_sentence(tmp_path, flags, said):
    answer = python("-m", "app", "restore", "--tiny", "--workspace", tmp_path, *flags)
    assert (answer.returncode, said in answer.stderr, answer.stderr.count("\n")) == (2, True, 1)


def test_doctor_fits_a_screen_and_keeps_secrets(tmp_path):
    secrets = {"HF_TOKEN": "hunter2", "WARMTALK_TOKEN": "hunter2", "HF_ENDPOINT": "http://me:hunter2@127.0.0.1"}
    answer = python("-m", "app", "doctor", "--workspace", tmp_path, **secrets)
    rows = {line.split()[0]: line for line in answer.stdout.splitlines()}
    assert (answer.returncode, "CUDA" in rows["torch"], set(STEPS) <= set(rows)) == (0, True, True)
    assert "hunter2" not in answer.stdout + answer.stderr
    assert len(answer.stdout.splitlines()) <= 45
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_on_a_terminal_and_in_a_log(monkeypatch, terminal):
    monkeypatch.setattr("app.cli.restore.LOG_EVERY", 0)
    console = Console(file=io.StringIO(), force_terminal=terminal, force_interactive=terminal, width=120)
    with shown(console) as show:
        show(StepState("weights", "running", "checking"))
        show(StepProgress("weights", "vae[1].pth", 10**9, 4 * 10**9, "bytes"))
        show(StepState("weights", "done", "17 files"))
    assert all(text in console.file.getvalue() for text in ("vae[1].pth", "1.0 GB of 4.0 GB", "17 files"))


@pytest.mark.parametrize(("arguments", "said"), [(["up"], "add --tiny"), (["install", "gpu"], "'gpu' is not one")])
def test_the_launcher_needs_no_package_and_refuses_before_it_installs(tmp_path, monkeypatch, arguments, said):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, "No devices were found", 6)
    shutil.copytree(ROOT / "bootstrap", tmp_path / "bootstrap")
    shutil.copy(ROOT / "pip-freeze.txt", tmp_path)
    (tmp_path / "full.yaml").write_text("# not tiny\nbackend: fp8\n")
    answer = python("-S", "-E", "-m", "bootstrap", *arguments, cwd=tmp_path, WARMTALK_PROFILE="full.yaml")
    assert (answer.returncode, said in answer.stderr, (tmp_path / ".venv").exists()) == (1, True, False)


def test_an_unsupported_python_is_told_so():
    pretend = "import runpy, sys; sys.version_info = (3, 10, 0); runpy.run_path('bootstrap/__main__.py')"
    answer = python("-c", pretend, PATH="")
    assert (answer.returncode, "needs Python 3.11 or 3.12, and this is 3.10" in answer.stderr) == (1, True)
