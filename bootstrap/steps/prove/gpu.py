"""Try what has no result yet: a whole window as a job would make it, and the calibration's forward pass."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch

from bootstrap.restore.worker import progress_sender, stage
from bootstrap.steps.prove.video import encode_comparison
from warmtalk.backends.attention import WrongAnswerError, attention_named, time_attention
from warmtalk.backends.probe import Probe
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import Variant
from warmtalk.errors import GenerationError, UnavailableError
from warmtalk.media.write.mp4 import mp4_writer
from warmtalk.runtime.device import DeviceChecks, choose_device
from warmtalk.runtime.load import load_pipeline
from warmtalk.runtime.select import Capabilities, best_variant, formats_of, next_candidate, runtime_for, select_vae
from warmtalk.runtime.verify import sample_inputs, verify_dit, verify_fast_vae
from warmtalk.system.process import ChildError, Parent
from warmtalk.weights import layout
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import CheckResult, Timing, is_transient
from warmtalk.weights.tensors import WeightsFolder


def run_checks(parent: Parent, profile: Profile, capabilities: Capabilities, artifacts: Artifacts) -> None:
    """Sends (candidate, None) before each check, and (candidate, result) after. A CUDA error ends the process."""
    device = _require_device(profile, capabilities)
    while candidate := next_candidate(profile, capabilities, artifacts.results):
        parent.send((candidate, None))
        checks = DeviceChecks(device, WeightsFolder.of(profile))
        if isinstance(candidate, Variant):
            result = _try_variant(parent, profile, candidate, capabilities, artifacts, checks)
        elif isinstance(candidate, Timing):
            result = _time_alone(candidate.attention, profile, checks)
        else:
            with stage(parent, "compare the fast VAE with the plain one"):
                result = _try_fast_vae(profile, checks)
        if result.outcome != "passed" and is_transient(result.reason):
            raise ChildError(result.reason.rstrip("."))
        artifacts.results[str(candidate)] = result
        parent.send((candidate, result))
        gc.collect()  # the GPU has room for one pipeline at a time


def _require_device(profile: Profile, capabilities: Capabilities) -> torch.device:
    device = choose_device(profile)
    if capabilities.gpu and device.type != "cuda":
        raise UnavailableError("nvidia-smi shows a GPU, but PyTorch sees none; `warmtalk doctor` may say why.")
    return device


def _try_fast_vae(profile: Profile, checks: DeviceChecks) -> CheckResult:
    works, fp16_encoder = select_vae(checks, {})
    if not works:
        return CheckResult("unavailable", "Its kernels failed their check on a small clip.")
    return verify_fast_vae(profile, checks, fp16_encoder)


def _time_alone(name: str, profile: Profile, checks: DeviceChecks) -> CheckResult:
    """The time that the calibration's forward pass would spend in this attention."""
    device, config = checks.device, checks.weights.config(layout.DIT_CONFIG)
    try:
        attention = attention_named(name, device)
    except UnavailableError as reason:
        return CheckResult("rejected" if isinstance(reason, WrongAnswerError) else "unavailable", str(reason))
    probe = Probe.load(profile.paths.calibration / calibration.PROBE, device)
    seconds = time_attention(attention, probe.tokens, config["num_heads"], device)
    return CheckResult("passed", seconds=config["num_layers"] * seconds)


def _try_variant(
    parent: Parent,
    profile: Profile,
    variant: Variant,
    capabilities: Capabilities,
    artifacts: Artifacts,
    checks: DeviceChecks,
) -> CheckResult:
    pinned = replace(profile, backend=variant.backend, gpus=1)
    try:
        with stage(parent, f"check the kernels of {variant}"):
            checks.check_variant(variant, formats_of(variant, artifacts))
            runtime = runtime_for(variant, pinned, checks, artifacts)
        on_block = progress_sender(parent, f"load {variant}", "blocks")
        pipeline = load_pipeline(pinned, runtime, checks.weights, checks.device, on_block)
    except UnavailableError as reason:
        wrong = isinstance(reason, WrongAnswerError) or variant.uses_engines
        return CheckResult(
            "rejected" if wrong else "unavailable", str(reason), engines=artifacts.fingerprint_for(variant)
        )

    size, window, _ = calibration.calibrated_shape(profile)
    inputs = sample_inputs(profile, size, window)
    show = progress_sender(parent, "make a window", "%")
    try:
        (made,) = pipeline.windows(inputs, on_progress=lambda at: show(round(100 * at.fraction), 100))
    except GenerationError as error:
        result = verify_dit(pipeline, artifacts)
        return replace(result, outcome="rejected", reason=result.reason or f"in a whole window: {error}")

    with ThreadPoolExecutor(1) as pool, stage(parent, "compare a forward pass with the 16-bit model's"):
        encoding = cache(partial(pool.submit, encode_comparison, made.frames, str(variant), inputs, profile))
        result = verify_dit(pipeline, artifacts, after_timing=encoding)  # x264 works while the GPU does
    if best_variant(profile, capabilities, artifacts.results | {str(variant): result}) == variant:
        with mp4_writer(profile.paths.proof_video, len(made.frames)) as append:
            append(encoding().result())
    return result
