"""What generates a job's frames, so that no video is ever finished by another model than the one that began it."""

import os
from pathlib import Path

import av
import torch

from app.server.workers.messages import MODEL_NAME, Emit, RenderTask, WorkerProgress
from warmtalk.pipeline.core import Pipeline
from warmtalk.system.digests import Digests
from warmtalk.weights.derived.workspace_state import WorkspaceState
from warmtalk.weights.layout import MULTI_ADAPTER, SINGLE_ADAPTER


class ModelIdentity:
    """Files are identified by content, so that replicas on different machines agree. Each key is shown to users."""

    def __init__(self, pipeline: Pipeline, emit: Emit) -> None:
        def on_hash(_: Path, done: int, total: int) -> None:  # rare, since a restore has stored the hashes
            emit(WorkerProgress(done / total, "Hashing the weights"))

        self._pipeline, profile = pipeline, pipeline.profile
        workspace_state = WorkspaceState(
            profile, Digests(profile.home, remember=os.access(profile.home, os.W_OK)), on_hash
        )
        self._parts = {
            MODEL_NAME: profile.model,
            "the device, backend or attention": pipeline.describe(),
            "the compiled kernels": profile.compile,
            "PyTorch": torch.__version__,
            "the video encoder": av.__version__,
            **workspace_state.model_sources(),
            **workspace_state.fingerprints(MULTI_ADAPTER),
        }

    def for_task(self, task: RenderTask) -> dict[str, str]:
        speakers = task.request.speakers
        unused = MULTI_ADAPTER if speakers == 1 else SINGLE_ADAPTER
        falls_back = not self._pipeline.is_loaded_for(task.settings, speakers)
        parts = self._parts | {"the fallback from TensorRT": falls_back}
        return {name: str(value) for name, value in parts.items() if name != unused}
