"""The face detector: YuNet, run on the CPU by onnxruntime."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Faces = NDArray[np.float64]  # [faces, 4]: the x and y of each one's centre, its width and its height
Detector = Callable[[NDArray[np.uint8]], Faces]  # from [height, width, RGB]; any thread may call it

_STRIDES = (8, 16, 32)
_OUTPUTS = [f"{kind}_{stride}" for stride in _STRIDES for kind in ("cls", "obj", "bbox")]
_MIN_SCORE = 0.6
_MAX_OVERLAP = 0.3  # intersection over union, above which two boxes are of one face
_SECOND_LOOK_SIDE = 96  # of a square twice the face's size


def detector_for(profile: Profile) -> Detector | None:
    """The one that the profile names, or else the one that a restore fetched, if it did."""
    path = profile.face_detector or profile.paths.face_detector
    if path.is_file():
        return _load(path.absolute(), path.stat().st_mtime_ns)
    if profile.face_detector:
        raise WeightsError(f"There is no face detector at {path}: check face_detector.")
    return None


@lru_cache(1)
def _load(path: Path, _modified: int) -> Detector:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the network is small, so each thread takes a frame of its own
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        _detect(session, np.zeros((32, 64, 3), np.uint8))
    except Exception as error:  # onnxruntime's exceptions share no other base
        raise WeightsError(f"{path} is damaged, or is not the face detector yunet_n_dynamic.onnx.") from error
    return partial(_detect_and_confirm, session)


def _detect_and_confirm(session: InferenceSession, pixels: NDArray[np.uint8]) -> Faces:
    """Knobs and dials can score as high as a face in profile. Made small, only the face still does."""
    faces, image = _detect(session, pixels), Image.fromarray(pixels)

    def is_found_again(x: float, y: float, *sides: float) -> bool:
        reach, side = max(sides), _SECOND_LOOK_SIDE
        square = image.crop((x - reach, y - reach, x + reach, y + reach)).resize((side, side))
        centres = _detect(session, np.asarray(square))[:, :2]
        return bool((np.abs(centres - side / 2) < side / 4).all(axis=1).any())

    return faces[[is_found_again(*face) for face in faces.tolist()]]


def _detect(session: InferenceSession, pixels: NDArray[np.uint8]) -> Faces:
    height, width, _ = pixels.shape
    padded = np.zeros((1, 3, height + -height % 32, width + -width % 32), np.float32)
    padded[0, :, :height, :width] = pixels.transpose(2, 0, 1)[::-1]  # it takes BGR
    outputs = dict(zip(_OUTPUTS, session.run(_OUTPUTS, {"input": padded}), strict=True))
    faces, scores = [], []
    for stride in _STRIDES:
        score = np.sqrt(outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"]).ravel()
        cells = np.flatnonzero(score > _MIN_SCORE)
        rows, columns = np.divmod(cells, padded.shape[3] // stride)
        box = outputs[f"bbox_{stride}"][0, cells]
        faces.append(stride * np.column_stack([columns + box[:, 0], rows + box[:, 1], np.exp(box[:, 2:])]))
        scores.append(score[cells])
    return _suppress_overlaps(np.concatenate(faces)[np.argsort(-np.concatenate(scores))])


def _suppress_overlaps(faces: Faces) -> Faces:
    """They come in order of score."""
    kept = []
    while len(faces):
        kept.append(best := faces[0])
        starts = np.maximum(faces[:, :2] - faces[:, 2:] / 2, best[:2] - best[2:] / 2)
        ends = np.minimum(faces[:, :2] + faces[:, 2:] / 2, best[:2] + best[2:] / 2)
        shared = (ends - starts).clip(0).prod(axis=1)
        faces = faces[shared < _MAX_OVERLAP * (faces[:, 2:].prod(axis=1) + best[2:].prod() - shared)]
    return np.reshape(kept, (-1, 4))
