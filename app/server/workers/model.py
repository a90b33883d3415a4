"""What generates a job's frames, so that no video is ever finished by another model than the one that began it."""

import os
from pathlib import Path

import av
import torch

from app.server.workers.messages import Emit, WorkerProgress, WorkRequest
from warmtalk.pipeline.core import Pipeline
from warmtalk.system.digests import Digests
from warmtalk.weights import layout, manifest


class ModelIdentity:
    """Files are identified by content, so that replicas on different machines agree. Each key is shown to users."""

    def __init__(self, pipeline: Pipeline, emit: Emit) -> None:
        self._pipeline, profile = pipeline, pipeline.profile
        digests = Digests(profile.home, remember=os.access(profile.home, os.W_OK))  # a restore has hashed them already

        def sha256(paths: list[Path]) -> list[str]:
            found = digests.of(paths, lambda _, done, total: emit(WorkerProgress(done / total, "Hashing the weights")))
            return [digest or "missing" for digest in found]

        names = sorted({layout.MULTI_ADAPTER, *(file.path for file in manifest.files_for(profile))})
        self._parts = {
            "the LoRA's strength": str(float(profile.lora_scale)),
            "the extra LoRAs": str([(*sha256([path]), strength) for path, strength in profile.extra_loras]),
            "the device, backend or attention": pipeline.describe(),
            "the compiled kernels": str(profile.compile),
            "PyTorch": str(torch.__version__),
            "the video encoder": av.__version__,
        } | dict(zip(names, sha256([profile.weights_folder / name for name in names]), strict=True))

    def for_request(self, request: WorkRequest) -> dict[str, str]:
        speakers = 1 + ("second_audio" in request.files)
        unused = layout.MULTI_ADAPTER if speakers == 1 else layout.SINGLE_ADAPTER
        parts = {name: value for name, value in self._parts.items() if name != unused}
        return parts | {"the fallback from TensorRT": str(not self._pipeline.is_loaded_for(request.settings, speakers))}
