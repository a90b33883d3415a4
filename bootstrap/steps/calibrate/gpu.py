"""Measure the layers, and keep the 16-bit model's window and one forward pass with its answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file

from bootstrap.restore.worker import progress_sender, stage
from warmtalk.backends.dit import Dit
from warmtalk.backends.probe import Probe
from warmtalk.config.precision import EightBitFormat, PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, WeightsError
from warmtalk.runtime.calibrate import calibrate
from warmtalk.runtime.device import DeviceChecks, choose_device
from warmtalk.runtime.load import load_pipeline, open_profile_checkpoint
from warmtalk.runtime.prepare import apply_plan, preparing
from warmtalk.runtime.select import select_runtime, select_variant
from warmtalk.runtime.verify import Errors, measure_errors, sample_inputs
from warmtalk.system.machine import HOPPER
from warmtalk.system.process import Parent
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.calibration import ANSWER, FRAMES, PROBE
from warmtalk.weights.derived.guard import choose_plan
from warmtalk.weights.tensors import WeightsFolder

NOT_FINITE = "The 16-bit model gives values that are not finite, so a weights file or a LoRA is at fault."


def calibrate_and_prepare(
    parent: Parent, profile: Profile, folder: Path, prepared: Path | None, format: EightBitFormat, has_fp8: bool
) -> None:
    """Sends "loaded", then lists of the prepared files that are finished, and last the report.

    The plan is known only at the end, so `prepared` is written unpromoted, and corrected.
    """
    with stage(parent, "open the device and the weights"):
        inputs = sample_inputs(profile, profile.default_sizes[0], profile.window, folder)
        profile = replace(profile, backend="reference", attention="auto", gpus=1, cuda_graphs=False)
        device, weights = choose_device(profile), WeightsFolder.of(profile)
        runtime = select_runtime(profile, DeviceChecks(device, weights), Artifacts())
        checkpoint = open_profile_checkpoint(weights, profile)
    label = f"load the 16-bit model and write it in {format.upper()}" if prepared else "load the 16-bit model"
    on_block = progress_sender(parent, label, "blocks")
    with (
        preparing(prepared, checkpoint, PrecisionPlan(format=format)) if prepared else nullcontext(checkpoint) as source
    ):
        pipeline = load_pipeline(profile, runtime, weights, device, on_block, source)
        parent.send("loaded")
        try:
            measurements, frames, probe = calibrate(
                pipeline, inputs, progress_sender(parent, "measure the layers", "forward passes")
            )
        except GenerationError as error:
            raise WeightsError(NOT_FINITE) from error
    report = asdict(measurements)

    def promote() -> None:
        if prepared:
            with stage(parent, "promote layers in the prepared weights"):
                plan = choose_plan(report, format, profile.max_layer_error, has_fp8)
                apply_plan(prepared, checkpoint, plan, device, on_finished=parent.send)

    with ThreadPoolExecutor(1) as pool, stage(parent, "run the proof's forward pass in 16 bits"):
        promoting = pool.submit(promote)
        overall, region = _save_probe(probe, pipeline.dit, folder)
    promoting.result()
    save_file({"frames": torch.from_numpy(frames)}, folder / FRAMES)
    parent.send(report | {"rounding_error": overall, "rounding_region_error": region})


def _save_probe(probe: Probe, dit: Dit, folder: Path) -> Errors:
    """With its answer. Returns how far apart two equally right 16-bit runs are."""
    answer, _ = probe.run(dit)
    if not answer.isfinite().all():
        raise WeightsError(NOT_FINITE)
    probe.save(folder / PROBE)
    save_file({"velocity": answer.contiguous()}, folder / ANSWER)
    # Nudge the input by one rounding, and the rest fall differently.
    nudged, _ = replace(probe, latent=probe.latent.bfloat16().float()).run(dit)
    return measure_errors(nudged, answer)


def precompile(parent: Parent, profile: Profile, part: Literal["dit", "gemm", "vae"], format: EightBitFormat) -> None:
    """Fill the kernel cache while the calibration, which uses no kernel of ours, runs. `prove` reports any fault."""
    checks = DeviceChecks(choose_device(profile), WeightsFolder.of(profile))
    if part == "dit":
        select_variant(replace(profile, backend=format), checks, Artifacts())
    elif part == "vae":
        checks.check_fast_vae()
    elif checks.compute_capability == HOPPER:
        checks.check_hopper_kernels([format])
