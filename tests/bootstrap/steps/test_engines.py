"""Real plans, built with no GPU by TensorRT-RTX: why they go stale, and that their failure stops nothing.

nvidia-smi is made to show a GPU that is not there, so a plan can be built but never loaded.
"""

import errno
import json
import os
import re
import shutil
from dataclasses import replace

import pytest

import warmtalk
from bootstrap.steps import engines
from tests.support.engines import measure, write_calibration
from tests.support.restore import (
    H100,
    context_of,
    delete_checkpoint,
    fake_nvidia_smi,
    flip_a_byte,
    run_step,
    small_profile,
    snapshot,
    workspace_state_of,
)
from warmtalk import UnavailableError
from warmtalk.system.machine import find_gpu
from warmtalk.system.process import ChildError
from warmtalk.weights import layout
from warmtalk.weights.derived.engine_build import (
    BUILD_CONFIG,
    GRAPH,
    EngineBuildConfig,
    answer_path,
    installed_tensorrt,
    plan_path,
)
from warmtalk.weights.derived.engines import BlockTimes, EngineStore, fingerprint
from warmtalk.weights.derived.guard import choose_plan

PLANS = ["block0.plan", "block1.plan", "block2.plan", "entry.plan"]
UNCHECKED = "entry.plan, block0.plan, block1.plan and 1 more not yet checked on this GPU and driver"


@pytest.fixture(scope="module", autouse=True)
def _only_a_pretended_gpu(tmp_path_factory):
    if "RTX" not in (installed_tensorrt() or "") or not isinstance(find_gpu(), str):
        pytest.skip(
            "is for TensorRT-RTX with no GPU; tests/warmtalk/backends/test_tensorrt_gpu.py is for a machine with one"
        )
    with pytest.MonkeyPatch.context() as monkeypatch:
        fake_nvidia_smi(tmp_path_factory.mktemp("bin"), monkeypatch)
        yield


@pytest.fixture(scope="module")
def measured(tiny_pipeline):
    return measure(tiny_pipeline(), small_profile("unused"))


@pytest.fixture(scope="module")
def _built_once(tmp_path_factory, tiny_folder, measured):
    profile = small_profile(tmp_path_factory.mktemp("built"), weights=tiny_folder)
    write_calibration(profile, measured)
    store_of(profile).clear()
    build_the_damaged(profile)
    return profile


@pytest.fixture
def built(_built_once, tmp_path):
    return replace(_built_once, workspace=shutil.copytree(_built_once.workspace, tmp_path / "workspace"))


def store_of(profile):
    return EngineStore(workspace_state_of(profile))


def build_the_damaged(profile):
    engines.build(context_of(profile), store := store_of(profile), store.damaged())


def why(profile, status="needed"):
    state, _ = run_step("engines", profile, check=True)
    assert state.status == status, state.detail
    return state.detail


def test_plans_that_were_never_run_here_are_not_accepted(built):
    assert sorted(path.name for path in (built.home / "engines").glob("*.plan")) == PLANS
    before = snapshot(built.home)
    assert why(built) == UNCHECKED and snapshot(built.home) == before
    with pytest.raises(UnavailableError, match=r"not yet checked.*`warmtalk restore --backend tensorrt`"):
        warmtalk.load(replace(built, backend="tensorrt"))


@pytest.mark.parametrize(("old", "new"), [("GPU-5a1c", "GPU-77aa"), ("580.95.05", "590.1")], ids=["GPU", "driver"])
def test_a_check_counts_on_one_machine_only(built, tmp_path, monkeypatch, old, new):
    build_config = (store := store_of(built)).build_config()
    for plan in build_config.plans:
        store.mark_validated(plan)
    store.set_trial_result(True)
    assert why(built) == f"{BUILD_CONFIG} missing or damaged"
    (store.path / BUILD_CONFIG).write_text(build_config.to_json())
    assert why(built, "ok").startswith("3 engines for 17 frames of 48x32, built by TensorRT-RTX")
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace(old, new))
    assert why(built) == UNCHECKED


def test_another_gpu_model(built, tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("H100 80GB HBM3", "H200"))
    assert why(built) == "the GPU model changed"


def test_another_version_of_tensorrt(built, tmp_path, monkeypatch):
    (about := tmp_path / "site/tensorrt_rtx_cu12_bindings-9.9.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: tensorrt-rtx-cu12-bindings\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(about.parent)
    assert why(built) == "TensorRT's version changed"


def test_another_version_of_the_graph(built, monkeypatch):
    monkeypatch.setattr("warmtalk.weights.derived.engines.GRAPH", GRAPH + 1)
    assert why(built) == "the graph's version changed"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"sizes": ("64x48",)}, "the size or window changed"),
        ({"window": 21}, "the size or window changed"),
        ({"lora_scale": 0.5}, "the LoRA's strength changed"),
    ],
)
def test_another_profile(built, measured, change, said):
    changed = replace(built, **change, backend="tensorrt")
    assert why(changed) == f"{said}, and the calibrate step has to run first"
    assert run_step("calibrate", changed, check=True)[0].status == "needed"
    write_calibration(changed, measured)
    assert why(changed) == said


def test_portrait_and_landscape_share_plans(built, measured):
    write_calibration(upright := replace(built, sizes=("32x48",)), measured)
    assert why(upright) == UNCHECKED


def test_a_further_lora(built):
    assert why(replace(built, loras=(f"{built.weights / layout.LORA}:0.5",))).startswith("the extra LoRAs changed")


@pytest.mark.parametrize("file", [layout.SINGLE_ADAPTER, layout.LORA])
def test_other_weights(built, tmp_path, file):
    moved = replace(built, weights=shutil.copytree(built.weights, tmp_path / "weights"))
    assert why(moved) == UNCHECKED
    flip_a_byte(moved.weights / file)
    assert why(moved).startswith(f"{file} changed")


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("static_scales", "the calibration changed"),
        ("static_errors", "the layers kept in 16 bits changed"),
        ("linear_errors", "the layers kept in 16 bits changed"),
    ],
)
def test_another_calibration(built, measured, table, said):
    figure = {"int8": 0.01, "fp8": 0.5} if table == "linear_errors" else 0.5
    write_calibration(built, measured | {table: measured[table] | {"blocks.1.ffn.2": figure}})
    assert why(built) == said


def test_a_damaged_record(built):
    (built.home / "engines/record.json").write_text(json.dumps({"format": 0}))
    assert "record is damaged" in why(built)


def test_a_truncated_plan_and_one_damaged_in_the_middle_are_rebuilt_alone(built):
    folder = built.home / "engines"
    short, holed = ((folder / name).read_bytes() for name in ("block0.plan", "block2.plan"))
    (folder / "block0.plan").write_bytes(short[:-1000])
    (folder / "block2.plan").write_bytes(holed[: len(holed) // 2] + bytes(4096) + holed[len(holed) // 2 + 4096 :])
    assert why(built) == "block0.plan, block2.plan missing or damaged"
    before = snapshot(folder)
    build_the_damaged(built)
    after = snapshot(folder)
    assert [name for name in PLANS if before[folder / name] != after[folder / name]] == ["block0.plan", "block2.plan"]
    assert why(built) == UNCHECKED
    (folder / "entry.answer").unlink()
    assert why(built) == "entry.plan missing or damaged"


def test_plans_that_do_not_load_stop_nothing_under_auto(built):
    state, warnings = run_step("engines", built)
    assert state.status == "skipped" and "PyTorch sees none" in state.detail and "--backend tensorrt" in state.detail
    assert "Trying one for each matrix" in warnings and "Carrying on without engines" in warnings
    before = snapshot(built.home / "engines")
    assert run_step("engines", built) == (state, "") and snapshot(built.home / "engines") == before
    assert fingerprint(workspace_state_of(built)) is None
    why(replace(built, backend="tensorrt"), "needed")


def test_no_plan_is_blamed_when_the_check_cannot_start(built):
    store_of(built).set_trial_result(True)
    before = snapshot(built.home / "engines")
    state, warnings = run_step("engines", replace(built, backend="tensorrt"))
    assert state.status == "failed" and "PyTorch sees none" in state.detail and "rebuilt" not in warnings
    after = snapshot(built.home / "engines")
    assert all(before[path] == after[path] for path in (built.home / "engines").glob("*.plan"))


def test_a_build_that_overruns_its_time_is_stopped(built, monkeypatch):
    monkeypatch.setattr(engines, "PLAN_TIMEOUT", 0.01)
    state, _ = run_step("engines", replace(built, backend="tensorrt"))
    assert state.status == "failed" and "sent nothing for" in state.detail


def test_where_the_step_does_not_apply(built, tmp_path, monkeypatch):
    assert why(replace(built, backend="fp8"), "skipped") == "the fp8 backend uses no engines"
    assert "first_window" in why(replace(built, first_window=9), "skipped")
    with monkeypatch.context() as patch:
        patch.setattr("warmtalk.weights.derived.engine_build.DISTRIBUTIONS", {})
        assert why(built, "skipped") == "TensorRT is not installed"
        state, _ = run_step("engines", replace(built, backend="tensorrt"))
        assert state.status == "failed" and "TensorRT is not installed" in state.detail
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("9.0", "8.0"))
    assert "has no FP8" in why(built, "skipped")
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, "No devices were found", code=6)
    assert why(built, "skipped") == "it needs a GPU, but nvidia-smi reports: No devices were found"


def test_a_disk_with_no_room_for_them_is_left_alone(built):
    (built.home / "prepared").mkdir()
    with (built.home / "prepared/block0.safetensors").open("wb") as sparse:
        sparse.truncate(shutil.disk_usage(built.home).free + 10**10)
    assert "of disk is needed" in why(built, "skipped")


@pytest.fixture
def unbuilt(built):
    shutil.rmtree(built.paths.engines)
    return built


def fake_worker(monkeypatch, times=None, all_fp8=(True, False), fail_at=None, error=None):
    """Stands in for the GPU's half of the step. `all_fp8` lists the values of per_channel that give FP8."""
    built = []

    def write(folder, plan):
        if len(built) == fail_at:
            raise error
        for path in (plan_path(folder, plan), answer_path(folder, plan)):
            path.write_text(f"plan {plan}")
        built.append(plan)
        return plan

    def run_worker(context, target, folder, build_config, plans, timed=False, timeout=None):
        if target.endswith(":build_trial"):
            write(folder, plans)
            yield build_config.per_channel in all_fp8, times if timed else None
        elif target.endswith(":build"):
            yield from (write(folder, plan) for plan in plans)
        else:
            yield from [None] * (1 + len(plans))

    monkeypatch.setattr(engines, "run_worker", run_worker)
    return built


def test_auto_builds_the_rest_only_if_the_first_engine_wins(unbuilt, tmp_path, monkeypatch):
    made = fake_worker(monkeypatch, BlockTimes(engine=0.0521, fp8=0.0368))
    state, _ = run_step("engines", unbuilt)
    assert state.status == "skipped" and "52.1 ms on an engine and 36.8 ms on fp8, so the other 3" in state.detail
    assert len(made) == 1 and not list(unbuilt.paths.engines.glob("*.plan"))
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("GPU-5a1c", "GPU-77aa"))
    assert run_step("engines", unbuilt)[0] == state and len(made) == 1  # nor on another machine of the same kind

    assert run_step("engines", replace(unbuilt, backend="tensorrt"))[0].status == "done"
    fake_nvidia_smi(tmp_path / "bin", monkeypatch)
    assert why(unbuilt) == UNCHECKED and run_step("engines", unbuilt)[0].status == "done"  # once there, always checked

    shutil.rmtree(unbuilt.paths.engines)
    made = fake_worker(monkeypatch, BlockTimes(engine=0.03, fp8=0.0368))
    state, _ = run_step("engines", unbuilt)
    assert state.status == "done" and "30.0 ms on an engine and 36.8 ms on fp8" in state.detail and len(made) == 4


def test_scales_for_each_matrix_are_judged_by_their_own_error(unbuilt, measured, monkeypatch):
    errors = measured["per_matrix_errors"] | {"blocks.1.ffn.2": 0.5}
    write_calibration(unbuilt, measured | {"per_matrix_errors": errors})
    assert "blocks.1.ffn.2" in store_of(unbuilt).build_config().scales
    fake_worker(monkeypatch, BlockTimes(0.03, 0.04), all_fp8=[False])
    state, _ = run_step("engines", unbuilt)
    assert state.status == "done" and "one scale for each weight matrix" in state.detail
    in_16_bits = measured["static_scales"].keys() - EngineBuildConfig.read(unbuilt.paths.engines).scales.keys()
    assert in_16_bits ^ choose_plan(measured, "fp8", unbuilt.max_layer_error).linears == {"blocks.1.ffn.2"}


def test_engines_that_are_not_all_fp8_are_built_only_by_name(unbuilt, monkeypatch):
    fake_worker(monkeypatch, all_fp8=[])
    state, _ = run_step("engines", unbuilt)
    assert state.status == "skipped" and "did not run all of the large products in FP8" in state.detail
    state, warnings = run_step("engines", replace(unbuilt, backend="tensorrt"))
    assert state.status == "done" and "all the same" in warnings


@pytest.mark.parametrize(("backend", "status"), [("auto", "skipped"), ("tensorrt", "failed")])
def test_a_quota_drops_the_half_built_engines(unbuilt, monkeypatch, backend, status):
    quota = ChildError(f"OSError: {OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))}")
    fake_worker(monkeypatch, BlockTimes(0.03, 0.04), fail_at=2, error=quota)
    state, _ = run_step("engines", replace(unbuilt, backend=backend))
    assert state.status == status and re.search(r"The disk is full.* needs 2\.0 GB in all", state.detail)
    assert [path.name for path in unbuilt.paths.engines.iterdir()] == ["record.json"]


def test_a_full_gpu_is_not_remembered(unbuilt, monkeypatch):
    fake_worker(monkeypatch, fail_at=0, error=ChildError("OutOfMemoryError: CUDA out of memory"))
    state, _ = run_step("engines", unbuilt)
    assert state.status == "skipped" and "the next restore tries again" in state.detail
    why(unbuilt, "needed")


def test_without_the_checkpoint_engines_are_checked_and_are_built_only_by_name(built, tmp_path):
    profile = replace(built, weights=shutil.copytree(built.weights, tmp_path / "weights"))
    delete_checkpoint(profile)
    assert why(profile) == UNCHECKED
    (profile.paths.engines / "block1.plan").unlink()
    assert "not worth fetching" in why(profile, "skipped")
    state, _ = run_step("engines", replace(profile, backend="tensorrt"))
    assert state.status == "failed" and "missing; `warmtalk restore` fetches them" in state.detail
