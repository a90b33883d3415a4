"""Write the prepared DiT."""

from pathlib import Path

from bootstrap.restore.worker import StepChannel
from warmtalk.backends.fp8 import PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.pipeline.runtime import choose_device, open_profile_checkpoint
from warmtalk.weights.prepared import write_prepared
from warmtalk.weights.tensors import WeightsFolder


def work(voice: StepChannel, profile: Profile, folder: Path, linears: list[str], attentions: list[int]) -> None:
    checkpoint = open_profile_checkpoint(WeightsFolder(profile.weights_folder), profile)
    plan = PrecisionPlan(frozenset(linears), frozenset(attentions))
    write_prepared(folder, checkpoint, plan, choose_device(profile), voice.progress("merge and quantise", "blocks"))
