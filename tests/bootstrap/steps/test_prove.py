"""`prove` lets through only what is right on this machine, and loading follows its verdict."""

import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import av
import pytest
from safetensors.torch import load_file, save_file

from bootstrap import process, restored
from bootstrap.install.pins import ROOT
from bootstrap.steps.prove import window
from bootstrap.steps.prove.gpu import try_each
from tests.support.restore import run_step, snapshot, statuses
from warmtalk import UnavailableError
from warmtalk.weights.verdict import Trial, read_verdict


def plant(tmp_path, monkeypatch, file, right, wrong):
    """The restore's subprocesses now run a copy of the project, with one line changed."""
    copy = tmp_path / "project"
    for package in ("warmtalk", "bootstrap"):
        shutil.copytree(ROOT / package, copy / package)
    source = (copy / file).read_text()
    assert right in source
    (copy / file).write_text(source.replace(right, wrong))
    monkeypatch.setattr(process, "ROOT", copy)
    monkeypatch.setenv("PYTHONPATH", str(copy), prepend=os.pathsep)


def outcomes(profile):
    return {(trial.backend, trial.attention, trial.compile): trial for trial in read_verdict(profile.home / "proof")}


def test_it_ends_with_a_window_and_then_holds(prepared, monkeypatch, caplog):
    state, warnings = run_step("prove", prepared)
    assert state.status == "done" and "REJECTED" not in warnings + state.detail
    passed = [trial for trial in outcomes(prepared).values() if trial.outcome == "passed"]
    assert {trial.backend for trial in passed} == {"fp8", "reference"}
    with av.open(prepared.home / "proof/window.mp4") as video:
        assert len(list(video.decode(video=0))) == 17
    assert restored.load(prepared).dit.backend == passed[0].backend

    assert run_step("prove", replace(prepared, backend="fp8"))[0].detail.startswith("fp8 with")
    state, _ = run_step("prove", replace(prepared, attention="flash-attn"))
    assert state.status == "failed" and "flash-attn" in state.detail

    absent = [Trial("fp8", name, True, "unavailable", reason=f"No {name}.") for name in ("hopper", "xformers")]
    monkeypatch.setattr(restored, "read_verdict", lambda folder: [*read_verdict(folder), *absent])
    restored.load(replace(prepared, backend="fp8"))
    assert "which is slower. No hopper." in caplog.text and "No xformers." not in caplog.text

    before = snapshot(prepared.home / "proof")
    assert run_step("prove", prepared)[0].status == "ok" and snapshot(prepared.home / "proof") == before
    monkeypatch.setattr("bootstrap.steps.prove._LIBRARIES", ("torch",))
    assert statuses(prepared) == ["ok", "ok", "needed"]


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [("logits.softmax(dim=-1)", "further from the 16-bit"), ("__import__('ctypes').string_at(0)", "SIGSEGV")],
    ids=["a softmax over the wrong axis", "a crash"],
)
def test_a_planted_fault_is_rejected_out_loud(prepared, tmp_path, monkeypatch, caplog, wrong, reason):
    right = "self.ops.audio_softmax(logits, audio.bias)"
    plant(tmp_path, monkeypatch, "warmtalk/backends/fp8.py", right, wrong)
    state, warnings = run_step("prove", prepared)
    assert state.status == "done" and state.detail.startswith("reference") and "REJECTED: fp8" in state.detail
    assert reason in warnings
    assert restored.load(prepared).dit.backend == "reference" and "rejected fp8" in caplog.text
    for lora_scale in (1.0, 0.5):  # the second was not restored, and is no reason to trust the fault
        with pytest.raises(UnavailableError, match=reason):
            restored.load(replace(prepared, backend="fp8", lora_scale=lora_scale))
    state, _ = run_step("prove", replace(prepared, backend="fp8"))
    assert state.status == "failed" and reason in state.detail
    shutil.rmtree(prepared.home / "calibration")  # as a restore that was killed there leaves it
    with pytest.raises(UnavailableError, match=reason):
        restored.load(replace(prepared, backend="fp8"))


def test_kernels_that_loading_replaces_make_no_window(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("warmtalk.kernels.fused.ops.check", Mock(side_effect=UnavailableError("No compiler.")))
    with pytest.raises(UnavailableError, match="kernels failed their check"):
        window.work(Mock(), prepared, Trial("fp8", "sdpa", compile=True), tmp_path / "window.mp4")


def test_wrong_prepared_weights_do_not_excuse_themselves(prepared):
    for path in (prepared.home / "prepared").glob("block*"):
        state = load_file(path)
        save_file({name: value * 3 if "scale" in name else value.clone() for name, value in state.items()}, path)
    voice = Mock()
    try_each(voice, prepared, [Trial("fp8", "sdpa", compile=False)], [])
    assert voice.send.call_args.args[0].outcome == "rejected"


@pytest.mark.gpu
def test_a_planted_fault_in_the_attention_kernel_falls_back_to_another(prepared, tmp_path, monkeypatch):
    plant(
        tmp_path,
        monkeypatch,
        "warmtalk/kernels/attention/hopper_attend.cu",
        "scale = weight * v_scale",
        "scale = v_scale / 256",
    )
    state, warnings = run_step("prove", prepared)
    assert state.status == "done" and "fp8 with hopper is REJECTED" in warnings
    assert outcomes(prepared)["fp8", "cudnn", True].outcome == "passed"
    assert "hopper" not in restored.load(prepared).dit.attention
