"""`calibrate` finds the layers that 8 bits would spoil, on the sample that it says it used."""

import hashlib
import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import warmtalk
from bootstrap.restore.step import StepContext
from bootstrap.steps.calibrate import sample
from bootstrap.steps.calibrate.gpu import calibrate_and_prepare
from tests.support.loopback import QuietHandler, local_server
from tests.support.permissions import open_to_others
from tests.support.reference import CPU, PORTRAIT, SPEECH
from tests.support.restore import (
    H100,
    context_of,
    fake_nvidia_smi,
    flip_a_byte,
    restore_tiny,
    run_step,
    small_profile,
    statuses,
    workspace_state_of,
)
from warmtalk import Profile
from warmtalk.config.precision import LINEARS
from warmtalk.system.digests import Digests
from warmtalk.weights import layout
from warmtalk.weights.derived.artifacts import valid_artifacts
from warmtalk.weights.derived.prepared import why_stale
from warmtalk.weights.prepared import open_prepared
from warmtalk.weights.stand_in import write_stand_in
from warmtalk.weights.tensor_file import Tensors


def test_every_layer_is_measured_at_every_presets_timesteps(prepared):
    report = json.loads((prepared.home / "calibration/calibration.json").read_text())
    assert report["timesteps"] == pytest.approx([625, 778.3, 833.3, 933.4, 937.5, 1000], abs=0.1)
    assert len(report["ranges"]) == len(report["linear_errors"]) == 3 * len(LINEARS)
    assert all(0.005 < errors["int8"] < errors["fp8"] / 2 < 0.05 for errors in report["linear_errors"].values())
    state, _ = run_step("calibrate", prepared)
    assert state.status == "ok" and "drawn sample" in state.detail
    assert re.search(r"in int8 is [45]\.\d% off \(blocks\.\d\.\w+_attn\); nothing was promoted", state.detail)


@pytest.mark.soak
def test_the_hard_stand_ins_are_prepared_and_served_by_their_plan(tmp_path):
    write_stand_in(weights := tmp_path / "weights", "tiny", hard=True)
    profile = small_profile(tmp_path / "workspace", weights=weights, backend="int8")
    state, _ = run_step("calibrate", profile, calibrate_with=(PORTRAIT, SPEECH))
    assert state.detail.startswith("on portrait.png and speech_37.wav, the worst layer in int8")
    assert "promoted to FP8 (blocks.2.ffn.0)" in state.detail and "blocks.2.self_attn.qkv" in state.detail

    def types(profile):
        blocks = warmtalk.load(profile).dit.blocks
        return [each.weight.dtype for each in (blocks[0].ffn[0], blocks[2].ffn[0], blocks[2].self_attn.qkv)]

    assert run_step("prepare", profile, check=True)[0].status == "ok"
    assert types(profile) == [torch.int8, torch.float8_e4m3fn, torch.bfloat16]
    with pytest.MonkeyPatch.context() as monkeypatch:
        fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("H100", "A100").replace("9.0", "8.0"))
        on_a100 = workspace_state_of(profile)
    assert "has no FP8" in why_stale(on_a100) and valid_artifacts(on_a100).plans["int8"].all_formats == {"int8"}

    written = (profile.paths.prepared / "block2.safetensors").read_bytes()
    shutil.rmtree(profile.paths.prepared)  # the plan is followed without it, and writing by the plan gives the same
    assert types(profile) == [torch.int8, torch.float8_e4m3fn, torch.bfloat16]
    restore_tiny(profile, "prepare")
    assert (profile.paths.prepared / "block2.safetensors").read_bytes() == written


def test_another_sample_is_needed_and_a_bad_file_costs_nothing(prepared, tmp_path):
    state, _ = run_step("calibrate", prepared, check=True, calibrate_with=(PORTRAIT, SPEECH))
    assert (state.status, state.detail) == ("needed", "the sample changed")
    (tmp_path / "empty.wav").touch()
    state, _ = run_step("calibrate", prepared, calibrate_with=(PORTRAIT, tmp_path / "empty.wav"))
    assert state.status == "failed" and "empty.wav" in state.detail
    state, _ = run_step("calibrate", replace(prepared, loras=(str(tmp_path / "typo.safetensors"),)))
    assert state.status == "failed" and "typo.safetensors is not a file" in state.detail
    assert statuses(prepared)[:2] == ["ok", "ok"]


def test_a_users_sample_is_kept_through_later_calibrations(prepared, monkeypatch):
    def worker(context, name, folder, to_prepare, *_):
        if to_prepare:
            (to_prepare / "model.json").write_bytes(description)
        return [measured]

    monkeypatch.setattr("bootstrap.steps.calibrate.run_worker", worker)
    description = (prepared.paths.prepared / "model.json").read_bytes()
    measured = json.loads((prepared.home / "calibration/calibration.json").read_text())
    del measured["sample"]
    run_step("calibrate", prepared, calibrate_with=(PORTRAIT, SPEECH))
    for lora_scale, lost in enumerate(("calibration", "calibration-sample"), 2):
        shutil.rmtree(prepared.home / lost)
        state, _ = run_step("calibrate", replace(prepared, lora_scale=lora_scale))
        assert state.status == "done" and state.detail.startswith("on portrait.png and speech_37.wav")
        assert (prepared.home / "calibration" / sample.SPEECH).read_bytes() == SPEECH.read_bytes()
        assert not open_to_others(prepared.paths.calibration, prepared.paths.calibration_sample)

    flip_a_byte(prepared.home / "calibration-sample" / sample.SPEECH)
    state, warnings = run_step("calibrate", prepared)
    assert "drawn sample" in state.detail and "name it again" in warnings


@pytest.mark.parametrize(("served", "used"), [(b"published", "InfiniteTalk's"), (b"other", "drawn"), (None, "drawn")])
def test_the_published_sample_is_checked_or_replaced_with_a_warning(tmp_path, monkeypatch, served, used):
    class Host(QuietHandler):
        def do_GET(self):
            self.send_response(200 if served else 404)
            self.end_headers()
            self.wfile.write(served or b"")

    sha256, notes = hashlib.sha256(b"published").hexdigest(), []
    monkeypatch.setattr(sample, "FILES", {name: (name, sha256) for name in sample.FILES})
    context = StepContext(
        "calibrate", Profile(workspace=tmp_path), Digests(tmp_path, remember=False), None, notes.append
    )
    with local_server(Host) as address:
        monkeypatch.setattr(sample, "PUBLISHED", address)
        chosen = sample.choose_sample(context)
    assert used in chosen.name
    assert [note.warning for note in notes] == [True] * (used == "drawn")
    assert (chosen.picture == b"published") == (used != "drawn")

    if used != "drawn":  # the host is gone now, and the next calibration takes this one's copy
        context.profile.paths.calibration.mkdir()
        chosen.write(context.profile.paths.calibration)
        assert sample.choose_sample(context) == chosen


def test_another_size_or_window_redoes_neither_calibration_nor_preparation(prepared):
    assert statuses(replace(prepared, sizes=("64x64",), window=9))[:2] == ["ok", "ok"]


def test_calibrating_and_preparing_read_each_tensor_once(tiny_folder, tmp_path, monkeypatch):
    profile, read, load = small_profile(tmp_path, weights=tiny_folder), Counter(), Tensors.load

    def counted(tensors, name, device):
        read[tensors.file, name] += 1
        return load(tensors, name, device)

    monkeypatch.setattr(Tensors, "load", counted)
    sample.choose_sample(context_of(profile)).write(tmp_path)
    (tmp_path / "prepared").mkdir()
    calibrate_and_prepare(Mock(), profile, tmp_path, tmp_path / "prepared", "int8", True)
    from_shards = {name: count for (file, name), count in read.items() if "-of-00007" in file}
    assert from_shards == dict.fromkeys(layout.shapes("tiny", layout.DIT), 1)
    assert open_prepared(tmp_path / "prepared").read_block(2, CPU)["ffn.0.weight"].dtype == torch.int8
