"""Engines on a GPU lose no more than the same rounding does in plain PyTorch, and a restore repairs them in time."""

import gc
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import warmtalk
from bootstrap.restore import worker
from tests.support.budget import tiny_budget
from tests.support.engines import (
    ONE_SPEAKER,
    measure,
    random_inputs,
    scales_for,
    simulated,
    stored_inputs,
    write_calibration,
)
from tests.support.gpu import free_gpu_memory, run_with_peak
from tests.support.reference import CASES, all_frames, assert_as_good_as, psnr, relative_error, values
from tests.support.restore import run_step, small_profile, snapshot
from warmtalk import InputError, Profile
from warmtalk.backends import quantised, reference
from warmtalk.backends.tensorrt import quantisation
from warmtalk.backends.tensorrt.building import build_plans, fp8_output_width, is_all_fp8
from warmtalk.backends.tensorrt.network import input_types
from warmtalk.backends.tensorrt.running import Engine, EngineResources, engine_dit
from warmtalk.config.engine_spec import EngineSpec, timesteps
from warmtalk.config.residency import ALL_RESIDENT
from warmtalk.config.settings import Size
from warmtalk.config.windows import latent_frames
from warmtalk.model.block import BlockContext
from warmtalk.model.layers import attend, split_heads
from warmtalk.model.stem import grid_rope
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.weights.derived.engine_build import BUILD_CONFIG, EngineBuildConfig, installed_tensorrt, plan_path
from warmtalk.weights.derived.workspace_state import WorkspaceState
from warmtalk.weights.stand_in import StandIn

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not installed_tensorrt(), reason="needs TensorRT or TensorRT-RTX")]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("layout", "size", "window", "per_channel"),
    [("tiny", "96x64", 17, True), ("tiny", "96x64", 17, False), ("published", "832x448", 81, True)],
)
@torch.no_grad()
def test_a_block(tmp_path, layout, size, window, per_channel):
    """The error of what a block adds to its input, against fp32."""
    torch.manual_seed(0)
    checkpoint, fit = open_profile_checkpoint(StandIn(layout, CUDA), Profile()), EngineSpec(size, window, [])
    sizes, state = checkpoint.block_sizes, checkpoint.read_block(0, CUDA)
    types = input_types(checkpoint.stem_sizes, fit)
    given = {name: torch.randn(shape, device=CUDA).to(dtype) for name, (dtype, shape) in types.items()}
    width, height = Size.parse(size)
    given |= {"time": given["time"] / 10, "rope": grid_rope((16, latent_frames(window), height // 8, width // 8), CUDA)}

    def added_by(block, dtype):
        x, text, image, audio = (given[name].to(dtype) for name in ("x", "text", "image", "audio"))
        keys = block.text_kv(text, None), block.image_kv(image), block.audio_kv(audio[None])
        return block(x, given["time"], given["rope"], BlockContext(*keys), attend).float() - x

    plain, scales = reference.make_block(sizes, state), {}
    for name in quantised.LINEARS:
        plain.get_submodule(name).register_forward_pre_hook(
            lambda _, x, name=name: scales.update({name: quantisation.input_scale(name, x[0].abs().max())})
        )
    exact = added_by(plain, torch.float32)
    rounded = quantisation.make_simulated_block(sizes, quantisation.quantise_block(state, scales, per_channel), scales)
    expected = relative_error(added_by(rounded, torch.bfloat16), exact)

    build_config = EngineBuildConfig(
        fit, 1, {f"blocks.0.{name}": scale for name, scale in scales.items()}, [], per_channel
    )
    shared = EngineResources(CUDA)
    built = build_plans(tmp_path, checkpoint, build_config, build_config.plans, CUDA)
    before, after = (Engine(plan_path(tmp_path, plan), shared) for plan in built)
    made = before(given, scratch := shared.scratch())
    y = after(given | {"attended": attend(*(split_heads(made[name]) for name in "qkv")).flatten(1)}, scratch)["y"]
    error = relative_error(y.float() - given["x"], exact)
    all_fp8 = is_all_fp8(after.layers(), fit.tokens, fp8_output_width(build_config, 0, sizes))
    print(f"error {error:.4f}, simulated {expected:.4f}; all in FP8: {all_fp8}; scratch {len(scratch):,}")
    assert error <= 1.15 * expected
    assert all_fp8 is not False, after.layers()


@cache
def on_gpu(**profile):
    return warmtalk.load(Profile(tiny=True, backend="reference", **profile))


def build_for(folder, plain, settings, scales):
    fit = EngineSpec(settings.size, settings.window, timesteps(settings.schedule, settings.steps, settings.shift))
    build_config = EngineBuildConfig(fit, len(plain.dit.blocks), scales, [])
    list(build_plans(folder, plain.checkpoint_for(1), build_config, build_config.plans, CUDA))
    (folder / BUILD_CONFIG).write_text(build_config.to_json())
    return build_config


@pytest.mark.parametrize("name", ONE_SPEAKER)
def test_a_whole_case(tmp_path, name):
    plain, inputs = on_gpu(lora_scale=CASES[name]["lora_scale"]), stored_inputs(name)
    build_config = build_for(tmp_path, plain, inputs.settings, scales_for(plain, inputs))
    engines = replace(plain, dit=engine_dit(tmp_path, plain.checkpoint_for(1), CUDA, plain.dit.attentions[0]))
    assert_as_good_as(engines, simulated(plain, build_config), name, inputs)


@pytest.fixture(scope="module")
def tiny_engines(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("engines"), stored_inputs("distilled_timesteps")
    build_for(folder, on_gpu(), inputs.settings, scales_for(on_gpu(), inputs))
    return folder


def test_a_request_that_does_not_fit_goes_to_fp8_or_is_refused(tiny_engines, caplog):
    fitting, other = stored_inputs("distilled_timesteps"), stored_inputs("one_window")
    pipeline = warmtalk.load(Profile(tiny=True), engines=tiny_engines)
    first = all_frames(pipeline.windows(fitting))
    assert "tensorrt backend" in pipeline.describe() and "runs on the fp8" not in caplog.text
    assert psnr(all_frames(pipeline.windows(other)), values("e2e_one_window")["frames"].numpy()) > 20
    assert "fp8 backend" in pipeline.describe() and "this job runs on the fp8 backend" in caplog.text
    assert np.array_equal(all_frames(pipeline.windows(fitting)), first)
    with pytest.raises(InputError, match="use --backend auto"):
        warmtalk.load(Profile(tiny=True, backend="tensorrt"), engines=tiny_engines).windows(other)


def test_engines_make_way_where_both_backends_do_not_fit(tiny_engines, caplog):
    pipeline = warmtalk.load(Profile(tiny=True), engines=tiny_engines)
    budget = tiny_budget(Profile(tiny=True, sizes=("256x256",)), 0)
    room_for_one = replace(budget, gpu=budget.gpu_bytes(budget.usual, ALL_RESIDENT) + pipeline.dit.bytes / 2)
    pipeline.runtime = replace(pipeline.runtime, budget=room_for_one)
    for name in ("one_window", "distilled_timesteps"):
        assert psnr(all_frames(pipeline.windows(stored_inputs(name))), values(f"e2e_{name}")["frames"].numpy()) > 20
        assert "fp8 backend" in pipeline.describe()
    assert caplog.text.count("the engines are unloaded") == 1 and not pipeline.dit.blocks


def test_engines_that_do_not_load_leave_auto_on_fp8(tmp_path, caplog):
    assert warmtalk.load(Profile(tiny=True), engines=tmp_path).dit.backend == "fp8"
    assert "the engines did not load" in caplog.text


def test_the_host_never_waits_for_an_engine(tiny_engines):
    """A graph cannot be recorded across a wait, whether it is PyTorch's or TensorRT's."""
    gc.collect()  # or earlier engines may be freed while it is recorded
    inputs, profile = stored_inputs("distilled_timesteps"), Profile(tiny=True, backend="tensorrt")
    eager, graphed = (
        all_frames(warmtalk.load(replace(profile, cuda_graphs=graphs), engines=tiny_engines).windows(inputs))
        for graphs in (False, True)
    )
    assert np.array_equal(eager, graphed)


def timed(step):
    start = time.perf_counter()
    state, warnings = step()
    assert state.status == "done", state.detail + warnings
    return time.perf_counter() - start


def make_a_window(profile, folder):
    pipeline = warmtalk.load(profile, engines=folder)
    (window,) = pipeline.windows(random_inputs(profile))
    print(f"{pipeline.describe()}: {window.seconds}; PyTorch reserved {window.memory.peak / 1e9:.1f} GB", flush=True)
    assert len(window.frames) == profile.window and window.frames.std() > 0
    assert len(pipeline.dit.blocks) == (3 if profile.tiny else 40)
    assert {engine.resources for engine in pipeline.dit.blocks} == {pipeline.dit.entry.resources}


@pytest.mark.parametrize("size", ["tiny", pytest.param("full", marks=pytest.mark.soak)])
def test_a_restore(tmp_path, monkeypatch, size):
    # The workers draw their stand-in weights too, where a restore would first write 53 GB of them.
    monkeypatch.setattr(worker, "replace", lambda profile, **_: profile)
    monkeypatch.setattr(WorkspaceState, "missing_checkpoint_files", lambda _: [])
    profile = small_profile(tmp_path) if size == "tiny" else Profile(workspace=tmp_path, stand_in=True)
    profile = replace(profile, backend="tensorrt")
    folder = profile.home / "engines"

    def restore():
        return run_step("engines", profile)

    start = time.perf_counter()
    write_calibration(profile, measure(warmtalk.load(replace(profile, backend="reference")), profile))
    calibrating = time.perf_counter() - start
    free_gpu_memory()
    building = timed(restore)
    print(f"calibration {calibrating:.0f} s, a full build with its checks {building:.0f} s")

    _, peak = run_with_peak(make_a_window, profile, folder)
    print(f"at most {peak / 1e9:.1f} GB")

    with (folder / "block0.plan").open("r+b") as short, (folder / "block2.plan").open("r+b") as holed:
        short.truncate(short.seek(0, 2) // 2)
        holed.seek(holed.seek(0, 2) // 2)
        holed.write(bytes(4096))
    before = snapshot(folder)
    timed(restore)
    after = snapshot(folder)
    assert {path.name for path in folder.glob("*.plan") if before[path] != after[path]} == {
        "block0.plan",
        "block2.plan",
    }

    record = folder / "record.json"  # as on a new machine
    record.write_text(record.read_text().replace(", driver ", ", another driver "))
    (profile.home / "digests.json").unlink()
    validating = timed(restore)
    print(f"validation {validating:.0f} s")
    assert all(snapshot(folder)[path] == after[path] for path in folder.glob("*.plan"))
    minutes = 7 if "RTX" in installed_tensorrt() else 18
    if size == "full":  # the peak is that of the whole card, so nothing else may be running on it
        assert (peak <= 48e9, calibrating + building <= 60 * minutes, validating <= 60) == (True, True, True)
