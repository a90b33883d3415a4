"""The user's files give the frames of their values, and are calibrated, proved and backed up like any others."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import warmtalk
from bootstrap.restore.backup.pack import pack
from bootstrap.restore.backup.unpack import unpack
from bootstrap.restore.runner import restore, succeeded
from tests.support.own_files import ADAPTER, DIT, UMT5, fetched, run
from tests.support.reference import all_frames, assert_as_upstream, case_inputs
from tests.support.repackaged import (
    E4M3,
    cast,
    dequantised,
    save,
    scaled,
    tiny,
    transformers_umt5,
)
from tests.support.restore import small_profile, snapshot, statuses
from warmtalk.config.profile import Profile
from warmtalk.request.model_record import model_record
from warmtalk.system.digests import sha256_of
from warmtalk.weights import layout


def frames_of(profile):
    pipeline = warmtalk.load(replace(profile, backend="reference"))
    return list(pipeline.windows(case_inputs("one_window")))


@pytest.mark.soak
def test_a_read_only_folder_gives_the_reference_frames_with_no_part_downloaded(hub, models, tmp_path):
    subprocess.run(["chmod", "-R", "a-w", models], check=True)
    profile, before = Profile(workspace=tmp_path / "workspace", weights=models), snapshot(models)
    assert run(profile)[0].status == "done"
    assert (fetched(profile), snapshot(models)) == (set(), before)
    assert_as_upstream(frames_of(profile), "one_window")


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["bf16", "plain", "scaled"])
def test_a_rounded_file_gives_the_frames_of_its_values_in_the_published_layout(profile, models, tiny_folder, kind):
    dtype = torch.bfloat16 if kind == "bf16" else E4M3
    store, values = (scaled, dequantised) if kind == "scaled" else [lambda state: cast(state, dtype)] * 2
    plain = shutil.copytree(tiny_folder, models.with_name("plain"))
    for path, place in {layout.DIT: DIT, layout.SINGLE_ADAPTER: ADAPTER, layout.TEXT_ENCODER: UMT5}.items():
        state = tiny(path)
        save(store(transformers_umt5(state) if place == UMT5 else state), models / place)
        state = cast(values(state), torch.float32)
        if place == UMT5:
            torch.save(state, plain / path)
        else:
            save(state, (plain / path).with_name("all.safetensors") if place == DIT else plain / path)
    (plain / layout.DIT).write_text('{"weight_map": {"all": "all.safetensors"}}')
    assert (run(profile)[0].status, fetched(profile)) == ("done", set())
    expected = frames_of(Profile(workspace=plain / "nowhere", weights=plain))
    assert np.array_equal(all_frames(frames_of(profile)), all_frames(expected))


@pytest.mark.soak
def test_a_scaled_dit_is_calibrated_proved_and_backed_up_and_still_named_once_it_is_gone(models, tmp_path, dit):
    save(scaled(dit), models / DIT)
    profile = small_profile(tmp_path / "first", weights=models)
    for name in ("weights", "calibrate", "prove"):
        assert succeeded(states := restore(profile, only=name)), states
    assert (statuses(profile), fetched(profile)) == (["ok"] * 3, set())
    check = "import sys; from app.cli.main import main; sys.modules['torch'] = None; main()"
    flags = ["--only", "weights", "--check", "--tiny", "--workspace", profile.workspace, "--weights", models]
    subprocess.run([sys.executable, "-c", check, "restore", *flags], check=True)

    with (tmp_path / "backup.tar").open("wb") as output:
        pack(profile, output)
    sha256 = sha256_of(models / DIT)
    (models / DIT).unlink()
    second = replace(profile, workspace=tmp_path / "second")
    with (tmp_path / "backup.tar").open("rb") as source:
        unpack(second, source, "backup.tar")
    state, _ = run(second)
    assert "the DiT was prepared from a file that is not the published one" in state.detail
    assert (statuses(second)[:2], fetched(second)) == (["ok"] * 2, set())
    assert model_record(second)["own_files"]["dit"] == sha256
