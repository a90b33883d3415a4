"""Engines serve only once `prove` has passed them. Unlike the tests of the engines alone, these write a video."""

from dataclasses import replace

import pytest

from app.bench.measure import bench
from app.cli.bench import _engines
from app.server.workers.warmup import warm
from bootstrap import restored
from tests.support.restore import flip_a_byte, restore_tiny, run_step
from warmtalk import UnavailableError
from warmtalk.backends.tensorrt import library
from warmtalk.weights.verdict import read_verdict

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not library.installed(), reason="needs TensorRT or TensorRT-RTX")]


def test_from_building_to_serving(prepared, monkeypatch, caplog):
    restore_tiny(prepared, "engines", "prove")
    proof = prepared.home / "proof"
    trials = read_verdict(proof)
    engines = [trial for trial in trials if trial.backend == "tensorrt"]
    assert engines and all(trial.outcome == "passed" for trial in engines), trials
    assert (proof / "tensorrt/window.mp4").exists()
    assert run_step("prove", replace(prepared, backend="fp8"))[0].status == "ok"
    rows = bench(prepared, None, 1, False, print, _engines(prepared))["rows"]
    assert [row["name"] for row in rows] == ["reference", "fp8", "tensorrt"]
    assert rows[2]["error"] <= 1.5 * rows[1]["error"]

    # On tiny weights any backend may be the fastest.
    monkeypatch.setattr(restored, "read_verdict", lambda _: sorted(trials, key=lambda trial: trial not in engines))
    for backend in ("auto", "tensorrt"):
        pipeline = restored.load(replace(prepared, backend=backend))
        assert "tensorrt backend" in warm(pipeline, lambda _: None).device
        assert (pipeline.load_fp8 is not None, pipeline._fp8) == (backend == "auto", None)

    flip_a_byte(prepared.home / "engines/block1.plan")
    assert restored.load(prepared).dit.backend != "tensorrt"
    assert "Running without the engines" in caplog.text and "unproved" not in caplog.text
    with pytest.raises(UnavailableError, match=r"block1\.plan missing or damaged"):
        restored.load(replace(prepared, backend="tensorrt"))
