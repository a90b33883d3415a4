"""Write the prepared DiT."""

from pathlib import Path

from bootstrap.restore.worker import progress_sender
from warmtalk.config.profile import Profile
from warmtalk.runtime.device import choose_device
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.runtime.prepare import write_prepared
from warmtalk.system.process import Parent
from warmtalk.weights.derived.calibration import read_plan
from warmtalk.weights.tensors import WeightsFolder


def prepare(parent: Parent, profile: Profile, folder: Path) -> None:
    checkpoint = open_profile_checkpoint(WeightsFolder(profile.weights_folder), profile)
    on_block = progress_sender(parent, "merge and quantise", "blocks")
    write_prepared(folder, checkpoint, read_plan(profile), choose_device(profile), on_block)
