"""Whether a variant of the DiT, or the fast VAE, gives the right result. docs/concepts/proof.md has the bounds."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from warmtalk.backends.attention import fastest_attention
from warmtalk.backends.build import simulated
from warmtalk.backends.dit import Dit
from warmtalk.backends.probe import Probe
from warmtalk.backends.vae import vae_functions
from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.residency import MemoryBudget
from warmtalk.config.settings import Settings
from warmtalk.errors import UnavailableError, describe
from warmtalk.model.vae import Vae
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.pipeline.memory import apply_residency
from warmtalk.request.inputs import Inputs, read_inputs
from warmtalk.runtime.device import DeviceChecks, tf32_products
from warmtalk.weights.derived import calibration, proof
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import Candidate, CheckResult, has_passed, is_transient, vae_candidate
from warmtalk.weights.encoders import load_vae

Errors = tuple[float, float]  # over the whole result, and in its worst region

MARGINS = (1.5, 2.0)  # over the errors of the same rounding in plain PyTorch. A maximum varies more than a mean
CEILINGS = (0.4, 0.8)  # a fault in the prepared weights, or a model that 8 bits ruin, would raise its own baseline
VAE_BOUNDS = (0.05, 0.1)  # bf16 costs about a fifth of these
REGIONS_PER_SIDE = 10


def measure_errors(actual: Tensor, expected: Tensor) -> Errors:
    """Relative RMS errors of [channels, frames, height, width].

    A region is one whole frame, or a patch of a tenth of each side through all frames: about the size of a mouth.
    """
    expected = expected.float()
    squared = (actual.float() - expected).square().mean(0) / expected.square().mean()
    patch = [max(1, round(side / REGIONS_PER_SIDE)) for side in squared.shape[1:]]
    patches = F.avg_pool2d(squared.mean(0, keepdim=True), patch, [max(1, side // 4) for side in patch], ceil_mode=True)
    worst = torch.maximum(patches.max(), squared.mean((1, 2)).max())
    return squared.mean().sqrt().item(), worst.sqrt().item()


def verify_pipeline(pipeline: DevicePipeline, artifacts: Artifacts) -> bool:
    """Whether a newly loaded pipeline may serve."""
    verify, runtime = partial(verify_dit, pipeline, artifacts), pipeline.runtime
    return _verify_if_needed(runtime.variant, runtime.kernels, verify, pipeline.profile, artifacts)


def verify_selected_vae(profile: Profile, checks: DeviceChecks, fp16_encoder: bool, artifacts: Artifacts) -> bool:
    """Whether the fast VAE may serve."""
    verify = partial(verify_fast_vae, profile, checks, fp16_encoder)
    return _verify_if_needed(vae_candidate(profile), _vae_kernels(fp16_encoder), verify, profile, artifacts)


def needs_proof(candidate: Candidate, kernels: str, artifacts: Artifacts) -> bool:
    """With no calibration, the selection allows only stand-ins, or the plain 16-bit model that proofs compare with."""
    is_proved = has_passed(artifacts.results, candidate) and artifacts.results[str(candidate)].kernels == kernels
    return artifacts.is_calibrated and not is_proved


def _verify_if_needed(
    candidate: Candidate, kernels: str, verify: Callable[[], CheckResult], profile: Profile, artifacts: Artifacts
) -> bool:
    """Whether it may serve. A new result is added to `artifacts`, and to the workspace's proof if that is valid."""
    if not needs_proof(candidate, kernels, artifacts):
        return True
    try:
        result = artifacts.results[str(candidate)] = verify()
    except (RuntimeError, UnavailableError) as error:
        if not is_transient(describe(error)):
            raise
        raise UnavailableError(
            f"{candidate} could not be proved now ({describe(error)}). Nothing was rejected: "
            "start again once there is room."
        ) from error
    path = profile.paths.proof
    if proof.identity(path) == artifacts.proof_identity:
        with suppress(OSError):  # in a read-only workspace, the next start proves it again
            proof.write_results(path, proof.read_results(path) | {str(candidate): result})
    return result.outcome != "rejected"


def verify_split(pipeline: DevicePipeline, artifacts: Artifacts) -> None:
    """Raises `UnavailableError` unless the ranks together keep the bounds that each kept alone. All must call it."""
    if not artifacts.is_calibrated:
        return
    probe, answer = _load_probe(pipeline, pipeline.runtime.budget)
    allowed = artifacts.results[str(pipeline.runtime.variant)].allowed or CEILINGS
    result = _within_bounds(measure_errors(probe.run(pipeline.dit)[0], answer), allowed, "the 16-bit model's")
    if result.outcome != "passed":
        raise UnavailableError(f"Split across {pipeline.profile.gpus} GPUs, {result.reason} Use --gpus 1.")


def _load_probe(pipeline: DevicePipeline, budget: MemoryBudget | None) -> tuple[Probe, Tensor]:
    """With the 16-bit model's answer, and room on the GPU to run it."""
    profile, device = pipeline.profile, pipeline.device
    if budget:
        residency = budget.require(calibration.calibrated_shape(profile))
        apply_residency(residency, pipeline.encoders, pipeline.dit.blocks, device)
    answer = load_file(profile.paths.calibration / calibration.ANSWER, str(device))["velocity"]
    return Probe.load(profile.paths.calibration / calibration.PROBE, device), answer


def verify_dit(
    pipeline: DevicePipeline, artifacts: Artifacts, after_timing: Callable[[], object] = lambda: None
) -> CheckResult:
    """Run the forward pass that the calibration kept, and compare it with the 16-bit model's answer."""
    variant, report = pipeline.runtime.variant, calibration.read_report(pipeline.profile)
    noise = report["rounding_error"], report.get("rounding_region_error", MARGINS[1] * report["rounding_error"])

    budget = None if variant.uses_engines or pipeline.profile.cuda_graphs else pipeline.runtime.budget
    probe, answer = _load_probe(pipeline, budget and budget.for_proving())
    velocity, seconds = probe.run(pipeline.dit)
    after_timing()
    errors = measure_errors(velocity, answer)
    if variant.uses_engines:
        baselines = iter([artifacts.results[str(variant.without_engines())].errors or noise])
    else:
        baselines = _baselines(pipeline.dit, probe, answer)
    for baseline in baselines:
        overall, region = (
            min(ceiling, margin * max(floor, error))
            for ceiling, margin, floor, error in zip(CEILINGS, MARGINS, noise, baseline, strict=True)
        )
        result = _within_bounds(errors, (overall, region), "the 16-bit model's")
        if result.outcome == "passed":
            break
    return replace(
        result, seconds=seconds, engines=artifacts.fingerprint_for(variant), kernels=pipeline.runtime.kernels
    )


def _baselines(dit: Dit, probe: Probe, answer: Tensor) -> Iterator[Errors]:
    """The errors of the same rounding in plain PyTorch.

    Simulating 8-bit attention takes half a minute, so the stricter baseline that leaves it out comes first.
    """
    if dit.backend == "reference":
        yield 0.0, 0.0
    else:
        sixteen_bit = fastest_attention(answer.device, eight_bit=False)
        yield measure_errors(_simulate(probe, replace(dit, attentions=[sixteen_bit] * len(dit.blocks))), answer)
    if any(attention.bits == 8 for attention in dit.attentions):
        yield measure_errors(_simulate(probe, dit), answer)


def _simulate(probe: Probe, dit: Dit) -> Tensor:
    with tf32_products(dit.device):
        return probe.run(simulated(dit))[0]


def verify_fast_vae(profile: Profile, checks: DeviceChecks, fp16_encoder: bool) -> CheckResult:
    vae = load_vae(checks.weights, checks.device)
    result = verify_vae(vae, *vae_functions(vae, True, fp16_encoder), profile)
    return replace(result, kernels=_vae_kernels(fp16_encoder))


def _vae_kernels(fp16_encoder: bool) -> str:
    return "fp16 encoder" if fp16_encoder else "fp32 encoder"


@torch.no_grad()
def verify_vae(vae: Vae, encode: Callable[..., Tensor], decode: Callable[..., Tensor], profile: Profile) -> CheckResult:
    """Compare both halves with the plain VAE, on a whole window at the largest size: a pan across the sample."""
    pixels = sample_inputs(profile, profile.largest_size, profile.window).picture(0)
    picture = torch.tensor(pixels, device=vae.conv1.weight.device).permute(2, 0, 1) / 127.5 - 1
    frames = torch.stack([picture.roll(shift, dims=-1) for shift in range(profile.window)], dim=1)
    latent = vae.encode(frames)
    both = [measure_errors(encode(frames), latent), measure_errors(decode(latent), vae.decode(latent))]
    overall, region = torch.tensor(both).amax(0).tolist()
    return _within_bounds((overall, region), VAE_BOUNDS, "the plain VAE's")


def _within_bounds(errors: Errors, allowed: Errors, standard: str) -> CheckResult:
    for error, bound, where in zip(errors, allowed, ("its result", "one region of its result"), strict=True):
        if not error <= bound:
            reason = f"{where} is further from {standard} than it should be ({error:.1%}, against {bound:.1%})."
            return CheckResult("rejected", reason, errors=errors, allowed=allowed)
    return CheckResult("passed", errors=errors, allowed=allowed)


def sample_inputs(profile: Profile, size: Size, window: int, folder: Path | None = None) -> Inputs:
    """The first window of the calibration's sample, under the standard preset."""
    folder = folder or profile.paths.calibration
    motion_frames = profile.motion_frames if profile.model_spec.has_fixed_window else 1
    plain = Profile(model=profile.model, tiny=profile.tiny, window=window, motion_frames=motion_frames)
    plain = replace(plain, limits=profile.limits)
    settings = Settings(size=str(size), preset="standard", seed=0, focus="0.5,0.5")  # with a detector or none
    inputs = read_inputs(folder / calibration.PICTURE, folder / calibration.SPEECH, settings, plain)
    new = inputs.planned_windows()[0].new
    return replace(inputs, frames=new.stop - new.start)
