"""The workspace's paths, spelled once."""

from dataclasses import dataclass
from pathlib import Path

from warmtalk.system.server_token import TOKEN_FILE_NAME

MULTI_ADAPTER = "InfiniteTalk/multi/infinitetalk.safetensors"  # for two speakers: the one optional file in weights/


@dataclass(frozen=True)
class _Entry:
    name: str

    def __get__(self, workspace: "Workspace", _: type) -> Path:
        return workspace.root / self.name


@dataclass(frozen=True)
class Workspace:
    root: Path

    # The user's own, which are never discarded.
    weights = _Entry("weights")
    jobs = _Entry("jobs")
    job_database = _Entry("jobs/queue.sqlite")
    job_reserve = _Entry("jobs/reserve")
    job_scratch = _Entry("jobs/scratch")
    calibration_sample = _Entry("calibration-sample")
    server_token = _Entry(TOKEN_FILE_NAME)

    # What a restore derives, and can derive again.
    calibration = _Entry("calibration")
    prepared = _Entry("prepared")
    engines = _Entry("engines")
    proof = _Entry("proof")
    proof_video = _Entry("proof/window.mp4")
    kernel_cache = _Entry("cache")

    # What a restore remembers.
    digests = _Entry("digests.json")
    accepted_weights = _Entry("weights.json")
    stack_record = _Entry("stack.json")
    restore_lock = _Entry("restore.lock")
