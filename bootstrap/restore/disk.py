"""Roughly how much disk a restore takes."""

import math

from bootstrap.restore.step import StepContext
from warmtalk.config.precision import EightBitFormat, PrecisionPlan
from warmtalk.config.profile import Profile
from warmtalk.config.residency import BLOCKS, promoted_bytes
from warmtalk.runtime.required_files import required_files, will_calibrate
from warmtalk.system.machine import GB, gigabytes
from warmtalk.weights import layout, manifest
from warmtalk.weights.derived import calibration
from warmtalk.weights.derived.workspace_state import WorkspaceState
from warmtalk.weights.manifest import PublishedFile

UNPROMOTED_DIT, LARGEST_DIT = 22_300_000_000, 38_500_000_000  # with no linear in 16 bits, and with all of them
# Kept free until a calibration says what is promoted: enough for a quarter of the linears' weights, or three quarters.
ROOM_TO_PROMOTE: dict[EightBitFormat, int] = {"int8": 4 * GB, "fp8": 12 * GB}


def file_size(profile: Profile, file: PublishedFile) -> int:
    """Of a published file, or of its stand-in. Where the manifest lacks it, it is reckoned from the tensors."""
    if file.size and not (profile.tiny or profile.stand_in):
        return file.size
    if file.path.endswith(".json"):
        return 0
    shapes = layout.shapes(profile.layout_name, manifest.tensors_of(file))
    shards = profile.model_spec.shard_count if file.path in profile.model_spec.shards else 1
    return sum(map(math.prod, shapes.values())) * (4 if profile.tiny else 2) // shards


def dit_size(plan: PrecisionPlan) -> int:
    """Of the full-size DiT under that plan: as prepared weights, and about as engines."""
    return UNPROMOTED_DIT + sum(promoted_bytes(plan, block) for block in range(BLOCKS))


def expected_plan(workspace: WorkspaceState, format: EightBitFormat) -> PrecisionPlan | None:
    """None until a calibration has measured that format."""
    if will_calibrate(workspace):
        return None
    return calibration.read_plans(workspace.profile, not workspace.lacks_fp8).get(format)


def prepared_size(workspace: WorkspaceState, format: EightBitFormat | None = None) -> int:
    """Of new prepared weights: by default, those of the profile's backend."""
    if workspace.profile.tiny:
        return GB // 10
    format = format or workspace.profile.named_format or "int8"
    plan = expected_plan(workspace, format)
    return dit_size(plan) if plan else UNPROMOTED_DIT + ROOM_TO_PROMOTE[format]


def explain_full_disk(context: StepContext) -> str:
    """A network volume reports its whole cluster as free, so the `host` step cannot foresee a quota."""
    profile, workspace = context.profile, context.workspace_state
    total = sum(file_size(profile, file) for file in required_files(workspace)) + prepared_size(workspace)
    is_estimate = not profile.tiny and will_calibrate(workspace)
    at_most = f" (the prepared ones may reach {gigabytes(LARGEST_DIT)})" if is_estimate else ""
    return (
        f"The disk or its quota is full. The published and prepared weights need {gigabytes(total)} in all"
        f"{at_most}, and engines and jobs come on top; on a network volume, df may show more than you can use."
    )
