"""Write the prepared DiT."""

from pathlib import Path

from bootstrap.restore.worker import progress_sender
from warmtalk.config.precision import PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.runtime.device import choose_device
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.runtime.prepare import write_prepared
from warmtalk.system.process import Parent
from warmtalk.weights.tensors import WeightsFolder


def prepare(parent: Parent, profile: Profile, folder: Path, plan: PrecisionPlan) -> None:
    checkpoint = open_profile_checkpoint(WeightsFolder.of(profile), profile)
    on_block = progress_sender(parent, "merge and quantise", "blocks")
    write_prepared(folder, checkpoint, plan, choose_device(profile), on_block)
