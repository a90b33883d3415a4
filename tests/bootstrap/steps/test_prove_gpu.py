"""Our kernels, and the engines, serve only once `prove` has passed them."""

import shutil
from dataclasses import replace

import pytest

import warmtalk
from app.bench.measure import bench
from app.cli.bench import _engines
from app.server.workers.warmup import warm_up
from tests.support.restore import flip_a_byte, outcomes, plant, restore_tiny, run_step
from warmtalk import Settings, UnavailableError
from warmtalk.weights.derived.engine_build import installed_tensorrt
from warmtalk.weights.derived.proof import read_results, write_results

pytestmark = pytest.mark.gpu
needs_tensorrt = pytest.mark.skipif(not installed_tensorrt(), reason="needs TensorRT or TensorRT-RTX")


def test_the_fast_vae_and_the_first_variant_pass_and_nothing_else_is_tried(prepared):
    restore_tiny(prepared, "prove")
    assert list(outcomes(prepared).values()) == ["passed", "passed"]
    assert str(warmtalk.load(prepared).runtime.variant) == "int8 with hopper"


def test_a_planted_fault_in_the_attention_kernel_falls_back_to_another(prepared, tmp_path, monkeypatch):
    plant(tmp_path, monkeypatch, "kernels/attention/hopper_attend.cu", "= weight * v_scale", "= v_scale / 256")
    state, warnings = run_step("prove", prepared)
    assert state.status == "done" and "int8 with hopper is REJECTED" in warnings
    results, chosen = read_results(prepared.paths.proof), warmtalk.load(prepared).runtime.variant
    seconds = {name.split()[0]: it.seconds for name, it in results.items() if name.endswith("alone") and it.seconds}
    candidates = [name for name in seconds if outcomes(prepared).get(f"int8 with {name}") != "rejected"]
    assert {"cudnn", "sdpa"} <= set(seconds) and chosen.attention == min(candidates, key=seconds.get)
    assert results[f"int8 with {chosen.attention}"].outcome == "passed" and chosen.compile


@needs_tensorrt
def test_from_building_to_serving(prepared, caplog):
    restore_tiny(replace(prepared, backend="tensorrt"), "prepare", "engines", "prove")
    results = read_results(prepared.paths.proof)
    (name,) = (each for each in results if each.startswith("tensorrt"))
    assert results[name].outcome == "passed", results
    assert run_step("prove", replace(prepared, backend="fp8"))[0].status == "ok"
    rows = bench(replace(prepared, backend="fp8"), Settings(), 1, False, print, _engines(prepared))["rows"]
    assert [row["name"] for row in rows] == ["fp8", "tensorrt"]
    assert rows[1]["error"] <= 1.5 * rows[0]["error"]

    # On tiny weights either backend may be the faster.
    write_results(prepared.paths.proof, results | {name: replace(results[name], seconds=1e-9)})
    for backend in ("auto", "tensorrt"):
        pipeline = warmtalk.load(replace(prepared, backend=backend))
        assert "tensorrt backend" in warm_up(pipeline, lambda _: None).device
        assert (pipeline.load_fallback is not None, pipeline._fallback) == (backend == "auto", None)

    shutil.move(prepared.paths.proof, kept := prepared.home / "kept")  # so loading proves them, after their baseline
    assert warmtalk.load(replace(prepared, backend="tensorrt")).dit.backend == "tensorrt"
    shutil.move(kept, prepared.paths.proof)
    caplog.clear()

    flip_a_byte(prepared.home / "engines/block1.plan")
    assert warmtalk.load(prepared).dit.backend != "tensorrt"
    assert "Running without the engines" in caplog.text and "out of date" not in caplog.text
    with pytest.raises(UnavailableError, match=r"block1\.plan missing or damaged"):
        warmtalk.load(replace(prepared, backend="tensorrt"))


@needs_tensorrt
def test_auto_times_one_engine_beside_fp8(prepared):
    assert run_step("engines", prepared)[0].detail.startswith("int8 serves")
    restore_tiny(replace(prepared, backend="fp8"), "prepare")
    state, warnings = run_step("engines", prepared)
    assert "ms on an engine and" in state.detail, warnings
    assert len(list(prepared.paths.engines.glob("*.plan"))) == {"done": 4, "skipped": 0}[state.status]
