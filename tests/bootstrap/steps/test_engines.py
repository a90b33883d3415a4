"""Real plans, built with no GPU by TensorRT-RTX: why they go stale, and that their failure stops nothing.

nvidia-smi is made to show a GPU that is not there, so a plan can be built but never loaded.
"""

import json
import shutil
from dataclasses import replace

import pytest

from bootstrap import restored
from bootstrap.steps import engines
from tests.support.engines import context_of, measure, write_calibration
from tests.support.restore import H100, fake_nvidia_smi, flip_a_byte, run_step, small_profile, snapshot
from warmtalk import UnavailableError
from warmtalk.backends.tensorrt import library
from warmtalk.backends.tensorrt.recipe import RECIPE
from warmtalk.system.machine import find_gpu
from warmtalk.weights import layout

PLANS = ["block0.plan", "block1.plan", "block2.plan", "entry.plan"]
UNCHECKED = "entry.plan, block0.plan, block1.plan and 1 more not yet checked on this GPU and driver"


@pytest.fixture(scope="module", autouse=True)
def _only_a_pretended_gpu(tmp_path_factory):
    if "RTX" not in (library.installed() or "") or not isinstance(find_gpu(), str):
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
    plans_of(profile).start_over()
    build_the_damaged(profile)
    return profile


@pytest.fixture
def built(_built_once, tmp_path):
    return replace(_built_once, workspace=shutil.copytree(_built_once.workspace, tmp_path / "workspace"))


def plans_of(profile):
    return engines._plans(context := context_of(profile), find_gpu(), engines.recipe_of(context))


def build_the_damaged(profile):
    plans, recipe = plans_of(profile), engines.recipe_of(context_of(profile))
    engines.build(context_of(profile), plans, recipe, plans.damaged(recipe.plans))


def why(profile, status="needed"):
    state, _ = run_step("engines", profile, check=True)
    assert state.status == status, state.detail
    return state.detail


def test_plans_that_were_never_run_here_are_not_accepted(built):
    assert sorted(path.name for path in (built.home / "engines").glob("*.plan")) == PLANS
    before = snapshot(built.home)
    assert why(built) == UNCHECKED and snapshot(built.home) == before
    with pytest.raises(UnavailableError, match=r"not yet checked.*`warmtalk restore --backend tensorrt`"):
        restored.load(replace(built, backend="tensorrt"))


@pytest.mark.parametrize(("old", "new"), [("GPU-5a1c", "GPU-77aa"), ("580.95.05", "590.1")], ids=["GPU", "driver"])
def test_a_check_holds_on_one_machine_only(built, tmp_path, monkeypatch, old, new):
    plans, recipe = plans_of(built), engines.recipe_of(context_of(built))
    for plan in recipe.plans:
        plans.validated(plan)
    plans.settle_scales(True)
    assert why(built) == f"{RECIPE} missing or damaged"
    (plans.folder / RECIPE).write_text(recipe.to_json())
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
    monkeypatch.setattr(engines, "GRAPH", engines.GRAPH + 1)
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
    changed = replace(built, **change)
    assert why(changed) == f"{said}, and they follow calibrate, which does not hold"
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
    write_calibration(built, measured | {table: measured[table] | {"blocks.1.ffn.2": 0.5}})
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
    assert engines.fingerprint(context_of(built)) is None
    why(replace(built, backend="tensorrt"), "needed")


def test_no_plan_is_blamed_when_the_check_cannot_start(built):
    plans_of(built).settle_scales(True)
    before = snapshot(built.home / "engines")
    state, warnings = run_step("engines", replace(built, backend="tensorrt"))
    assert state.status == "failed" and "PyTorch sees none" in state.detail and "rebuilt" not in warnings
    after = snapshot(built.home / "engines")
    assert all(before[path] == after[path] for path in (built.home / "engines").glob("*.plan"))


def test_a_build_that_overruns_its_time_is_stopped(built, monkeypatch):
    monkeypatch.setattr(engines, "PATIENCE", 0.01)
    state, _ = run_step("engines", replace(built, backend="tensorrt"))
    assert state.status == "failed" and "was stopped" in state.detail


def test_where_the_step_does_not_apply(built, tmp_path, monkeypatch):
    assert why(replace(built, backend="fp8"), "skipped") == "the fp8 backend uses no engines"
    assert "first_window" in why(replace(built, first_window=9), "skipped")
    with monkeypatch.context() as patch:
        patch.setattr(library, "_DISTRIBUTIONS", {})
        assert why(built, "skipped") == "TensorRT is not installed"
        state, _ = run_step("engines", replace(built, backend="tensorrt"))
        assert state.status == "failed" and "TensorRT is not installed" in state.detail
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("9.0", "8.0"))
    assert "has no FP8" in why(built, "skipped")
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, "No devices were found", code=6)
    assert why(built, "skipped") == "it needs a GPU, but nvidia-smi says: No devices were found"


def test_a_disk_with_no_room_for_them_is_left_alone(built):
    (built.home / "prepared").mkdir()
    with (built.home / "prepared/block0.safetensors").open("wb") as sparse:
        sparse.truncate(shutil.disk_usage(built.home).free + 10**10)
    assert "of disk is needed" in why(built, "skipped")
