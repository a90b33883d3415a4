"""The workspace's paths, spelled once."""

from pathlib import Path

from warmtalk.config.models import INFINITETALK, ModelName
from warmtalk.system.server_token import TOKEN_FILE_NAME


class Workspace:
    def __init__(self, root: Path, model: ModelName = INFINITETALK.name) -> None:
        self.root = root
        # Each model has its own of some, so that restoring one leaves the other's in place.
        suffix = "" if model == INFINITETALK.name else f"-{model}"

        # The user's own, which are never discarded.
        self.weights = root / "weights"
        self.jobs = root / "jobs"
        self.job_database = self.jobs / "queue.sqlite"
        self.job_reserve = self.jobs / "reserve"
        self.job_scratch = self.jobs / "scratch"
        self.prompts = root / "prompts"
        self.calibration_sample = root / "calibration-sample"
        self.server_token = root / TOKEN_FILE_NAME

        # What a restore derives, and can derive again.
        self.calibration = root / f"calibration{suffix}"
        self.prepared = root / f"prepared{suffix}"
        self.engines = root / f"engines{suffix}"
        self.proof = root / f"proof{suffix}"
        self.proof_video = self.proof / "window.mp4"
        self.kernel_cache = root / "cache"
        self.face_detector = root / "face-detector.onnx"

        # What a restore remembers.
        self.accepted_weights = root / "weights.json"
        self.found_weights = root / f"found-weights{suffix}.json"
        self.stack_record = root / "stack.json"
        self.restore_lock = root / "restore.lock"
