"""Try what the verdict lacks: the calibration's forward pass, and then a whole window as a job would make it."""

import gc
from dataclasses import replace

import torch

from bootstrap.restore.worker import progress_sender
from bootstrap.steps.prove.video import write_comparison
from warmtalk.backends.attention import WrongAnswerError
from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.errors import GenerationError, UnavailableError
from warmtalk.pipeline.judging import judge_dit, sample_inputs
from warmtalk.pipeline.loading import load_pipeline, try_fast_vae
from warmtalk.pipeline.runtime import Runtime, check_kernels, choose_device
from warmtalk.system.process import ChildError, Parent
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.verdict import Capabilities, Trial, Way, best_way, is_transient, next_subject
from warmtalk.weights.tensors import WeightsFolder


def run_trials(parent: Parent, profile: Profile, offered: Capabilities, artifacts: Artifacts) -> None:
    """Sends (subject, None) before each trial and (subject, trial) after. A CUDA error ends the process."""
    device = choose_device(profile)
    if offered.gpu and device.type != "cuda":
        raise UnavailableError("nvidia-smi shows a GPU, but PyTorch sees none; `warmtalk doctor` may say why.")
    while subject := next_subject(profile, offered, artifacts.verdict):
        parent.send((subject, None))
        if isinstance(subject, Way):
            trial = _try_way(parent, profile, subject, offered, artifacts, device)
        else:
            trial = try_fast_vae(profile, WeightsFolder(profile.weights_folder), device)
        if trial.outcome != "passed" and is_transient(trial.reason):
            raise ChildError(trial.reason.rstrip("."))
        artifacts.verdict[str(subject)] = trial
        parent.send((subject, trial))
        gc.collect()  # the GPU has room for one pipeline at a time


def _try_way(
    parent: Parent, profile: Profile, way: Way, offered: Capabilities, artifacts: Artifacts, device: torch.device
) -> Trial:
    fingerprint = artifacts.engines_fingerprint if way.backend == "tensorrt" else None
    pinned, weights = replace(profile, backend=way.backend, gpus=1), WeightsFolder(profile.weights_folder)
    try:
        check_kernels(way, profile, device)
        on_block = progress_sender(parent, f"load {way}", "blocks")
        pipeline = load_pipeline(pinned, Runtime.of(way, artifacts), weights, device, on_block)
    except UnavailableError as reason:
        wrong = isinstance(reason, WrongAnswerError) or way.backend == "tensorrt"
        return Trial("rejected" if wrong else "unavailable", str(reason), engines=fingerprint)
    trial = judge_dit(pipeline, artifacts)
    if trial.outcome != "passed":
        return trial

    size, window = calibration.calibrated_shape(profile)
    inputs = sample_inputs(profile, Size.parse(size), window)
    show = progress_sender(parent, "make a window", "%")
    try:
        (made,) = pipeline.windows(inputs, on_progress=lambda at: show(round(100 * at.fraction), 100))
    except GenerationError as error:
        return replace(trial, outcome="rejected", reason=f"in a whole window: {error}")
    if best_way(profile, offered, artifacts.verdict | {str(way): trial}) == way:
        write_comparison(made.frames, str(way), inputs, profile)
    return trial
