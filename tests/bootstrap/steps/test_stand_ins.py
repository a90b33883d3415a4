"""The `weights` step under --tiny."""

import shutil
from dataclasses import replace

import pytest

from bootstrap.restore.disk import file_size
from tests.support.restore import flip_a_byte, run_step, snapshot
from warmtalk.config.profile import Profile
from warmtalk.weights import layout, manifest


def test_they_are_written_apart_and_only_a_damaged_one_again(tmp_path, tiny_folder):
    profile = Profile(workspace=tmp_path, tiny=True)
    state, _ = run_step("weights", profile)
    assert (state.status, "noise" in state.detail) == ("done", True)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]
    folder, before = profile.weights_folder, snapshot(tmp_path)
    assert (folder / layout.LORA).read_bytes() == (tiny_folder / layout.LORA).read_bytes()
    assert (run_step("weights", profile)[0].status, snapshot(tmp_path)) == ("ok", before)

    vae = (folder / layout.VAE).read_bytes()
    flip_a_byte(folder / layout.VAE)
    assert run_step("weights", profile)[0].status == "done"
    assert (folder / layout.VAE).read_bytes() == vae
    after = snapshot(tmp_path)
    assert [it.path for it in manifest.files_for(profile) if after[folder / it.path] != before[folder / it.path]] == [
        layout.VAE
    ]

    for other in (
        Profile(workspace=tmp_path, weights=folder),
        Profile(workspace=tmp_path, weights=folder, stand_in=True),
    ):
        state, _ = run_step("weights", other)
        assert (state.status, "stand-in" in state.detail) == ("failed", True)


@pytest.mark.parametrize("size", ["tiny", "stand_in"])
def test_they_never_overwrite_a_users_folder(tmp_path, size):
    mine = tmp_path / "mine"
    (mine / layout.WAN).mkdir(parents=True)
    (mine / layout.VAE).write_text("the real thing")
    before = snapshot(mine)
    state, _ = run_step("weights", Profile(workspace=tmp_path, weights=mine, **{size: True}))
    assert (state.status, snapshot(mine)) == ("failed", before)


def test_ones_written_by_other_means_are_used_as_they_are(tmp_path, tiny_folder):
    profile = Profile(workspace=tmp_path, weights=shutil.copytree(tiny_folder, tmp_path / "mine"), tiny=True)
    before = snapshot(profile.weights)
    assert (run_step("weights", profile)[0].status, snapshot(profile.weights)) == ("ok", before)
    assert run_step("weights", replace(profile, tiny=False, stand_in=True))[0].status == "failed"


def test_full_size_ones_take_two_bytes_a_weight():
    profile = Profile(stand_in=True)
    assert sum(file_size(profile, file) for file in manifest.files_for(profile)) == pytest.approx(52.7e9, rel=0.01)
