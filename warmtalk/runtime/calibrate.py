"""Running the 16-bit model on a sample: the forwards that are measured, and the inputs of one for the proof."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmtalk.backends.probe import Probe
from warmtalk.config.engine_spec import timesteps
from warmtalk.config.models import ModelSpec
from warmtalk.config.settings import PRESETS
from warmtalk.pipeline.conditioning import Conditioning
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.request.inputs import Inputs
from warmtalk.runtime.observer import Measurements, Observer

PROBE_TIMESTEP = 800  # about here, the latent is part picture and part noise
MEASURED_SEED, PROBE_SEED = 1, 2


class Calibration(NamedTuple):
    measurements: Measurements
    frames: np.ndarray  # the 16-bit model's window
    probe: Probe  # a forward that was not measured


@torch.no_grad()
def calibrate(pipeline: DevicePipeline, inputs: Inputs, on_progress: Callable[[int, int], None]) -> Calibration:
    """Make the first window of `inputs` on the `reference` backend, and measure its forward passes.

    What the other presets add is covered by one pass each, on that window with noise mixed back in.
    """
    settings, dit = inputs.settings, pipeline.dit
    own = timesteps(settings.schedule, settings.steps, settings.shift)
    further = _further_passes(own, inputs.model)
    total = len(own) + len(further) + 1
    on_progress(0, total)
    pipeline = replace(pipeline, encode=_remembering(pipeline.encode))  # the probe and the window share their picture
    first = first_window_probe(pipeline, inputs)
    with Observer(dit, first.text, first.image) as observer:
        window = next(
            pipeline.windows(
                inputs, on_progress=lambda at: on_progress(int(at.fraction * at.windows * len(own)), total)
            )
        )
        first = replace(first, latent=window.latent.to(pipeline.device))
        for done, (timestep, with_audio) in enumerate(further, len(own) + 1):
            speech = first.speech if with_audio else torch.zeros_like(first.speech)
            _noised(replace(first, speech=speech), timestep, MEASURED_SEED, clean_frames=1).run(dit)
            on_progress(done, total)
    covered = sorted({*own, *(timestep for timestep, _ in further)})
    probe_timestep = min(covered, key=lambda timestep: abs(timestep - PROBE_TIMESTEP))
    probe = _later_window_probe(pipeline, first, window.frames, probe_timestep)
    measurements = observer.measurements(covered)
    on_progress(total, total)
    return Calibration(measurements, window.frames, probe)


def _remembering(encode: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`encode`, which does not repeat its work for equal frames."""
    known: list[tuple[Tensor, int | None, Tensor]] = []

    def encode_once(frames: Tensor, length: int | None = None) -> Tensor:
        for known_frames, known_length, latent in known:
            if known_length == length and known_frames.equal(frames):
                return latent
        known.append((frames, length, latent := encode(frames, length)))
        return latent

    return encode_once


def _further_passes(covered: list[float], model: ModelSpec) -> list[tuple[float, bool]]:
    """Each as (timestep, with audio)."""
    every, guided = set[float](), set[float]()
    for preset in map(PRESETS.__getitem__, model.presets):
        steps = timesteps(preset["schedule"], preset["steps"], preset["shift"])
        every.update(steps)
        guided.update(steps if preset["audio_guidance"] != 1 else ())
    without_audio = [(timestep, False) for timestep in sorted({min(guided), max(guided)})] if guided else []
    return [*without_audio, *((timestep, True) for timestep in sorted(every - {*covered}))]


@torch.no_grad()
def first_window_probe(pipeline: DevicePipeline, inputs: Inputs) -> Probe:
    """All but its latent and its timestep."""
    settings, encoders = inputs.settings, pipeline.encoders
    conditioning = Conditioning(inputs, encoders, pipeline.dit, pipeline.encode, pipeline.device)
    condition, _ = conditioning.window(window_spec := next(inputs.window_specs()))
    text, image = encoders.text(settings.prompt), encoders.image(conditioning.picture[:, 0])
    (speech,), start = conditioning.audio_features(window_spec)
    speech = speech[start : start + settings.window + 2]
    return Probe(torch.empty(0), condition, torch.tensor(0.0), text, image, speech)


def _later_window_probe(pipeline: DevicePipeline, first: Probe, frames: np.ndarray, timestep: float) -> Probe:
    """A step of a window that follows `frames`: it starts on their last ones, with other noise and shifted speech.

    The first window's latent stands for what the earlier steps would have made of the rest.
    """
    motion_frames = min(pipeline.profile.motion_frames, 1 + (len(frames) - 1) // 4 * 4)
    pixels = torch.tensor(frames[-motion_frames:], device=pipeline.device).permute(3, 0, 1, 2) / 127.5 - 1
    motion = pipeline.encode(pixels)[:, : first.latent.shape[1] - 1]
    latent = torch.cat([motion, first.latent[:, motion.shape[1] :]], dim=1)
    later = replace(first, latent=latent, speech=first.speech.roll(len(first.speech) // 2, dims=0))
    return _noised(later, timestep, PROBE_SEED, clean_frames=motion.shape[1])


def _noised(probe: Probe, timestep: float, seed: int, clean_frames: int) -> Probe:
    clean = probe.latent
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed)).to(clean.device)
    latent = torch.cat([clean[:, :clean_frames], clean.lerp(noise, timestep / 1000)[:, clean_frames:]], dim=1)
    return replace(probe, latent=latent, timestep=torch.tensor(timestep))
