"""The `int8` and `fp8` backends lose no more than the same rounding does in plain PyTorch."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import cycle, product
from unittest import mock

import numpy as np
import pytest
import torch

import warmtalk
from tests.support.reference import (
    CASES,
    CPU,
    FLASHTALK_CASES,
    all_frames,
    assert_as_good_as,
    case_inputs,
    case_psnr,
    relative_error,
    typical_psnr,
)
from warmtalk import Profile
from warmtalk.backends import quantised, reference
from warmtalk.backends.attention import attention_named
from warmtalk.backends.build import simulated
from warmtalk.config.precision import LINEARS
from warmtalk.kernels import ops
from warmtalk.kernels.attention import hopper
from warmtalk.kernels.attention.hopper_plain import simulate_coverage
from warmtalk.model.block import BlockContext
from warmtalk.model.layers import attend
from warmtalk.model.stem import grid_rope
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.weights.stand_in import StandIn

PLANS = {
    "fp8": dict.fromkeys(LINEARS, "fp8"),
    "int8": dict.fromkeys(LINEARS, "int8"),
    "int8, then fp8": dict(zip(LINEARS, cycle(["int8", "fp8"]))),
    "fp8, then int8": dict(zip(LINEARS, cycle(["fp8", "int8"]))),
    **{f"even linears in {name}": dict.fromkeys(LINEARS[::2], name) for name in ("fp8", "int8")},
    **{f"odd linears in {name}": dict.fromkeys(LINEARS[1::2], name) for name in ("fp8", "int8")},
    "16 bits": {},
}


def coverage_rounded_as_by(attention):
    """Our attention finds each token's speaker from its own 8-bit weights, so its simulation must too."""
    return mock.patch("warmtalk.model.speakers.coverage", simulate_coverage) if attention == "hopper" else nullcontext()


def block_errors(layout, device, grid, attention, formats, outliers=False, speakers=1, fused=None):
    """The error of what a block adds to its input, against fp32: the backend's, and the simulation's."""
    torch.manual_seed(0)
    checkpoint = open_profile_checkpoint(StandIn(layout, device), Profile())
    sizes, state = checkpoint.block_sizes, checkpoint.read_block(1, device)
    frames, rows, columns = grid
    x = torch.randn(frames * rows * columns, sizes.width, device=device)
    if outliers:
        x[:, 7 :: sizes.width // 4] *= 100
    x, time = x.bfloat16(), 0.1 * torch.randn(6, sizes.width, device=device)
    text, image = torch.randn(64, sizes.width, device=device), torch.randn(257, sizes.width, device=device)
    bias, audio = torch.rand(64, device=device), torch.randn(speakers, frames, 32, sizes.audio_width, device=device)
    rope = grid_rope((16, frames, 2 * rows, 2 * columns), device)
    masks = torch.eye(3, device=device)[:, torch.arange(rows * columns) % 3] if speakers == 2 else None

    def run(block, attend, dtype=torch.bfloat16):
        keys = (
            block.text_kv(text.to(dtype), bias),
            block.image_kv(image.to(dtype)),
            block.audio_kv(audio.to(dtype)),
        )
        return block(x.to(dtype), time, rope, BlockContext(*keys, masks), attend).float() - x

    exact = run(reference.make_block(sizes, state), attend, torch.float32)
    rounded = quantised.quantise_block(state, formats)
    if fused is None and device != CPU:
        fused = ops.HOPPER if torch.cuda.get_device_capability(device) == (9, 0) else ops.COMPILED
    fused = fused or ops.PLAIN
    ours = run(quantised.make_block(sizes, rounded, fused), kernel := attention_named(attention, device))
    with coverage_rounded_as_by(attention):
        plain = run(quantised.make_simulated_block(sizes, rounded), kernel.simulate)
    return relative_error(ours, exact), relative_error(plain, exact)


@pytest.mark.parametrize("speakers", [1, 2])
@pytest.mark.parametrize("plan", PLANS)
def test_the_fused_block_with_any_mix_of_formats(plan, speakers):
    ours, plain = block_errors("tiny", CPU, (3, 4, 6), "sdpa", PLANS[plan], speakers=speakers)
    assert ours <= 1.15 * plain
    assert PLANS[plan] or ours < 0.03  # only bf16 is left


@pytest.mark.gpu
@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize(("backend", "attention"), [("int8", "hopper"), ("fp8", "hopper"), ("int8", "cudnn")])
def test_a_full_size_block(hopper_gpu, backend, attention, outliers):
    ours, plain = block_errors("published", torch.device(hopper_gpu), (21, 28, 52), attention, PLANS[backend], outliers)
    print(f"error {ours:.4f}, simulated {plain:.4f}")
    assert ours <= 1.15 * plain


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "variant", [{"speakers": 2}, {"fused": ops.COMPILED}], ids=["two speakers", "portable kernels"]
)
def test_a_full_width_block(hopper_gpu, variant, plan):
    ours, plain = block_errors("published", torch.device(hopper_gpu), (3, 26, 45), "hopper", PLANS[plan], **variant)
    print(f"error {ours:.4f}, simulated {plain:.4f}")
    assert ours <= 1.15 * plain


@cache
def on_gpu(**profile):
    return warmtalk.load(Profile(tiny=True, **profile))


def for_case(name, backend, attention="hopper"):
    model = {"lora_scale": CASES[name]["lora_scale"]} if name in CASES else {"model": "flashtalk"}
    return on_gpu(backend=backend, attention=attention, **model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend", "attention"),
    [*product([*CASES, *FLASHTALK_CASES], ["int8", "fp8"], ["hopper"]), ("two_speakers_boxes", "int8", "cudnn")],
)
def test_a_whole_case(name, backend, attention):
    pipeline = for_case(name, backend, attention)
    with coverage_rounded_as_by(attention):
        assert_as_good_as(pipeline, replace(pipeline, dit=simulated(pipeline.dit)), name, case_inputs(name))


@pytest.mark.gpu
def test_the_cases_are_3_db_closer_to_upstream_on_int8():
    def mean_psnr(backend):
        cases = [*CASES, *FLASHTALK_CASES]
        return np.mean([typical_psnr(for_case(name, backend), name, case_inputs(name), draws=4) for name in cases])

    int8, fp8 = mean_psnr("int8"), mean_psnr("fp8")
    print(f"int8 {int8:.2f} dB, fp8 {fp8:.2f} dB")
    assert int8 >= fp8 + 3


@pytest.mark.gpu
def test_the_reference_backend_on_the_gpu():
    assert case_psnr(on_gpu(backend="reference"), "three_windows") > 40


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["audio_guidance", "two_speakers_boxes"])
def test_cuda_graphs_change_no_frame(name):
    eager, graphed = (all_frames(on_gpu(cuda_graphs=graphs).windows(case_inputs(name))) for graphs in (False, True))
    assert np.array_equal(eager, graphed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["audio_guidance", "two_speakers_boxes"])
def test_keeping_the_folded_audio_changes_no_frame(name, monkeypatch):
    pipeline, folds, fold = on_gpu(), [], ops.COMPILED.fold
    for block in pipeline.dit.blocks:
        monkeypatch.setattr(block, "ops", block.ops._replace(fold=lambda *args: folds.append(1) or fold(*args)))
    kept, folds_when_kept = all_frames(pipeline.windows(case_inputs(name))), len(folds)
    monkeypatch.setattr(quantised, "MAX_FOLDED_BYTES", 0)
    assert np.array_equal(kept, all_frames(pipeline.windows(case_inputs(name))))
    assert folds_when_kept < len(folds) - folds_when_kept


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_gpu")
@pytest.mark.parametrize("name", ["audio_guidance", "two_speakers_boxes"])
def test_on_hopper_no_product_goes_through_pytorchs_fp8_gemm(name, monkeypatch):
    pipeline = on_gpu(backend="fp8")
    monkeypatch.delattr(torch, "_scaled_mm")
    assert pipeline.dit.backend == "fp8" and all_frames(pipeline.windows(case_inputs(name))).std() > 0


@pytest.mark.gpu
def test_the_host_never_waits_before_a_window_is_decoded():
    def encode(*arguments):
        torch.cuda.set_sync_debug_mode(0)
        return on_gpu().encode(*arguments)

    windows = replace(on_gpu(), encode=encode).windows(case_inputs("three_windows"))
    next(windows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert next(windows).index == 1
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.gpu
def test_kernels_that_cannot_run_are_replaced_out_loud(monkeypatch, caplog):
    def refuse(*_):
        raise warmtalk.UnavailableError("No compiler.")

    monkeypatch.setattr(hopper, "_kernels", refuse)
    assert warmtalk.load(Profile(tiny=True)).dit.attention == "cudnn"
    assert "hopper attention cannot run here: No compiler. Falling back" in caplog.text
    monkeypatch.setattr(ops, "check", refuse)
    assert case_psnr(warmtalk.load(Profile(tiny=True)), "distilled_timesteps") > 20
    assert "Falling back to fp8 with cudnn, no kernels" in caplog.text
