"""A whole tiny restore that is killed inside every step, and then raced, ends as an undisturbed one does."""

import json
import subprocess
import sys
import time

import pytest

from bootstrap.install.pins import ROOT

pytestmark = pytest.mark.soak

TENSORS = (".safetensors", ".pth", ".bin")


def start(workspace, *flags):
    command = [sys.executable, "-u", "-m", "app", "restore", "--tiny", "--workspace", workspace, *flags]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def statuses(process):
    return {step["name"]: step["status"] for step in json.loads(process.communicate()[0])["steps"]}


def tensor_files(workspace):
    files = (path for path in workspace.rglob("*") if path.suffix in TENSORS and "cache" not in path.parts)
    return {path.relative_to(workspace): hash(path.read_bytes()) for path in files}


def test_killed_in_every_step_and_then_run_twice_at_once(tmp_path):
    clean, troubled = tmp_path / "clean", tmp_path / "troubled"
    worked = [name for name, status in statuses(start(clean, "--json")).items() if status == "done" and name != "stack"]
    assert "weights" in worked

    for name in worked:
        with start(troubled) as process:
            assert any(line.split()[:2] == [name, "running"] for line in process.stdout)
            time.sleep(0.5)
            process.kill()

    both = [statuses(process) for process in [start(troubled, "--json"), start(troubled, "--json")]]
    assert {status for ended in both for status in ended.values()} <= {"ok", "done", "skipped"}
    assert any("done" not in ended.values() for ended in both)
    assert tensor_files(troubled) == tensor_files(clean)
