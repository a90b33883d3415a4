"""`prepare` writes the very tensors that loading would compute, and is redone only when it must be."""

import errno
from dataclasses import replace

import pytest
import torch

import warmtalk
from tests.support.restore import (
    delete_checkpoint,
    flip_a_byte,
    restore_tiny,
    run_step,
    small_profile,
    snapshot,
    statuses,
)
from warmtalk.weights import layout


def test_a_restart_reads_no_shard_and_gets_the_same_model(prepared, monkeypatch):
    profile = replace(prepared, backend="int8")
    direct = warmtalk.load(replace(profile, workspace=profile.workspace / "none")).dit
    monkeypatch.delattr("warmtalk.weights.checkpoint.Checkpoint.read")
    restored = warmtalk.load(profile).dit
    for ours, theirs in zip([restored.stem, *restored.blocks], [direct.stem, *direct.blocks], strict=True):
        as_float = ({name: value.float() for name, value in module.state_dict().items()} for module in (ours, theirs))
        torch.testing.assert_close(*as_float, rtol=0, atol=0)


def test_a_damaged_block_redoes_this_step_alone(prepared):
    block = prepared.home / "prepared/block1.safetensors"
    whole, calibration = block.read_bytes(), snapshot(prepared.home / "calibration")
    flip_a_byte(block)
    assert run_step("prepare", prepared, check=True)[0].detail == "block1.safetensors missing or damaged"
    restore_tiny(prepared, "prepare")
    assert block.read_bytes() == whole and snapshot(prepared.home / "calibration") == calibration


def test_a_repaired_weights_file_redoes_nothing_else(prepared):
    flip_a_byte(prepared.weights_folder / layout.VAE)
    assert statuses(prepared)[0] == "needed"
    restore_tiny(prepared, "weights")
    assert statuses(prepared)[:2] == ["ok", "ok"]


def test_another_lora_strength_is_never_served_from_the_old_files(prepared):
    changed = replace(prepared, lora_scale=0.5)
    assert run_step("weights", changed)[0].status == "ok"
    assert run_step("calibrate", changed, check=True)[0].detail == "the LoRA's strength changed"
    assert statuses(changed) == ["needed"] * 3
    unrestored = replace(changed, workspace=changed.workspace / "none")
    biases = [warmtalk.load(profile).dit.blocks[0].ffn[0].bias for profile in (changed, unrestored)]
    assert torch.equal(*biases)
    with pytest.raises(warmtalk.UnavailableError, match="the LoRA's strength changed"):
        warmtalk.load(replace(changed, backend="int8"))


def test_a_lower_limit_needs_other_weights_but_no_other_calibration(prepared, caplog):
    strict = replace(prepared, backend="int8", max_layer_error=0.045)
    assert statuses(strict)[:2] == ["ok", "needed"]
    assert warmtalk.load(strict).runtime.plan.attentions and "merged anew" in caplog.text


def test_without_the_checkpoint_a_lower_limit_is_named_before_anything_is_fetched(prepared, caplog):
    delete_checkpoint(prepared)
    strict, why = replace(prepared, max_layer_error=0.045), "a max_layer_error of 0.045 promotes more layers"
    assert run_step("weights", strict, check=True)[0].detail.endswith(why)
    with pytest.raises(warmtalk.UnavailableError, match=why):
        warmtalk.load(strict)
    assert "proves again" not in caplog.text


def test_weights_that_serve_outlast_a_failure_to_replace_them(prepared, monkeypatch):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(prepared.paths.prepared)
    monkeypatch.setattr("bootstrap.steps.prepare.run_worker", disk_full)
    assert run_step("prepare", replace(prepared, backend="fp8"))[0].status == "failed"
    assert snapshot(prepared.paths.prepared) == before and statuses(prepared)[:2] == ["ok", "ok"]


def test_it_says_what_must_come_first(tmp_path):
    state, _ = run_step("prepare", small_profile(tmp_path))
    assert state.status == "failed" and "needs calibrate" in state.detail
