"""`prove` lets through only what is right on this machine, and loading follows its results."""

import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import warmtalk
from bootstrap.steps.prove.gpu import run_checks
from tests.support.restore import delete_checkpoint, outcomes, plant, restore_tiny, run_step, snapshot, statuses
from warmtalk import UnavailableError
from warmtalk.backends import attention
from warmtalk.backends.dit import Dit
from warmtalk.config.runtime import Variant
from warmtalk.model.layers import attend, relative_error
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.select import Capabilities
from warmtalk.runtime.verify import sample_inputs, verify_selected_vae
from warmtalk.system.process import ChildError
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.calibration import calibrated_shape
from warmtalk.weights.derived.prepared import read_plan
from warmtalk.weights.derived.proof import COMPUTING, NOT_COMPUTING, code_digest, read_results, write_results
from warmtalk.weights.derived.results import CheckResult
from warmtalk.weights.tensors import WeightsFolder

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="expects the variants that a CPU offers")

INT8, REFERENCE = "int8 with sdpa, no kernels", "reference with sdpa"


def forget(profile, name):
    results = read_results(profile.paths.proof)
    del results[name]
    write_results(profile.paths.proof, results)


def test_it_ends_up_to_date_until_a_library_changes(proved, monkeypatch):
    assert outcomes(proved) == {REFERENCE: "passed", INT8: "passed"}
    before = snapshot(proved.paths.proof)
    assert run_step("prove", proved)[0].detail.startswith(REFERENCE)
    assert run_step("prove", replace(proved, backend="int8"))[0].detail.startswith(INT8)
    assert warmtalk.load(proved).runtime.backend == "reference" and snapshot(proved.paths.proof) == before
    monkeypatch.setattr("warmtalk.weights.derived.proof.LIBRARIES", ("torch",))
    assert statuses(proved) == ["ok", "ok", "needed"]


@pytest.mark.parametrize(
    ("file", "computes"),
    [
        ("request/job_table.py", False),
        ("client.py", False),
        ("media/write/mp4.py", False),
        ("weights/manifest.py", False),
        ("model/block.py", True),
        ("kernels/attention/hopper_attend.cu", True),
        ("kernels/ptx.cuh", True),
        ("backends/vae.py", True),
        ("weights/lora.py", True),
        ("pipeline/sampler.py", True),
        ("runtime/verify.py", True),
    ],
)
def test_only_code_that_computes_makes_a_proof_stale(tmp_path, file, computes):
    package = Path(warmtalk.__file__).parent
    copy = shutil.copytree(package, tmp_path / "warmtalk", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / file).write_text((package / file).read_text() + "\n")
    assert (code_digest(copy) != code_digest(package)) == computes


def test_no_pattern_of_computing_code_is_left_behind_by_a_move():
    package = Path(warmtalk.__file__).parent
    assert [pattern for pattern in COMPUTING + NOT_COMPUTING if not any(package.glob(pattern))] == []


def test_the_video_has_both_models_side_by_side_with_sound(proved):
    with av.open(proved.paths.proof / "window.mp4") as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(float)
        assert len(video.streams.audio) == 1
    reference = load_file(proved.paths.calibration / "frames.safetensors")["frames"]
    assert len(frames) == 17 and frames.shape[2] == 2 * 48
    for half in np.split(frames[:, :32], 2, axis=2):  # on a CPU the 16-bit model also serves
        assert np.corrcoef(half.mean(-1).ravel(), reference.mean(-1).ravel())[0, 1] > 0.95


def test_a_new_machine_is_proved_without_the_checkpoint_and_stops_at_the_first_variant(prepared):
    delete_checkpoint(prepared)
    restore_tiny(prepared, "prove")
    assert outcomes(prepared) == {INT8: "passed"} and (prepared.paths.proof / "window.mp4").exists()


def test_another_variant_is_proved_when_it_is_first_loaded(proved, monkeypatch, caplog):
    forget(proved, INT8)
    profile = replace(proved, backend="int8")
    assert run_step("prove", profile, check=True)[0].detail == f"{INT8} has not been tried"
    warmtalk.load(profile)
    assert outcomes(proved)[INT8] == "passed" and statuses(profile) == ["ok"] * 3 and "out of date" not in caplog.text
    monkeypatch.delattr("warmtalk.backends.probe.Probe.run")
    warmtalk.load(profile)


def test_with_a_proof_that_is_out_of_date_loading_proves_again_and_writes_nothing(proved, monkeypatch, caplog):
    monkeypatch.setattr("warmtalk.weights.derived.proof.LIBRARIES", ("torch",))
    profile, before, velocity = replace(proved, backend="int8"), snapshot(proved.paths.proof), Dit.velocity
    assert warmtalk.load(profile).dit.backend == "int8" and "(a library changed), so each start proves" in caplog.text
    monkeypatch.setattr(
        Dit, "velocity", lambda dit, *rest: velocity(dit, *rest) * (0.8 if dit.backend == "int8" else 1)
    )
    with pytest.raises(UnavailableError, match="further from the 16-bit"):
        warmtalk.load(profile)
    assert snapshot(proved.paths.proof) == before


def test_a_pass_with_other_kernels_does_not_count(proved):
    results = read_results(proved.paths.proof)
    write_results(proved.paths.proof, results | {INT8: replace(results[INT8], kernels="hopper")})
    warmtalk.load(replace(proved, backend="int8"))
    assert read_results(proved.paths.proof)[INT8].kernels == "plain"


def test_the_fast_vae_is_proved_again_only_if_its_encoder_differs(proved, monkeypatch):
    plain = mock.Mock(side_effect=lambda vae, *_: (vae.encode, vae.decode))  # its kernels need a GPU
    monkeypatch.setattr("warmtalk.runtime.verify.vae_functions", plain)
    checks, artifacts = DeviceChecks(torch.device("cpu"), WeightsFolder.of(proved)), Artifacts(is_calibrated=True)
    for fp16_encoder, proofs in [(False, 1), (False, 1), (True, 2)]:
        assert verify_selected_vae(proved, checks, fp16_encoder, artifacts) and plain.call_count == proofs


def test_another_plan_is_proved_after_too_large_an_error_but_not_after_a_crash(proved):
    other_plan = replace(proved, backend="int8", max_layer_error=0.09)
    write_results(proved.paths.proof, {INT8: CheckResult("rejected", "far", errors=(0.5, 0.6), allowed=(0.4, 0.8))})
    assert warmtalk.load(other_plan).dit.backend == "int8"
    write_results(proved.paths.proof, {INT8: CheckResult("rejected", "SIGSEGV")})
    with pytest.raises(UnavailableError, match="SIGSEGV"):
        warmtalk.load(other_plan)


def test_without_a_calibration_eight_bits_do_not_run(proved):
    shutil.rmtree(proved.paths.calibration)
    with pytest.raises(UnavailableError, match="not calibrated or proved"):
        warmtalk.load(replace(proved, backend="int8"))
    assert warmtalk.load(proved).dit.backend == "reference"
    delete_checkpoint(proved)
    with pytest.raises(UnavailableError, match="the 16-bit model is not here"):
        warmtalk.load(proved)


@pytest.mark.soak
def test_two_ranks_are_proved_together_on_int8(proved, tmp_path, monkeypatch):
    profile = replace(proved, backend="int8", gpus=2)
    inputs = sample_inputs(profile, *calibrated_shape(profile)[:2])
    (split,), (alone,) = (warmtalk.load(each).windows(inputs) for each in (profile, replace(profile, gpus=1)))
    assert relative_error(split.latent, alone.latent) < 0.05
    plant(tmp_path, monkeypatch, "parallel/split.py", "rope = shards.shard(rope)", "rope = shards.shard(rope.flip(0))")
    with pytest.raises(UnavailableError, match="Split across 2 GPUs"):
        warmtalk.load(profile)


def test_a_fault_in_two_percent_of_the_picture_is_rejected(proved, monkeypatch):
    """At 48x32 a latent has 24 positions, so the fault is in half the frames of one of them."""

    def faulty(dit, *arguments):
        result = velocity(dit, *arguments)
        if dit.backend == "int8":
            result[:, 1:3, 2, 3] *= 0.83
        return result

    velocity = Dit.velocity
    monkeypatch.setattr(Dit, "velocity", faulty)
    forget(proved, INT8)
    with pytest.raises(UnavailableError, match=f"rejected {INT8} on this machine: one region of its result"):
        warmtalk.load(replace(proved, backend="int8"))
    assert outcomes(proved)[INT8] == "rejected"


def test_a_full_gpu_is_not_stored_as_a_rejection(proved, monkeypatch):
    def out_of_memory(*_):
        yield Variant("int8", "sdpa", False), None
        raise ChildError("The worker stopped: OutOfMemoryError: CUDA out of memory.")

    def no_room(*_):
        raise RuntimeError("CUDA error: out of memory")

    forget(proved, INT8)
    monkeypatch.setattr("bootstrap.steps.prove.run_worker", out_of_memory)
    state, _ = run_step("prove", proved)
    assert state.status == "failed" and "Nothing was rejected" in state.detail
    monkeypatch.setattr("warmtalk.backends.probe.Probe.run", no_room)
    with pytest.raises(UnavailableError, match=r"could not be proved now.*Nothing was rejected"):
        warmtalk.load(replace(proved, backend="int8"))
    assert outcomes(proved) == {REFERENCE: "passed"}


def test_off_hopper_the_attentions_are_timed_and_the_fastest_that_is_right_passes(proved, monkeypatch):
    """The CPU stands for an A100. Its cudnn is slow, its xformers is fast and wrong, and it has no sage."""

    def slow(seconds):
        return lambda q, k, v: time.sleep(seconds) or attend(q, k, v)

    kernels = {"cudnn": slow(0.1), "xformers": lambda q, k, v: -v, "flash-attn": slow(0.02), "sdpa": slow(0.05)}
    for name, kernel in kernels.items():
        monkeypatch.setitem(attention.ATTENTIONS, name, attention.AttentionKernel(name, kernel, needs_gpu=False))
    monkeypatch.setattr(attention, "TIMED_SECONDS", 0.2)
    a100, artifacts = Capabilities.of((8, 0), Artifacts({})), Artifacts({})
    monkeypatch.setattr("bootstrap.steps.prove.gpu._require_device", lambda *_: torch.device("cpu"))
    run_checks(mock.Mock(), proved, a100, artifacts)
    assert [(name, result.outcome) for name, result in artifacts.results.items()] == [
        ("cudnn attention alone", "passed"),
        ("sage attention alone", "unavailable"),
        ("xformers attention alone", "passed"),
        ("flash-attn attention alone", "passed"),
        ("sdpa attention alone", "passed"),
        ("reference with xformers", "rejected"),
        ("reference with flash-attn", "passed"),
    ]
    assert artifacts.results["cudnn attention alone"].seconds >= 3 * 0.1  # a call for each block


def test_an_absent_attention_fails_the_step_and_is_not_remembered(proved):
    state, _ = run_step("prove", replace(proved, attention="flash-attn"))
    assert state.status == "failed" and "flash-attn is unavailable" in state.detail
    assert set(outcomes(proved).values()) == {"passed"}


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        pytest.param("logits.softmax(dim=-1)", "further from the 16-bit", marks=pytest.mark.soak),
        ("__import__('ctypes').string_at(0)", "SIGSEGV"),
    ],
    ids=["a softmax over the wrong axis", "a crash"],
)
def test_a_planted_fault_in_int8_is_rejected_with_a_warning_and_fp8_is_prepared(
    proved, tmp_path, monkeypatch, wrong, reason
):
    forget(proved, INT8)
    right = "self.ops.audio_softmax(logits, audio.bias)"
    plant(tmp_path, monkeypatch, "backends/quantised.py", right, f"{wrong} if self.ffn[0].format == INT8 else {right}")
    state, warnings = run_step("prove", proved)
    assert state.status == "done", state.detail
    assert state.detail.startswith("reference") and "REJECTED: int8" in state.detail
    assert reason in warnings
    assert outcomes(proved)["fp8 with sdpa, no kernels"] == "passed" and statuses(proved) == ["ok"] * 3
    assert read_plan(proved.paths.prepared).format == "fp8"
    with pytest.raises(UnavailableError, match=reason):
        warmtalk.load(replace(proved, backend="int8"))
    delete_checkpoint(proved)
    assert warmtalk.load(proved).dit.backend == "fp8"
