"""Whole windows on each baseline and backend, one after the other in one process."""

import gc
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from app.bench import baselines
from app.bench.attention import time_attentions
from app.bench.kernels import kernel_flop, kernel_table, profile_kernels
from app.bench.shares import project
from warmtalk.backends.dit import Dit
from warmtalk.backends.probe import Probe
from warmtalk.backends.vae import vae_functions
from warmtalk.config.profile import GPU_COUNTS, TENSORRT, Profile
from warmtalk.config.residency import ALL_RESIDENT
from warmtalk.config.runtime import Runtime, Variant
from warmtalk.config.settings import FPS, SAMPLES_PER_FRAME, Settings, Size
from warmtalk.config.windows import latent_frames
from warmtalk.model.block import BlockSizes
from warmtalk.model.layers import HEAD_WIDTH, relative_error
from warmtalk.model.stem import CONDITION_CHANNELS, LATENT_CHANNELS
from warmtalk.pipeline.conditioning import Encoders
from warmtalk.pipeline.core import DevicePipeline, Window
from warmtalk.pipeline.memory import apply_residency, limit_fragmentation
from warmtalk.pipeline.sampler import guidance_branches
from warmtalk.request.inputs import Inputs
from warmtalk.runtime.device import DeviceChecks, choose_device
from warmtalk.runtime.load import load_dit, load_encoders, open_profile_checkpoint, open_weights
from warmtalk.runtime.select import EIGHT_BIT_BACKENDS, Capabilities, runtime_for, select_runtime
from warmtalk.runtime.tensorrt import engine_bytes
from warmtalk.system.machine import FIRST_WITH_FP8
from warmtalk.system.packages import installed_version
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.engine_build import EngineBuildConfig, installed_tensorrt
from warmtalk.weights.encoders import load_vae

FORMAT = 1
FP8_RATE = 1350e12  # about the best FP8 matrix rate of an H100, in FLOP/s
CROSS_KEYS = 512 + 257 + 32  # the prompt's, the picture's and a frame's audio
WARM_UP = 3  # windows: the first has the job's one-off work, and two whole ones pin host memory and record any graph


def bench(
    profile: Profile,
    settings: Settings,
    windows: int,
    with_baselines: bool,
    announce: Callable[[str], None],
    engines: Path | None = None,
    with_shares: bool = False,
) -> dict:
    """The figures of one run. The baselines are timed over one later window, and the backends over `windows`.

    `engines` is a restore's folder of that name, built from the same weights.
    """
    device = choose_device(profile)
    weights = open_weights(profile, device)
    checks, with_engines = DeviceChecks(device, weights), Artifacts(engines=engines)
    chosen = select_runtime(profile, checks, with_engines if profile.needs_engines else Artifacts())
    chosen = replace(chosen, budget=chosen.loading_budget)  # a benchmark loads no fallback beside engines
    slow = runtime_for(Variant("reference", checks.sixteen_bit_attention(), False), profile, checks, Artifacts())
    checkpoint = open_profile_checkpoint(weights, profile)
    inputs = random_inputs(profile, settings, WARM_UP + windows + 1)  # the last is for the profiler
    for_slow, for_chosen = (
        it.budget.residency(inputs.workload) if it.budget else ALL_RESIDENT for it in (slow, chosen)
    )
    limit_fragmentation(chosen.budget)
    if for_chosen != ALL_RESIDENT:
        announce(f"The GPU has no room for the whole model, so {for_chosen}.")
    announce("Loading")
    encoders, vae = load_encoders(weights, device), load_vae(weights, device)
    probe = _probe(inputs, encoders, device)

    def plain() -> Dit:
        apply_residency(replace(for_slow, blocks=frozenset()), encoders, [], device)
        return load_dit(slow, checkpoint, device, offloaded=for_slow.blocks)

    announce("Running the reference forward that errors are measured against")
    answer, _ = probe.run(plain())
    contenders: list[tuple[Callable[[], Dit], Runtime]] = []
    if with_baselines and for_slow.blocks:
        announce("Leaving out the baselines, which need room for the whole 16-bit DiT.")
    elif with_baselines:
        contenders.append((lambda: baselines.eager(plain()), slow))
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= FIRST_WITH_FP8:
            contenders.append((lambda: baselines.compiled(plain()), slow))
    if profile.backend == "auto" and chosen.backend != "reference":
        contenders.append((plain, slow))
        hardware = Capabilities.of(checks.compute_capability, Artifacts()).hardware
        for backend in [name for name in hardware if name != chosen.backend]:
            other = runtime_for(chosen.variant._replace(backend=backend), profile, checks, Artifacts())
            contenders.append((partial(load_dit, other, checkpoint, device, offloaded=for_chosen.blocks), other))
    if not chosen.engines:
        contenders.append((partial(load_dit, chosen, checkpoint, device, offloaded=for_chosen.blocks), chosen))
    whole = replace(inputs, settings=replace(inputs.settings, first_window=inputs.settings.window))  # as engines need
    if engines:
        spec = EngineBuildConfig.read(engines).spec
        if chosen.engines:
            spec.require(whole.settings, 1)
        if why := spec.why_unsupported(whole.settings, 1):
            announce(f"Leaving out tensorrt: the engines {why}.")
        else:
            on_engines = runtime_for(chosen.variant.with_engines(), profile, checks, with_engines)
            contenders.append((partial(load_dit, on_engines, checkpoint, device), chosen))

    tokens = probe.tokens
    floor = checkpoint.blocks * _block_flop(checkpoint.block_sizes, tokens) / FP8_RATE
    rows, shares = [], []
    for build, runtime in contenders:
        dit = build()
        announce(f"Timing {dit.backend}")
        is_baseline = runtime is slow
        own = replace(profile, cuda_graphs=False) if is_baseline else profile
        encode, decode = vae_functions(vae, runtime.fast_vae, runtime.fp16_vae_encoder)
        pipeline = DevicePipeline(own, device, encoders, dit, encode, decode, lambda _: checkpoint, runtime=runtime)
        has_fixed_shape = dit.backend == TENSORRT
        job = whole if has_fixed_shape else inputs
        warm_up, timed = (1, 1) if is_baseline else (WARM_UP, windows)
        rows.append(_measure(pipeline, job, warm_up, timed, probe, answer, floor))
        if with_shares and runtime is chosen and not has_fixed_shape:
            announce("Timing one rank's share")
            shares = [project(pipeline, whole, gpus) for gpus in GPU_COUNTS[1:]]
        del dit, pipeline
        gc.collect()
    heads = checkpoint.block_sizes.width // HEAD_WIDTH
    return {
        "format": FORMAT,
        "machine": _machine(device) | ({"engines by": str(installed_tensorrt())} if engines else {}),
        "model": profile.model,
        "weights": "tiny" if profile.tiny else "stand-in" if profile.stand_in else str(profile.weights_folder),
        "size": inputs.settings.size,
        "window": inputs.settings.window,
        "motion_frames": inputs.settings.motion_frames,
        "preset": inputs.settings.preset,
        "video_seconds_a_window": inputs.settings.new_frames / FPS,
        "tokens": tokens,
        "cuda_graphs": profile.cuda_graphs,
        "streamed_blocks": len(for_chosen.blocks),
        "floor_seconds": floor,
        "rows": rows,
        "shares": shares,
        "attention_ms": time_attentions(tokens, heads, device, announce) if device.type == "cuda" else {},
    }


def _measure(
    pipeline: DevicePipeline,
    inputs: Inputs,
    warm_up: int,
    windows: int,
    probe: Probe,
    answer: torch.Tensor,
    floor: float,
) -> dict[str, Any]:
    on_gpu = pipeline.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    error = relative_error(probe.run(pipeline.dit)[0], answer).item()

    results = pipeline.windows(inputs)
    window, by_stage = time_windows(results, warm_up, windows)
    forwards = inputs.settings.steps * len(guidance_branches(inputs.settings))
    forward = by_stage["denoise"] / forwards
    peak_gb = (torch.cuda.max_memory_reserved() + engine_bytes(pipeline.dit)) / 1e9 if on_gpu else None
    kernels = []
    if on_gpu and pipeline.dit.backend in EIGHT_BIT_BACKENDS:
        cross_keys = len(probe.text) + len(probe.image)
        by_block = kernel_flop(pipeline.dit.backend, pipeline.dit.blocks[0].sizes, probe.tokens, cross_keys)
        flop = {name: each * len(pipeline.dit.blocks) * forwards for name, each in by_block.items()}
        kernels = kernel_table(profile_kernels(partial(next, results)), flop)
    return {
        "name": pipeline.dit.backend,
        "attention": pipeline.dit.attention,
        "windows": windows,
        "forward_seconds": forward,
        "over_floor": forward / floor if on_gpu else None,
        "window_seconds": window,
        "frames_a_second": inputs.settings.new_frames / window,
        "stage_seconds": by_stage,
        "peak_gb": peak_gb,
        "error": error,
        "kernels": kernels,
    }


def time_windows(windows: Iterator[Window], warm_up: int, count: int) -> tuple[float, dict[str, float]]:
    """The mean wall time of `count` windows in a row, and the mean seconds of each stage."""
    for _ in range(warm_up):
        next(windows)
    start = time.perf_counter()
    stages = [next(windows).seconds for _ in range(count)]
    seconds = (time.perf_counter() - start) / count
    return seconds, {stage: fmean(each[stage] for each in stages) for stage in stages[0]}


def random_inputs(profile: Profile, asked: Settings, windows: int) -> Inputs:
    """A job of random pixels and noise, in which that many `windows` have another after them. The first is short."""
    settings = asked.resolved(profile, profile.default_sizes[0])
    if not profile.model_spec.has_fixed_window:
        settings = replace(settings, first_window=settings.motion_frames + 4)
    frames = settings.first_window + windows * settings.new_frames
    width, height = Size.parse(settings.size)
    random = np.random.default_rng(0)
    picture = random.integers(0, 256, (height, width, 3), dtype=np.uint8)
    speech = 0.1 * random.standard_normal(frames * SAMPLES_PER_FRAME, dtype=np.float32)
    return Inputs(settings, frames, lambda _: picture, (speech,), model=profile.model_spec)


@torch.no_grad()
def _probe(inputs: Inputs, encoders: Encoders, device: torch.device) -> Probe:
    width, height = Size.parse(inputs.settings.size)
    shape = LATENT_CHANNELS + CONDITION_CHANNELS, latent_frames(inputs.settings.window), height // 8, width // 8
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    text, image = encoders.text(inputs.settings.prompt), encoders.image(noise[:3, 0].tanh())
    speech = encoders.audio(torch.from_numpy(inputs.waveforms[0]))
    return Probe(noise[:LATENT_CHANNELS], noise[LATENT_CHANNELS:], torch.tensor(937.5), text, image, speech)


def _block_flop(sizes: BlockSizes, tokens: int) -> float:
    """As the model is written: eight square linears, the feed-forward pair, and the attentions."""
    return 2 * tokens * sizes.width * (8 * sizes.width + 2 * sizes.ffn_width + 2 * (tokens + CROSS_KEYS))


def _machine(device: torch.device) -> dict[str, str]:
    found = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"}
    found |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: metadata.version(name) for name in ("triton", "transformers")}
    sage = installed_version("sageattention")  # the package index has only version 1, which is much slower than 2
    return found | ({"sageattention": sage} if sage else {})
