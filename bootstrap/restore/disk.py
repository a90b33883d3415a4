"""Roughly how much disk a restore takes."""

import math

from bootstrap.restore.step import StepContext
from warmtalk.config.profile import Profile
from warmtalk.runtime.required_files import required_files
from warmtalk.system.machine import GB, gigabytes
from warmtalk.weights import layout, manifest
from warmtalk.weights.manifest import PublishedFile


def file_size(profile: Profile, file: PublishedFile) -> int:
    """Of a published file, or of its stand-in. Where the manifest lacks it, it is reckoned from the tensors."""
    if file.size and not (profile.tiny or profile.stand_in):
        return file.size
    if file.path.endswith(".json"):
        return 0
    shapes = layout.shapes(profile.layout_name, manifest.tensors_of(file))
    shards = profile.model_spec.shard_count if file.path in profile.model_spec.shards else 1
    return sum(map(math.prod, shapes.values())) * (4 if profile.tiny else 2) // shards


def prepared_size(profile: Profile) -> int:
    return GB // 10 if profile.tiny else 22 * GB  # 18.9 billion weights at a byte each, and those kept in 16 bits


def explain_full_disk(context: StepContext) -> str:
    """A network volume reports its whole cluster as free, so the `host` step cannot foresee a quota."""
    profile = context.profile
    total = sum(file_size(profile, file) for file in required_files(context.workspace_state)) + prepared_size(profile)
    return (
        f"The disk or its quota is full. The published and prepared weights need {gigabytes(total)} in all, and "
        "engines and jobs come on top; on a network volume, df may show more than you can use."
    )
