"""What release ffa8985 prepared in FP8 goes on serving, and gives way to INT8 only where that needs no download."""

import io
import shutil
import tarfile
from dataclasses import replace

import pytest
import torch

import warmtalk
from bootstrap.restore.backup.pack import pack
from bootstrap.restore.backup.unpack import unpack
from tests.support.reference import CPU
from tests.support.restore import (
    delete_checkpoint,
    outcomes,
    restore_tiny,
    run_step,
    small_profile,
    snapshot,
    statuses,
    workspace_state_of,
)
from tests.support.server import ROOT
from warmtalk.config.precision import PrecisionPlan
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.runtime.prepare import write_prepared
from warmtalk.runtime.required_files import required_files
from warmtalk.weights.derived.prepared import read_plan
from warmtalk.weights.tensors import WeightsFolder

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it was restored on a CPU")


@pytest.fixture
def released(tmp_path, tiny_folder):
    profile = small_profile(tmp_path / "workspace", lora_scale=0)
    shutil.copytree(tiny_folder, weights := tmp_path / "weights")
    profile = replace(profile, weights=weights)
    profile.paths.prepared.mkdir(parents=True)
    checkpoint = open_profile_checkpoint(WeightsFolder(weights), profile)
    write_prepared(profile.paths.prepared, checkpoint, PrecisionPlan(), CPU, lambda *_: None)
    with tarfile.open(ROOT / "tests/data/released/ffa8985/fp8-restore.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return profile


def test_its_backup_serves_fp8_and_needs_no_16_bit_file(released, tmp_path):
    pack(released, backup := io.BytesIO())
    delete_checkpoint(released)
    profile = replace(released, workspace=tmp_path / "new machine")
    unpack(profile, io.BytesIO(backup.getvalue()), "the backup")

    def needs_checkpoint(profile):
        required = {file.path for file in required_files(workspace_state_of(profile))}
        return bool(required & set(profile.model_spec.checkpoint_files))

    assert not needs_checkpoint(profile) and needs_checkpoint(replace(profile, backend="int8"))
    assert statuses(profile) == ["ok", "ok", "needed"]
    assert "in FP8" in (detail := run_step("prepare", profile)[0].detail) and "--backend int8` fetches" in detail
    assert warmtalk.load(profile).dit.backend == "fp8"
    with pytest.raises(warmtalk.UnavailableError, match="restore --backend int8"):
        warmtalk.load(replace(profile, backend="int8"))
    restore_tiny(profile, "prove")
    assert outcomes(profile) == {"fp8 with sdpa, no kernels": "passed"}


def test_beside_the_16_bit_files_it_moves_to_int8_and_loses_nothing_until_then(released, monkeypatch):
    def killed(*_):
        raise warmtalk.UnavailableError("The worker was killed.")

    before = [snapshot(folder) for folder in (released.paths.calibration, released.paths.prepared)]
    with monkeypatch.context() as patch:
        patch.setattr("warmtalk.system.machine.free_bytes", lambda _: 0)
        assert statuses(released)[:2] == ["ok", "ok"] and "the disk lacks" in run_step("prepare", released)[0].detail
    with monkeypatch.context() as patch:
        patch.setattr("bootstrap.steps.calibrate.run_worker", killed)
        assert run_step("calibrate", released)[0].status == "failed"
    assert [snapshot(folder) for folder in (released.paths.calibration, released.paths.prepared)] == before

    restore_tiny(released, "calibrate")
    assert read_plan(released.paths.prepared).format == "int8" and statuses(released)[:2] == ["ok", "ok"]
