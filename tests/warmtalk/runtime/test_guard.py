"""On weights with a trained model's troubles, the plan promotes what it must, and holds on inputs it never saw."""

import time
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from tests.support.engines import random_inputs
from tests.support.gpu import free_gpu_memory
from tests.support.reference import CPU, PORTRAIT, SPEECH
from warmtalk import Profile, Settings, read_inputs
from warmtalk.backends.attention import ATTENTIONS
from warmtalk.backends.build import quantised_dit, simulated
from warmtalk.backends.vae import vae_functions
from warmtalk.config.precision import PrecisionPlan
from warmtalk.kernels.attention import hopper
from warmtalk.kernels.ops import PLAIN
from warmtalk.model.layers import relative_error, rms_norm, split_heads
from warmtalk.runtime import observer
from warmtalk.runtime.calibrate import calibrate, first_window_probe
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.load import load_dit, load_pipeline
from warmtalk.runtime.observer import centred, centred_attention, worst_head_error
from warmtalk.runtime.select import select_runtime
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.guard import MARGIN, choose_plan, describe, holds, remaining_errors
from warmtalk.weights.encoders import load_vae
from warmtalk.weights.stand_in import StandIn

TINY = Profile(tiny=True, backend="reference", window=17, motion_frames=5)
LIMIT = TINY.max_layer_error


def load_hard(profile, device):
    weights = StandIn(profile.layout_name, device, hard=True)
    return load_pipeline(profile, select_runtime(profile, DeviceChecks(device, weights), Artifacts()), weights, device)


def calibrated(pipeline, **settings):
    return calibrate(pipeline, random_inputs(pipeline.profile, **settings), lambda *_: None)


@pytest.fixture(scope="module")
def hard():
    return load_hard(TINY, CPU)


@pytest.fixture(scope="module")
def calibration(hard):
    return calibrated(hard)


@pytest.fixture(scope="module")
def report(calibration):
    return asdict(calibration.measurements)


@torch.no_grad()
def attention_errors(pipeline, plan, inputs):
    """Of every attention of the planned model, whole, given what the 16-bit model's blocks get during `inputs`."""
    exact, probe, errors = pipeline.dit, first_window_probe(pipeline, inputs), {}
    planned = simulated(quantised_dit(pipeline.checkpoint_for(1), CPU, ATTENTIONS["sdpa"], PLAIN, plan=plan))
    contexts = [list(zip(dit.text_kv(probe.text), dit.image_kv(probe.image), strict=True)) for dit in (planned, exact)]

    def keep(name, actual, expected):
        errors[name] = max(errors.get(name, 0), worst_head_error(actual, expected).item())

    def on_block(index, block, arguments):
        x, time, rope, *_ = arguments
        q, k, v = planned.blocks[index].pre_attention(x.bfloat16(), block.modulate(time.float()), rope)
        attended = centred_attention(q, k, v) if index in plan.attentions else hopper.simulate(q, k, centred(v))
        keep(
            f"blocks.{index}.self_attn",
            attended,
            centred_attention(*block.pre_attention(x, block.modulate(time), rope)),
        )

    def on_cross_query(index, _, arguments, output):
        (x,), norm = arguments, exact.blocks[index].cross_attn.norm_q
        queries = planned.blocks[index].cross_attn.q(x.bfloat16()), output
        attended = (
            sum(centred_attention(split_heads(rms_norm(q, norm.weight)), *kv) for kv in context[index])
            for q, context in zip(queries, contexts, strict=True)
        )
        keep(f"blocks.{index}.cross_attn", *attended)

    watched = deepcopy(exact)
    for index, block in enumerate(watched.blocks):
        block.register_forward_pre_hook(partial(on_block, index))
        block.cross_attn.q.register_forward_hook(partial(on_cross_query, index))
    next(replace(pipeline, dit=watched).windows(inputs))
    return errors


def test_the_hard_stand_ins_have_huge_channels_and_tokens_in_some_blocks_only(report):
    ranges = report["ranges"]
    assert ranges["blocks.0.self_attn.qkv"] < 10 < 30 < ranges["blocks.1.self_attn.qkv"]
    assert ranges["blocks.2.self_attn.qkv"] > 1000 and ranges["blocks.1.ffn.2"] > 30 * ranges["blocks.0.ffn.2"]


@pytest.mark.parametrize("format", ["int8", pytest.param("fp8", marks=pytest.mark.soak)])
def test_the_plans_attentions_hold_on_another_picture_prompt_speech_size_and_seed(hard, report, format):
    settings = Settings(size="64x48", prompt="two people sing in a room", seed=7, steps=2)
    unseen = read_inputs(PORTRAIT, SPEECH, settings, TINY)
    guarded = attention_errors(hard, choose_plan(report, format, LIMIT), unseen)
    assert len(guarded) == 6 and max(guarded.values()) <= LIMIT, guarded
    unguarded = attention_errors(hard, PrecisionPlan(format=format), unseen)
    assert min(unguarded["blocks.2.self_attn"], unguarded["blocks.2.cross_attn"]) > 1.5 * LIMIT


def test_only_what_needs_it_is_promoted_and_to_fp8_where_that_will_do(report):
    plan = choose_plan(report, "int8", LIMIT)
    assert set(plan.formats(0).values()) == {"int8"} and len(plan.formats(0)) == 10
    in_fp8 = choose_plan(report, "fp8", LIMIT)
    assert "blocks.1.self_attn.qkv" in in_fp8.linears and 1 not in in_fp8.attentions  # the cheaper of the two
    assert plan.fp8_linears == {"blocks.2.ffn.0"}
    without_fp8 = choose_plan(report, "int8", LIMIT, has_fp8=False)
    assert without_fp8 == replace(plan, linears=plan.linears | plan.fp8_linears, fp8_linears=frozenset())
    worst = max(remaining_errors(report, plan).values())
    assert MARGIN * worst <= LIMIT and f"int8 is {worst:.1%} off" in describe(report, plan)
    assert "1 of 30 linears promoted to FP8 (blocks.2.ffn.0)" in describe(report, plan)


def test_another_limit_needs_no_other_calibration(report):
    nothing, usual, lax = (choose_plan(report, "fp8", limit) for limit in (0, LIMIT, 1))
    assert not nothing.formats(0) and nothing.attentions == {0, 1, 2} and lax == PrecisionPlan()
    assert holds(report, nothing, LIMIT) and holds(report, usual, LIMIT) and not holds(report, lax, LIMIT)


def test_a_fault_in_q_is_caught_where_the_linear_and_the_kernel_each_look_right(tiny_pipeline, monkeypatch):
    """One head's queries lean hard on a channel that is always zero, so their other weights round coarsely."""
    monkeypatch.setattr(observer, "SAMPLED_HEADS", 1)  # as at full size, the forwards take the heads in turn
    pipeline = replace(tiny_pipeline(), profile=TINY, dit=deepcopy(tiny_pipeline().dit))
    block = pipeline.dit.blocks[1]
    block.self_attn.qkv.register_forward_pre_hook(lambda _, arguments: arguments[0].index_fill(1, torch.tensor(3), 0))
    block.self_attn.qkv.weight[128:256, 3] = 20
    report = asdict(calibrated(pipeline).measurements)
    assert report["linear_errors"]["blocks.1.self_attn.qkv"]["int8"] < LIMIT / MARGIN
    assert report["attention_errors"]["blocks.1.self_attn"]["bf16"]["8-bit"] < LIMIT / MARGIN
    assert report["attention_errors"]["blocks.1.self_attn"]["int8"]["8-bit"] > LIMIT
    plan = choose_plan(report, "int8", LIMIT)
    assert plan.linears | plan.fp8_linears == {"blocks.1.self_attn.qkv"} and not plan.attentions


def test_a_neuron_with_a_huge_bias_does_not_save_its_linear_from_promotion(hard):
    pipeline = replace(hard, dit=deepcopy(hard.dit))
    ffn = pipeline.dit.blocks[2].ffn
    ffn[0].bias[10], ffn[2].weight[:, 10] = 1000, 0
    assert "blocks.2.ffn.0" in choose_plan(asdict(calibrated(pipeline).measurements), "int8", LIMIT).fp8_linears


def test_the_probe_starts_on_the_last_frames_of_the_measured_window(hard, calibration):
    last = torch.tensor(calibration.frames[-TINY.motion_frames :]).permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(calibration.probe.latent[:, :2], hard.encode(last))


@pytest.mark.soak
@pytest.mark.parametrize("size", ["tiny", pytest.param("full", marks=pytest.mark.gpu)])
def test_what_each_backend_promotes_and_what_it_then_costs(size):
    """Run it with -s. At full size it needs an 80 GB card. It calibrates on a short window, and times the default."""
    device = CPU if size == "tiny" else torch.device("cuda", 0)
    profile = TINY if size == "tiny" else Profile(stand_in=True, backend="reference")
    free_gpu_memory()
    pipeline, start = load_hard(profile, device), time.perf_counter()
    measurements, _, probe = calibrated(pipeline, window=min(profile.window, 33))
    answer, _ = probe.run(pipeline.dit)
    report, weights = asdict(measurements), StandIn(profile.layout_name, device, hard=True)
    print(f"\ncalibrated in {time.perf_counter() - start:.1f} s")
    nudged, _ = replace(probe, latent=probe.latent.bfloat16().float()).run(pipeline.dit)
    print(f"the 16-bit model is {relative_error(nudged, answer):.4f} off itself after one rounding of its input")

    plans = {format: choose_plan(report, format, LIMIT) for format in ("int8", "fp8")}
    for format, plan in plans.items():
        pipeline.dit = None  # the GPU has room for one at a time
        free_gpu_memory()
        runtime = select_runtime(replace(profile, backend=format), DeviceChecks(device, weights), Artifacts(plans))
        pipeline.runtime = replace(runtime, budget=None)
        pipeline.dit = load_dit(runtime, pipeline.checkpoint_for(1), device)
        pipeline.encode, pipeline.decode = vae_functions(
            load_vae(weights, device), runtime.fast_vae, runtime.fp16_vae_encoder
        )
        velocity, _ = probe.run(pipeline.dit)
        *_, later = pipeline.windows(
            replace(inputs := random_inputs(profile), frames=2 * inputs.frames - profile.motion_frames)
        )
        print(
            f"{format}: {len(plan.linears)} linears in 16 bits, {len(plan.fp8_linears)} in FP8, "
            f"{len(plan.attentions)} attentions in 16 bits; a forward is "
            f"{relative_error(velocity, answer):.4f} off; a later window takes {sum(later.seconds.values()):.2f} s"
            f"\n  {describe(report, plan)}"
        )
        assert holds(report, plan, LIMIT) and velocity.isfinite().all()
        assert 0 < len(plan.linears) < len(report["linear_errors"])
    assert len(plans["int8"].linears) < len(plans["fp8"].linears)
