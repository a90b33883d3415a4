"""Run the calibration's forward on each backend and attention, and judge it."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file

from bootstrap.restore.worker import StepChannel
from bootstrap.steps.calibrate import ANSWER, PROBE, REPORT
from warmtalk.backends.attention import WrongAnswerError, attention_named
from warmtalk.backends.build import planned_attentions, simulated
from warmtalk.backends.dit import Dit
from warmtalk.backends.fp8 import PrecisionPlan
from warmtalk.backends.probe import Probe
from warmtalk.backends.tensorrt.running import engine_dit
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.model.layers import relative_error
from warmtalk.pipeline.runtime import choose_device, load_dit, open_profile_checkpoint
from warmtalk.weights.prepared import open_prepared
from warmtalk.weights.tensors import WeightsFolder
from warmtalk.weights.verdict import Trial

MARGIN = 1.5  # over the error of the same rounding in plain PyTorch
LARGEST_ERROR = 0.4  # a fault in the prepared weights, or a model that 8 bits ruin, would raise its own yardstick


def try_each(voice: StepChannel, profile: Profile, untried: list[Trial], tried: list[Trial]) -> None:
    """Sends each trial back with its outcome. Any exception ends the process, since a CUDA error poisons it."""
    device, calibration = choose_device(profile), profile.paths.calibration
    probe, answer = Probe.load(calibration / PROBE, device), load_file(calibration / ANSWER, str(device))["velocity"]
    rounding = json.loads((calibration / REPORT).read_bytes())["rounding_error"]
    allowances = {_rounding_of(trial): trial.allowed for trial in tried + untried if trial.allowed}
    loaded: dict[tuple[str, bool], tuple[Dit, PrecisionPlan]] = {}

    for trial in untried:
        try:
            attention = attention_named(trial.attention, device)
        except UnavailableError as reason:
            wrong = isinstance(reason, WrongAnswerError)
            voice.send(replace(trial, outcome="rejected" if wrong else "unavailable", reason=str(reason)))
            continue
        if (trial.backend, trial.compile) not in loaded:
            loaded.clear()  # the GPU holds one at a time
            loaded[trial.backend, trial.compile] = _load(voice, profile, trial, device)
        dit, plan = loaded[trial.backend, trial.compile]
        dit = replace(dit, attentions=planned_attentions(attention, plan, len(dit.blocks), device))

        if (kind := _rounding_of(trial)) not in allowances:
            expected = 0.0 if kind == "16 bits" else relative_error(_simulate(probe, dit), answer).item()
            allowances[kind] = min(MARGIN * max(expected, rounding), LARGEST_ERROR)
        velocity, seconds = probe.run(dit)
        del dit
        error, allowed = relative_error(velocity, answer).item(), allowances[kind]
        trial = replace(trial, outcome="passed", seconds=seconds, error=error, allowed=allowed)
        if not error <= allowed:
            trial = replace(
                trial, outcome="rejected", reason="its result is further from the 16-bit one than it should be."
            )
        voice.send(trial)


def _simulate(probe: Probe, dit: Dit) -> torch.Tensor:
    """With TF32 products, which halve its time, and whose rounding is lost under that of 8 bits."""
    torch.set_float32_matmul_precision("high" if probe.latent.is_cuda else "highest")
    try:
        return probe.run(simulated(dit))[0]
    finally:
        torch.set_float32_matmul_precision("highest")


def _rounding_of(trial: Trial) -> str:
    """Trials of one kind share a simulation. Our attention's is slow, so `reference` is held to `fp8`'s with it."""
    if trial.attention == "hopper":
        return "8-bit attention"
    return "16 bits" if trial.backend == "reference" else "8-bit linears"


def _load(voice: StepChannel, profile: Profile, trial: Trial, device: torch.device) -> tuple[Dit, PrecisionPlan]:
    profile = replace(profile, backend=trial.backend, attention=trial.attention, compile=trial.compile)
    on_block = voice.progress(f"load {trial.backend}", "blocks")
    if trial.backend != "reference":
        prepared = open_prepared(profile.paths.prepared)
        if trial.backend == "tensorrt":
            attention = attention_named(trial.attention, device)
            return engine_dit(profile.paths.engines, prepared, device, attention, on_block), prepared.plan
        return load_dit(profile, prepared, device, on_block), prepared.plan
    return load_dit(
        profile, open_profile_checkpoint(WeightsFolder(profile.weights_folder), profile), device, on_block
    ), PrecisionPlan()
