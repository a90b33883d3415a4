"""`warmtalk restore` and `warmtalk doctor`, as a user runs them."""

import io
import json
import os
import re
import subprocess
import sys
import time

import pytest
from rich.console import Console

from app.cli.restore_progress import show_restore
from bootstrap.install.pins import ROOT
from bootstrap.restore.runner import STEPS
from bootstrap.restore.step import StepProgress, StepState


def python(*arguments, cwd=ROOT, **variables):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


def test_check_prints_json_exits_1_and_neither_writes_nor_imports_torch(tmp_path):
    flags = ("--tiny", "--check", "--json", "--workspace", tmp_path / "workspace")
    result = python("-X", "importtime", "-m", "warmtalk", "restore", *flags)
    steps = {step["name"]: step["status"] for step in json.loads(result.stdout)["steps"]}
    assert (result.returncode, tuple(steps), steps["host"], steps["weights"]) == (1, STEPS, "ok", "needed")
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "expected"), [(["--only", "wieghts"], "wieghts"), (["--calibrate-with", "no.png", "no.wav"], "no.png")]
)
def test_bad_input_exits_2_with_one_sentence(tmp_path, flags, expected):
    result = python("-m", "warmtalk", "restore", "--tiny", "--workspace", tmp_path, *flags)
    assert (result.returncode, expected in result.stderr, result.stderr.count("\n")) == (2, True, 1)


def test_doctor_fits_a_screen_and_keeps_secrets(tmp_path):
    secrets = {"HF_TOKEN": "hunter2", "WARMTALK_TOKEN": "hunter2", "HF_ENDPOINT": "http://me:hunter2@127.0.0.1"}
    result = python("-m", "warmtalk", "doctor", "--workspace", tmp_path, **secrets)
    rows = {line.split()[0]: line for line in result.stdout.splitlines()}
    assert (result.returncode, "CUDA" in rows["torch"], set(STEPS) <= set(rows)) == (0, True, True)
    assert rows["profile"].split()[1:] == [f"workspace={tmp_path}"]  # and no default
    assert "hunter2" not in result.stdout + result.stderr
    assert len(result.stdout.splitlines()) <= 45
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_on_a_terminal_and_in_a_log(monkeypatch, terminal):
    monkeypatch.setattr("app.cli.restore_progress.LOG_EVERY", 0)
    console = Console(file=io.StringIO(), force_terminal=terminal, force_interactive=terminal, width=120)
    with show_restore(console) as show:
        show(StepState("weights", "running", "checking"))
        show(StepProgress("weights", "vae[1].pth", 10**9, 4 * 10**9, "bytes"))
        show(StepState("weights", "done", "17 files"))
    assert all(text in console.file.getvalue() for text in ("vae[1].pth", "1.0 GB of 4.0 GB", "17 files"))


def test_a_log_says_when_each_part_of_a_step_began_and_ended():
    console = Console(file=io.StringIO(), force_terminal=False, force_interactive=False)
    with show_restore(console) as show:
        now = time.monotonic()
        for done in range(4):
            show(StepProgress("calibrate", "load", min(done, 2), 2, "blocks", at=now + 10 + 20 * done))
    (line,) = console.file.getvalue().splitlines()
    assert re.fullmatch(r"  load: from 10\.\d s to 50\.\d s", line)
