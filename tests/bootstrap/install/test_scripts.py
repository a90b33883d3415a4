"""start_server.sh, with a python3 that only prints its arguments."""

import os
import shutil
import subprocess

import pytest

from bootstrap.install.pins import ROOT
from warmtalk.weights import layout


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "volume/clone").mkdir(parents=True)
    shutil.copy(ROOT / "start_server.sh", tmp_path / "volume/clone")
    return tmp_path / "volume/clone"


@pytest.fixture
def start(clone, tmp_path):
    (tmp_path / "python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@" "$(cat)"')
    (tmp_path / "python3").chmod(0o755)

    def start(*arguments, stdin="", **variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
        command = [clone / "start_server.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, input=stdin, capture_output=True, text=True, check=True)

    return start


def test_a_backup_is_found_from_the_callers_folder_or_read_from_the_pipe(start, tmp_path):
    assert start("--from", "my backup.tar").stdout.splitlines()[3:5] == ["--from", f"{tmp_path}/my backup.tar"]
    assert start("--from=b.tar").stdout.splitlines()[3] == f"--from={tmp_path}/b.tar"
    assert start("--from", "-", stdin="archive").stdout.splitlines()[3:] == ["--from", "-", "archive"]


@pytest.mark.parametrize("place", ["weights", "../weights"])
@pytest.mark.parametrize("empty_workspace", [False, True])
def test_weights_in_or_beside_the_clone_are_adopted_once(start, clone, tmp_path, place, empty_workspace):
    (clone / place / layout.WAN).mkdir(parents=True)
    if empty_workspace:
        (clone / "workspace/weights").mkdir(parents=True)
    assert "Adopting the weights" in start().stderr
    assert start().stderr == ""
    moved = clone.parent.rename(tmp_path / "mounted elsewhere") / "clone"
    assert (moved / "workspace/weights").resolve() == (moved / place).resolve()


def test_other_weights_are_left_alone(start, clone):
    (clone / "../weights/another-model").mkdir(parents=True)
    start()
    (clone / "weights" / layout.WAN).mkdir(parents=True)
    for arguments in (["--tiny"], ["--stand-in"], ["--weights", "w"], ["--workspace=w"]):
        start(*arguments)
    start(WARMTALK_WEIGHTS="w")
    assert not (clone / "workspace").exists()

    (clone / "workspace/weights" / layout.WAN).mkdir(parents=True)
    assert (start().stderr, (clone / "workspace/weights").is_symlink()) == ("", False)
