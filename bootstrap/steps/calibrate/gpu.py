"""Measure the layers, and keep one forward with its 16-bit answer."""

from dataclasses import asdict, replace
from pathlib import Path

from safetensors.torch import save_file

from bootstrap.restore.worker import StepChannel
from bootstrap.steps.calibrate import ANSWER, PROBE
from bootstrap.steps.prove.window import sample_inputs
from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError
from warmtalk.model.layers import relative_error
from warmtalk.pipeline.calibration import calibrate
from warmtalk.pipeline.loading import load_on_device


def work(voice: StepChannel, profile: Profile, folder: Path) -> None:
    inputs = sample_inputs(folder, profile)
    profile = replace(profile, backend="reference", attention="auto")
    pipeline = load_on_device(profile, on_block=voice.progress("load the 16-bit model", "blocks"))
    measurements, probe = calibrate(pipeline, inputs, voice.progress("run every preset", "forwards"))
    velocity, _ = probe.run(pipeline.dit)
    if not velocity.isfinite().all():
        raise WeightsError(
            "The 16-bit model gives values that are not finite, so a weights file or a LoRA is at fault."
        )
    # How far apart two equally right 16-bit runs lie: nudge the input by one rounding, and the rest fall differently.
    nudged, _ = replace(probe, latent=probe.latent.bfloat16().float()).run(pipeline.dit)
    probe.save(folder / PROBE)
    save_file({"velocity": velocity.contiguous()}, folder / ANSWER)
    voice.send(asdict(measurements) | {"rounding_error": relative_error(nudged, velocity).item()})
