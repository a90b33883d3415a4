"""Try what the results lacks: the calibration's forward pass, and then a whole window as a job would make it."""

import gc
from dataclasses import replace

import torch

from bootstrap.restore.worker import progress_sender
from bootstrap.steps.prove.video import write_comparison
from warmtalk.backends.attention import WrongAnswerError, attention_named, time_attention
from warmtalk.backends.probe import Probe
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, UnavailableError
from warmtalk.pipeline.runtime import Runtime
from warmtalk.runtime.load import load_pipeline, verify_fast_vae
from warmtalk.runtime.select import check_kernels, choose_device, dit_config
from warmtalk.runtime.verify import sample_inputs, verify_dit
from warmtalk.system.process import ChildError, Parent
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import (
    Capabilities,
    CheckResult,
    Timing,
    Variant,
    best_variant,
    is_transient,
    next_candidate,
)
from warmtalk.weights.tensors import WeightsFolder


def run_checks(parent: Parent, profile: Profile, capabilities: Capabilities, artifacts: Artifacts) -> None:
    """Sends (candidate, None) before each result and (candidate, result) after. A CUDA error ends the process."""
    device = _require_device(profile, capabilities)
    while candidate := next_candidate(profile, capabilities, artifacts.results):
        parent.send((candidate, None))
        if isinstance(candidate, Variant):
            result = _try_variant(parent, profile, candidate, capabilities, artifacts, device)
        elif isinstance(candidate, Timing):
            result = _time_alone(candidate.attention, profile, device)
        else:
            result = verify_fast_vae(profile, WeightsFolder(profile.weights_folder), device)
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


def _time_alone(name: str, profile: Profile, device: torch.device) -> CheckResult:
    """The time that the calibration's forward pass would spend in this attention."""
    try:
        attention = attention_named(name, device)
    except UnavailableError as reason:
        return CheckResult("rejected" if isinstance(reason, WrongAnswerError) else "unavailable", str(reason))
    probe, config = Probe.load(profile.paths.calibration / calibration.PROBE, device), dit_config(profile)
    seconds = time_attention(attention, probe.tokens, config["num_heads"], device)
    return CheckResult("passed", seconds=config["num_layers"] * seconds)


def _try_variant(
    parent: Parent,
    profile: Profile,
    variant: Variant,
    capabilities: Capabilities,
    artifacts: Artifacts,
    device: torch.device,
) -> CheckResult:
    fingerprint = artifacts.engines_fingerprint if variant.backend == "tensorrt" else None
    pinned, weights = replace(profile, backend=variant.backend, gpus=1), WeightsFolder(profile.weights_folder)
    try:
        check_kernels(variant, profile, device)
        on_block = progress_sender(parent, f"load {variant}", "blocks")
        pipeline = load_pipeline(pinned, Runtime.of(variant, artifacts), weights, device, on_block)
    except UnavailableError as reason:
        wrong = isinstance(reason, WrongAnswerError) or variant.backend == "tensorrt"
        return CheckResult("rejected" if wrong else "unavailable", str(reason), engines=fingerprint)
    result = verify_dit(pipeline, artifacts)
    if result.outcome != "passed":
        return result

    size, window, _ = calibration.calibrated_shape(profile)
    inputs = sample_inputs(profile, size, window)
    show = progress_sender(parent, "make a window", "%")
    try:
        (made,) = pipeline.windows(inputs, on_progress=lambda at: show(round(100 * at.fraction), 100))
    except GenerationError as error:
        return replace(result, outcome="rejected", reason=f"in a whole window: {error}")
    if best_variant(profile, capabilities, artifacts.results | {str(variant): result}) == variant:
        write_comparison(made.frames, str(variant), inputs, profile)
    return result
