"""Today's restore opens a workspace that release 373523e restored. tests/data/README.md says how it was made."""

import tarfile
from dataclasses import replace

import pytest

from app.cli.profile_file import read_profile
from app.server.config import ServerConfig
from tests.support.hub import LoopbackHub
from tests.support.restore import restore_tiny, run_step, small_profile, snapshot
from tests.support.server import ROOT
from warmtalk import Limits, Profile

RELEASED = ROOT / "tests/data/released"


@pytest.fixture
def workspace(tmp_path):
    with tarfile.open(RELEASED / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


def test_no_weights_are_fetched_again(workspace, monkeypatch):
    profile, before = Profile(workspace=workspace, two_speakers=True), snapshot(workspace / "weights")
    with (hub := LoopbackHub({})).running() as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        state, warnings = run_step("weights", profile)
    assert (state.status, warnings, hub.requests) == ("ok", "", [])
    assert snapshot(workspace / "weights") == before


def test_the_users_calibration_sample_is_still_used(workspace):
    profile = replace(small_profile(workspace), sizes=("32x32",))

    def sample_files():  # by content, since the restore makes them private
        return {path.name: path.read_bytes() for path in profile.paths.calibration_sample.iterdir()}

    before = sample_files()
    restore_tiny(profile, "weights")
    state, _ = run_step("calibrate", profile)
    assert state.status == "done" and "mine.png and mine.wav" in state.detail
    assert sample_files() == before


def test_the_profile_means_the_same():
    profile, server, _ = read_profile(RELEASED / "h100.yaml", {})
    limits = Limits(audio_minutes=60, megapixels=100, upload_gb=2)
    assert profile == Profile(gpu_memory_gb=78, sizes=("832x448", "448x832", "640x640"), window=81, limits=limits)
    assert server == ServerConfig(queue=64)
