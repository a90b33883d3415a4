"""The workspace's paths, spelled once."""

from dataclasses import dataclass
from pathlib import Path

from warmtalk.config.models import INFINITETALK, ModelName
from warmtalk.system.server_token import TOKEN_FILE_NAME


@dataclass(frozen=True)
class _Entry:
    name: str

    def __get__(self, workspace: "Workspace", _: type) -> Path:
        return workspace.root / self.name


class _ModelEntry(_Entry):
    """Each model has its own, so that restoring one leaves the other's in place."""

    def __get__(self, workspace: "Workspace", _: type) -> Path:
        suffix = "" if workspace.model == INFINITETALK.name else f"-{workspace.model}"
        return (workspace.root / self.name).with_stem(Path(self.name).stem + suffix)


@dataclass(frozen=True)
class Workspace:
    root: Path
    model: ModelName = INFINITETALK.name

    # The user's own, which are never discarded.
    weights = _Entry("weights")
    jobs = _Entry("jobs")
    job_database = _Entry("jobs/queue.sqlite")
    job_reserve = _Entry("jobs/reserve")
    job_scratch = _Entry("jobs/scratch")
    prompts = _Entry("prompts")
    calibration_sample = _Entry("calibration-sample")
    server_token = _Entry(TOKEN_FILE_NAME)

    # What a restore derives, and can derive again.
    calibration = _ModelEntry("calibration")
    prepared = _ModelEntry("prepared")
    engines = _ModelEntry("engines")
    proof = _ModelEntry("proof")
    kernel_cache = _Entry("cache")
    face_detector = _Entry("face-detector.onnx")

    # What a restore remembers.
    accepted_weights = _Entry("weights.json")
    found_weights = _ModelEntry("found-weights.json")
    stack_record = _Entry("stack.json")
    restore_lock = _Entry("restore.lock")

    @property
    def proof_video(self) -> Path:
        return self.proof / "window.mp4"
