"""The `host` step, against nvidia-smi's CSV output and the kernel's files."""

import errno
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bootstrap.install import accelerators
from bootstrap.install.environment import Environment
from bootstrap.install.pins import ROOT
from tests.support.restore import H100, RTX_4090, fake_nvidia_smi, run_step, workspace_state_of
from warmtalk.config.precision import LINEARS
from warmtalk.config.profile import Profile
from warmtalk.system import machine
from warmtalk.system.machine import GB
from warmtalk.weights import manifest
from warmtalk.weights.derived import calibration, engines, prepared

T4 = "1, GPU-0b7e11f4-3c55-4d0a-8f21-6a9c2e7d5b30, Tesla T4, 580.95.05, 15360, 0, 7.5"
A100 = H100.replace("H100 80GB HBM3", "A100-SXM4-80GB").replace("9.0", "8.0")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The step's state on an H100 machine, or one that differs as specified. Its packages are not ours to install."""
    monkeypatch.setattr(Environment, "is_running", lambda _: False)

    def host(smi=H100, code=0, ram=137 * GB, disk=200 * GB, tmpfs=False, visible=None, toolchain=(), **choices):
        fake_nvidia_smi(tmp_path / "bin", monkeypatch, smi, code)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr("bootstrap.steps.host.toolchain_problems", lambda: list(toolchain))
        monkeypatch.setattr(machine, "memory_limit", lambda: ram)
        monkeypatch.setattr(machine, "is_in_memory", lambda path: tmpfs)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=disk))
        return run_step("host", replace(Profile(workspace=tmp_path), **choices))[0]

    return host


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({}, "NVIDIA H100 80GB HBM3 (85.5 GB, driver 580.95.05), 137.0 GB of RAM, 200.0 GB of disk free"),
        ({"smi": H100.replace("81559, 0", "81559, 40000")}, "41.9 GB of the GPU is in use"),
        ({"smi": H100.replace("81559, 0", "[Insufficient Permissions], [N/A]"), "visible": "MIG-1"}, "memory unknown"),
        ({"smi": f"{T4}\n{H100}", "visible": "GPU-5a1c"}, "H100"),
        ({"smi": A100}, "A100"),
        ({}, "the whole model stays on the GPU"),
        ({"smi": RTX_4090, "ram": 64 * GB}, "encoders and 22 of the DiT's blocks are streamed from 22.1 GB"),
        ({"smi": RTX_4090.replace(", 0, 8.9", ", 1500, 8.9"), "ram": 64 * GB}, "25 of the DiT's blocks"),
        ({"smi": RTX_4090.replace(", 0, 8.9", ", 23000, 8.9"), "ram": 64 * GB}, "24.1 GB of the GPU is in use"),
        ({"smi": RTX_4090.replace("8.9", "8.6"), "ram": 64 * GB}, "22 of the DiT's blocks"),
        ({"smi": A100, "backend": "int8"}, "A100"),
        ({"smi": f"{RTX_4090}\n{RTX_4090}", "gpus": 2, "ram": 67 * GB}, "4090"),
        ({"gpu_memory_gb": 35, "ram": 64 * GB}, "the text and picture encoders are streamed"),
        ({"smi": H100.replace("580.95.05", "530.30.02")}, "H100"),
        ({"toolchain": ["No compiler."], "backend": "reference"}, "H100"),
        ({"smi": f"{H100}\n{H100}", "gpus": 2}, "H100"),
        ({"stand_in": True, "tmpfs": True, "disk": 80 * GB}, "H100"),
        ({"smi": "No devices were found", "code": 6, "tiny": True, "ram": 4 * GB, "disk": GB}, "no GPU"),
    ],
)
def test_a_machine_that_is_enough(host, differences, expected):
    state = host(**differences)
    assert (state.status, expected in state.detail) == ("ok", True), state.detail


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"smi": "No devices were found", "code": 6}, "add --tiny"),
        ({"smi": "Failed to initialize NVML: Driver/library version mismatch", "code": 18}, "version mismatch"),
        ({"smi": 'Field "compute_cap" is not a valid field to query.', "code": 2}, "driver is too old"),
        ({"smi": H100.replace("580.95.05", "520.61.05")}, "driver 525.60.13 or later"),
        ({"smi": f"{H100}\n{T4}", "visible": "1,0"}, "needs 18.6 GB of GPU memory, and there is 15.0 GB"),
        ({"smi": T4}, "bf16"),
        ({"smi": f"{H100}\n{T4}", "gpus": 2}, "the Tesla T4 has none"),
        ({"gpu_memory_gb": 17}, "there is 17.0 GB. With `sizes` of up to 576x576 in the profile, it fits"),
        ({"smi": RTX_4090, "sizes": ("1280x704",)}, "81 frames of 1280x704 would run out of memory"),
        ({"smi": RTX_4090, "ram": 32 * GB}, "use 32.0 GB. While calibrating on this GPU, the text and picture"),
        ({"smi": RTX_4090, "ram": 50 * GB}, "a backup from another machine spares that step"),
        ({"smi": f"{RTX_4090}\n{RTX_4090}", "gpus": 2, "ram": 55 * GB}, "While serving on this GPU"),
        ({"gpu_memory_gb": 16, "ram": 32 * GB}, "and 40 of the DiT's blocks are streamed"),
        ({"smi": RTX_4090, "backend": "tensorrt"}, "Engines cannot be streamed"),
        ({"smi": RTX_4090, "cuda_graphs": True}, "cuda_graphs needs room for the whole model"),
        ({"smi": "\n".join([H100] * 8), "gpus": 8, "ram": 64 * GB}, "104.0 GB of RAM is needed"),
        ({"gpus": 2}, "asks for 2 GPUs, and this machine shows 1"),
        ({"smi": f"{H100}\n{T4}", "visible": "0,7,1", "gpus": 2}, "this machine shows 1"),
        ({"smi": A100, "backend": "fp8"}, "needs FP8"),
        ({"smi": A100, "disk": 100 * GB}, "119.6 GB of disk is needed"),
        ({"smi": H100.replace("580.95.05", "530.30.02"), "backend": "tensorrt"}, "needs NVIDIA driver 535"),
        ({"toolchain": ["No compiler."], "disk": GB}, "No compiler. 119.6 GB of disk"),
        ({"visible": ""}, "CUDA_VISIBLE_DEVICES"),
        ({"ram": 16 * GB}, "30.0 GB of RAM is needed, and this process may use 16.0 GB"),
        ({"disk": 100 * GB}, "119.6 GB of disk is needed"),
        ({"disk": 120 * GB, "two_speakers": True}, "129.6 GB of disk is needed"),
        ({"stand_in": True, "tmpfs": True, "ram": 64 * GB}, "files on a tmpfs"),
    ],
)
def test_a_machine_that_is_not(host, differences, expected):
    state = host(**differences)
    assert (state.status, expected in state.detail) == ("failed", True), state.detail


def record_a_calibration(profile, errors=None, static_errors=None):
    """At full size. Every layer is exact, but for the linears with those errors in every block."""
    in_each_format = dict.fromkeys(("int8", "fp8", "bf16", "8-bit"), 0)
    linears = {f"blocks.{block}.{name}": name for block in range(40) for name in LINEARS}
    attentions = [f"blocks.{block}.{name}" for block in range(40) for name in ("self_attn", "cross_attn")]
    report = {
        "timesteps": [1000],
        "linear_errors": {key: dict.fromkeys(in_each_format, (errors or {}).get(it, 0)) for key, it in linears.items()},
        "attention_errors": dict.fromkeys(attentions, dict.fromkeys(in_each_format, in_each_format)),
        "static_scales": dict.fromkeys(linears, 1),
        "static_errors": {key: (static_errors or {}).get(name, 0) for key, name in linears.items()},
    }
    with calibration.new_folder(workspace_state_of(profile)).building() as folder:
        (folder / calibration.REPORT).write_text(json.dumps(report))


def test_the_disk_has_to_take_the_promoted_layers(host, tmp_path):
    """The published weights take 93.3 GB, and the 40 blocks' ffn.0 have 2.8 billion weights."""
    assert "127.6 GB of disk" in host(disk=GB, backend="fp8").detail
    record_a_calibration(Profile(workspace=tmp_path), {"ffn.0": 0.2, "ffn.2": 0.05})
    assert "118.4 GB of disk" in host(disk=GB).detail
    assert "121.3 GB of disk" in host(disk=GB, max_layer_error=0.05).detail


def test_a_lower_limit_needs_room_beside_the_prepared_weights(host, tmp_path):
    record_a_calibration(profile := Profile(workspace=tmp_path), {"ffn.2": 0.05})
    with prepared.building(workspace_state_of(profile)) as folder:
        (folder / prepared.MODEL).write_text(
            '{"format": "int8", "linears_in_16_bits": [], "attentions_in_16_bits": []}'
        )
    assert host(disk=20 * GB).status == "ok"
    assert "118.4 GB of disk" in host(disk=20 * GB, max_layer_error=0.05).detail


def test_the_gpu_has_to_take_the_promoted_layers(host, tmp_path):
    record_a_calibration(Profile(workspace=tmp_path))
    assert host(gpu_memory_gb=44, backend="tensorrt").status == "ok"
    record_a_calibration(Profile(workspace=tmp_path), static_errors={"ffn.0": 1, "ffn.2": 1})
    assert "Engines cannot be streamed, and need 45.3 GB" in host(gpu_memory_gb=44, backend="tensorrt").detail
    assert "22 of the DiT's blocks" in host(smi=RTX_4090).detail
    record_a_calibration(Profile(workspace=tmp_path), {"ffn.0": 1, "ffn.2": 1})
    assert "26 of the DiT's blocks" in host(smi=RTX_4090).detail


def test_only_a_calibration_that_will_be_kept_spares_its_ram(host, tmp_path):
    record_a_calibration(Profile(workspace=tmp_path))
    assert host(smi=RTX_4090, ram=32 * GB).status == "ok"
    assert "While calibrating" in host(smi=RTX_4090, ram=32 * GB, lora_scale=0.5).detail
    (tmp_path / "calibration/record.json").write_text("{")
    assert "While calibrating" in host(smi=RTX_4090, ram=32 * GB).detail


def test_a_calibration_from_a_larger_gpu_may_be_too_large_to_prove_on(host, tmp_path):
    record_a_calibration(Profile(workspace=tmp_path, sizes=("1280x720",)))
    assert host().status == "ok"
    state = host(smi=RTX_4090)
    assert state.status == "failed" and f"delete {tmp_path / 'calibration'}" in state.detail


def test_what_is_there_already_needs_no_disk(host, tmp_path):
    for path in ("prepared/record.json", *(f"weights/{file.path}" for file in manifest.FILES)):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    assert host(disk=0).status == "ok"


def test_tensorrt_needs_disk_where_engines_are_wanted_until_it_is_installed(host, monkeypatch):
    if not (Environment(ROOT).folder / "pyvenv.cfg").exists():
        pytest.skip("needs the project's own environment")
    monkeypatch.setattr(Environment, "is_running", lambda _: True)
    monkeypatch.setattr(machine, "disk_of", lambda path: 0)
    monkeypatch.setattr(accelerators, "is_installed", lambda *_: False)
    assert host(disk=120 * GB).status == "ok"
    assert "TensorRT takes 14.3 GB" in host(disk=130 * GB, backend="tensorrt").detail
    monkeypatch.setattr(engines, "were_built", lambda _: True)
    detail = host(disk=120 * GB).detail
    assert "133.9 GB of disk is needed" in detail and "TensorRT takes 14.3 GB" in detail
    assert host(disk=120 * GB, backend="int8").status == "ok"
    monkeypatch.setattr(accelerators, "is_installed", lambda *_: True)
    assert host(disk=120 * GB).status == "ok"


def test_a_quota_is_a_full_disk_and_the_whole_need_is_named(tmp_path, monkeypatch):
    def exceed(_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr("bootstrap.steps.weights.run", exceed)
    state, _ = run_step("weights", Profile(workspace=tmp_path))
    assert (state.status, "quota is full" in state.detail, "119.6 GB in all" in state.detail) == ("failed", True, True)


@pytest.mark.parametrize("check", [False, True])
def test_a_workspace_that_cannot_be_written(tmp_path, check):
    (tmp_path / "file").touch()
    state, _ = run_step("host", Profile(workspace=tmp_path / "file/workspace", tiny=True), check=check)
    assert (state.status, "cannot be written" in state.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "max"}, 1024 * GB),
        ("0::/", {"memory.max": 64 * GB}, 64 * GB),
        ("0::/pod/box", {"pod/memory.max": 32 * GB, "pod/box/memory.max": "max"}, 32 * GB),
        ("5:cpu:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 8 * GB}, 8 * GB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, 1024 * GB),
    ],
)
def test_ram_is_the_containers_limit(tmp_path, groups, limits, expected):
    files = {"proc/meminfo": "MemTotal:  1000000000 kB\nMemFree: 5 kB", "proc/self/cgroup": groups}
    for path, text in (files | {f"sys/fs/cgroup/{path}": limit for path, limit in limits.items()}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert machine.memory_limit(tmp_path) == expected


@pytest.mark.gpu
def test_nvidia_smi_and_torch_see_the_same_gpu():
    import torch

    gpu = machine.find_gpu()
    assert (gpu.name, gpu.capability) == (torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    assert gpu.memory == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.02)
