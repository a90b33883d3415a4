"""Make one real window the way that a job would."""

from dataclasses import replace
from pathlib import Path

from bootstrap.restore.worker import StepChannel
from bootstrap.steps.calibrate.sample import PICTURE, SPEECH
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings
from warmtalk.errors import UnavailableError
from warmtalk.pipeline.generation import generate
from warmtalk.pipeline.inputs import Inputs, read_inputs
from warmtalk.pipeline.loading import load_on_device
from warmtalk.weights.verdict import Trial


def work(voice: StepChannel, profile: Profile, trial: Trial, path: Path) -> None:
    inputs = sample_inputs(profile.paths.calibration, profile)
    profile = replace(profile, backend=trial.backend, attention=trial.attention, compile=trial.compile)
    on_block = voice.progress("load the winner", "blocks")
    pipeline = load_on_device(profile, profile.paths.prepared, profile.paths.engines, on_block)
    if pipeline.profile.compile != trial.compile:  # or the verdict would credit kernels that no job runs
        raise UnavailableError("Our kernels failed their check when the models loaded.")
    show = voice.progress("make a window", "%")
    generate(pipeline, inputs, path, on_progress=lambda at: show(round(100 * at.fraction), 100))


def sample_inputs(folder: Path, profile: Profile) -> Inputs:
    """The sample's first window, at the profile's first size."""
    settings = Settings(size=str(profile.default_sizes[0]), first_window=profile.window)
    inputs = read_inputs(folder / PICTURE, folder / SPEECH, settings, profile)
    return replace(inputs, frames=min(inputs.frames, profile.window))
