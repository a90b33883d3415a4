"""The targets for speed and memory, on an H100 and full-size stand-in weights. `nox -s soak` runs them."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

import warmtalk
from app.bench.measure import WARM_UP, random_inputs, time_windows
from app.cli.bench import as_text
from bootstrap.install.pins import ROOT
from tests.support.gpu import free_gpu_memory, run_with_peak
from warmtalk import Profile, Settings
from warmtalk.config.precision import LINEARS, PrecisionPlan
from warmtalk.config.settings import SAMPLE_RATE
from warmtalk.media.footage import Footage
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.load import load_pipeline, open_weights
from warmtalk.runtime.select import select_runtime
from warmtalk.weights.derived.artifacts import Artifacts

pytestmark = [pytest.mark.gpu, pytest.mark.soak]

BUDGET = 48e9
TIMED = 2  # windows of each job
SHORT_WINDOWS = {"512x512": ("standard", 1.32), "720x416": ("fast", 0.9)}  # the preset, and the limit in seconds


@pytest.fixture(scope="module")
def figures():
    free_gpu_memory()
    command = [sys.executable, "-m", "app", "bench", "--stand-in", "--json"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT))
    print(as_text(found))
    return found | {row["name"]: row for row in found["rows"]}


@pytest.mark.parametrize(("baseline", "times"), [("eager baseline", 3.2), ("compiled baseline", 1.55)])
def test_a_forward(figures, baseline, times):
    assert figures[baseline]["forward_seconds"] >= times * figures["int8"]["forward_seconds"]


def test_a_forwards_error_against_bf16(figures):
    assert 0 < figures["fp8"]["error"] <= 0.067  # a tenth over that of unfused FP8 products with true maxima
    assert 0 < figures["int8"]["error"] <= 0.032  # a tenth over what it is


@pytest.mark.parametrize("backend", ["int8", "fp8"])
def test_a_window(figures, backend):
    assert figures[backend]["window_seconds"] <= 6.15
    assert figures[backend]["stage_seconds"]["decode"] <= 0.5
    assert figures[backend]["peak_gb"] * 1e9 <= BUDGET


def test_int8_is_no_slower_than_fp8(figures):
    assert figures["int8"]["window_seconds"] <= figures["fp8"]["window_seconds"]


def test_our_attention_beats_sageattention(figures):
    pytest.importorskip("sageattention")
    assert figures["attention_ms"]["hopper"] < figures["attention_ms"]["sage"]


def job(size="832x448", windows=TIMED, **settings):
    return random_inputs(Profile(), Settings(size=size, **settings), WARM_UP + windows)


def later_window(pipeline, inputs, label, warm_up=WARM_UP, count=TIMED):
    """Its mean wall time, and the job's peak memory."""
    free_gpu_memory()
    torch.cuda.reset_peak_memory_stats()
    windows = pipeline.windows(inputs)
    assert next(windows).frames.std() > 0
    seconds, stages = time_windows(windows, warm_up - 1, count)
    peak = torch.cuda.max_memory_reserved()
    print(f"{label}: {seconds:.3f} s, {peak / 1e9:.1f} GB;", *(f"{name} {each:.3f}" for name, each in stages.items()))
    return seconds, peak


def short_window(pipeline, size):
    inputs = job(size, window=33, motion_frames=5, preset=SHORT_WINDOWS[size][0], windows=8)
    return later_window(pipeline, inputs, f"{pipeline.dit.backend}, {size}", count=8)[0]


@pytest.mark.parametrize("backend", ["fp8", "int8"])
def test_five_whole_blocks_in_16_bits_cost_under_a_fifth(backend):
    """That is the published practice for this model in FP8, and a guess at what trained weights will need."""
    profile, blocks = Profile(stand_in=True, backend=backend), frozenset([0, 1, 2, 38, 39])
    linears = frozenset(f"blocks.{block}.{name}" for block in blocks for name in LINEARS)
    device = torch.device("cuda", 0)
    free_gpu_memory()
    weights, plans = open_weights(profile, device), {backend: PrecisionPlan(linears, blocks, backend)}
    runtime = select_runtime(profile, DeviceChecks(device, weights), Artifacts(plans=plans))
    pipeline = load_pipeline(profile, runtime, weights, device)
    assert later_window(pipeline, job(), f"{backend}, five blocks in 16 bits", warm_up=2, count=1)[0] <= 1.2 * 6.15


@pytest.fixture(scope="module")
def fp8_short_windows():
    free_gpu_memory()
    pipeline = warmtalk.load(Profile(stand_in=True, backend="fp8"))
    return {size: short_window(pipeline, size) for size in SHORT_WINDOWS}


@pytest.fixture(scope="module")
def pipeline(fp8_short_windows):
    free_gpu_memory()  # each backend is timed with the GPU to itself
    return warmtalk.load(Profile(stand_in=True, backend="int8"))


@pytest.fixture(scope="module")
def still_seconds(pipeline):
    return later_window(pipeline, job(), "one speaker")[0]


@pytest.mark.parametrize("size", SHORT_WINDOWS)
def test_a_short_window(pipeline, fp8_short_windows, size):
    assert short_window(pipeline, size) <= fp8_short_windows[size] <= SHORT_WINDOWS[size][1]


def test_the_fast_preset_takes_little_over_half_as_long(pipeline, still_seconds):
    assert later_window(pipeline, job(preset="fast"), "fast")[0] <= 0.56 * still_seconds


def test_two_speakers_cost_little_more_than_one(pipeline, still_seconds):
    left = np.broadcast_to(np.arange(52) < 20, (28, 52))
    masks = np.stack([left, left[:, ::-1], ~(left | left[:, ::-1])])
    seconds, peak = later_window(pipeline, replace(job(), waveforms=job().waveforms * 2, masks=masks), "two speakers")
    assert seconds <= 1.08 * still_seconds and peak <= BUDGET


def test_dubbing_costs_little_more_than_a_still(pipeline, still_seconds):
    still = job()
    footage = Footage(still.picture, still.picture, still.frames, still.frames, still.settings)
    seconds, peak = later_window(pipeline, replace(still, footage=footage.windows), "dubbing")
    assert seconds <= 1.05 * still_seconds and peak <= BUDGET


def second_window(pipeline):
    _, window = islice(pipeline.windows(job()), 2)
    return window.frames, sum(window.seconds.values())


def second_window_within(gigabytes):
    return second_window(warmtalk.load(Profile(stand_in=True, backend="int8", gpu_memory_gb=gigabytes)))


def test_in_22_gb_a_window_has_the_same_frames_and_takes_little_longer(pipeline, still_seconds):
    free_gpu_memory()
    (frames, seconds), peak = run_with_peak(second_window_within, 22)
    print(f"in 22 GB: {seconds:.2f} s, {peak / 1e9:.1f} GB")
    assert np.array_equal(frames, second_window(pipeline)[0]) and seconds <= 1.15 * still_seconds and peak <= 22e9


def test_720p(pipeline):
    later_window(pipeline, job("1280x704", preset="fast"), "720p", warm_up=1, count=1)


def test_an_hour_of_speech_is_encoded_within_the_budget(pipeline):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    features = pipeline.encoders.audio(0.1 * torch.randn(3600 * SAMPLE_RATE))
    assert features.shape == (90_000, 12, 768) and features.sum().isfinite()
    print(f"an hour: {time.perf_counter() - start:.1f} s, {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")
    assert torch.cuda.max_memory_reserved() <= BUDGET
