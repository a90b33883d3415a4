"""What becomes of an earlier choice when the user's files are moved, replaced or out of reach."""

import shutil
from dataclasses import replace

import pytest
import torch

import warmtalk
from tests.support.own_files import ADAPTER, CLIP, DIT, MULTI, VAE, WAV2VEC2, chosen, fetched, run, tuned
from tests.support.repackaged import (
    cast,
    save,
    scaled,
    tiny,
)
from tests.support.restore import restore_tiny, small_profile, statuses, workspace_state_of
from warmtalk.config.weight_files import WeightFiles
from warmtalk.errors import WeightsError
from warmtalk.weights import layout
from warmtalk.weights.derived.folder import describe_changes


@pytest.mark.soak
def test_a_named_file_makes_stale_what_came_from_the_published_one(profile, models):
    plain = replace(profile, weights=None)
    assert run(plain)[0].status == "done"
    sources = workspace_state_of(plain).model_sources()
    for part, path in {"dit": DIT, "audio_encoder": WAV2VEC2}.items():
        named = replace(plain, files=WeightFiles(**{part: models / path}))
        assert describe_changes(sources, workspace_state_of(named).model_sources())
        assert run(named)[0].status == "done"
    assert (run(plain)[0].status, workspace_state_of(plain).model_sources()) == ("ok", sources)


def test_a_folder_whose_disk_is_not_mounted_is_not_filled(profile, models):
    assert run(profile)[0].status == "done"
    shutil.rmtree(models)
    assert (run(profile)[0].status, models.exists()) == ("failed", False)


def test_a_subfolder_whose_disk_is_not_mounted_is_not_replaced_by_a_download(profile, models, tmp_path):
    (models / "loras").symlink_to(disk := (models / "loras").rename(tmp_path / "disk"))
    assert run(profile)[0].status == "done"
    away = disk.rename(tmp_path / "away")
    state, _ = run(profile)
    assert (state.status, str(models / "loras") in state.detail, fetched(profile)) == ("failed", True, set())
    away.rename(disk)
    assert run(profile)[0].status == "ok"


def test_a_later_search_keeps_to_what_was_fetched_and_to_the_published_model(profile, models, dit):
    clip = (models / CLIP).rename(models.with_name("clip"))
    save(tuned(dit), models / "720p")
    assert run(profile)[0].status == "done"
    (models / DIT).unlink()
    assert run(profile)[0].status == "done"
    clip.rename(models / CLIP)
    next(profile.paths.weights.rglob("*-00003-*")).unlink()
    assert run(replace(profile, two_speakers=True))[0].status == "done"
    assert chosen(profile).keys() & {"dit", "image_encoder", "two_speaker_adapter"} == {"two_speaker_adapter"}


def test_a_file_that_was_replaced_is_not_loaded_until_a_restore_has_examined_it(profile, models):
    assert run(profile)[0].status == "done"
    shutil.copy(models / MULTI, models / ADAPTER)
    with pytest.raises(WeightsError, match=r"multi\.safetensors has changed since it was chosen"):
        warmtalk.load(profile)
    assert (run(profile)[0].status, fetched(profile)) == ("done", {layout.SINGLE_ADAPTER})


@pytest.mark.soak
def test_prepared_weights_outlast_their_file_and_are_not_replaced_by_a_coarser_one(models, tmp_path, dit):
    save(scaled(dit), models / "fp8")
    profile = small_profile(tmp_path / "workspace", weights=models)
    restore_tiny(profile, "weights", "calibrate")
    (models / DIT).rename(models / "renamed")
    assert (run(profile)[0].status, chosen(profile)["dit"], statuses(profile)[:2]) == ("done", "renamed", ["ok"] * 2)

    (models / "renamed").unlink()
    assert f"{models / 'fp8'} is not used" in run(profile)[1]
    assert ("dit" in chosen(profile), statuses(profile)[:2]) == (False, ["ok"] * 2)

    save(cast(tiny(layout.VAE), torch.bfloat16), models / VAE)  # the calibration that follows needs a DiT
    assert (run(profile)[0].status, chosen(profile)["dit"], fetched(profile)) == ("done", "fp8", set())
