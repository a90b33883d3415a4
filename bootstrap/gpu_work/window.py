"""Make one real window the way that a job would."""

from dataclasses import replace
from pathlib import Path

from bootstrap.sample import PICTURE, SPEECH
from bootstrap.verdict import Trial
from bootstrap.worker import Voice
from warmtalk.errors import UnavailableError
from warmtalk.generation import open_video
from warmtalk.inputs import Inputs, read_inputs
from warmtalk.loading import load_here
from warmtalk.profile import Profile
from warmtalk.settings import Settings


def work(voice: Voice, profile: Profile, trial: Trial, path: Path) -> None:
    inputs = sample_inputs(profile.home / "calibration", profile)
    profile = replace(profile, backend=trial.backend, attention=trial.attention, compile=trial.compile)
    on_block = voice.progress("load the winner", "blocks")
    pipeline = load_here(profile, profile.home / "prepared", profile.home / "engines", on_block)
    if pipeline.profile.compile != trial.compile:  # or the verdict would credit kernels that no job runs
        raise UnavailableError("Our kernels failed their check when the models loaded.")
    show = voice.progress("make a window", "%")
    (window,) = pipeline.windows(inputs, on_progress=lambda at: show(round(100 * at.fraction), 100))
    with open_video(path, inputs, profile) as video:
        video.write(window.frames)


def sample_inputs(folder: Path, profile: Profile) -> Inputs:
    """The sample's first window, at the profile's first size."""
    settings = Settings(size=str(profile.default_sizes[0]), first_window=profile.window)
    inputs = read_inputs(folder / PICTURE, folder / SPEECH, settings, profile)
    return replace(inputs, frames=min(inputs.frames, profile.window))
