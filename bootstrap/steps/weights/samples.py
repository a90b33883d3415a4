"""Telling apart files that have the same tensors, by a few rows of their values.

Rounding, with or without a scale, never changes the order of a row's values, and training does. So two files hold the
same model if their rows are in the same order, whatever their precisions, and no tolerance has to be chosen.
"""

import json
import math

import numpy as np

from bootstrap.steps.weights.headers import HEADER_BYTES
from bootstrap.steps.weights.hub import HubClient
from warmtalk.weights import manifest
from warmtalk.weights.layout import Shapes
from warmtalk.weights.parts import Part

Sample = dict[str, np.ndarray]  # the first row of each of a few matrices

MATRICES = 6
MOST_ROUNDING = 0.5  # a relative error that no format comes near. It rules out rows of zeros, which have no order


def names_to_sample(shapes: Shapes) -> list[str]:
    """Matrices from all over the model. Embeddings are too large to be read for one row."""
    names = sorted(name for name, shape in shapes.items() if len(shape) > 1 and name.endswith(".weight"))
    names = [name for name in names if "embedding" not in name]
    return names[:: math.ceil(len(names) / MATRICES) or 1]


def is_same_model(one: Sample, other: Sample) -> bool:
    if not all((np.diff(other[name][np.lexsort((other[name], row))]) >= 0).all() for name, row in one.items()):
        return False
    values, others = (np.concatenate([sample[name] for name in one]) for sample in (one, other))
    return bool(np.linalg.norm(values - others) <= MOST_ROUNDING * np.linalg.norm(values))


def published_sample(hub: HubClient, part: Part, needed: Shapes) -> Sample | None:
    """Some kilobytes of the published file. None if it is a pickle, or the hub does not serve them."""
    file = next((it for it in manifest.FILES if it.path in part.paths and it.path.endswith(".safetensors")), None)
    if not file:
        return None
    start, sample = hub.read_range(file, 0, HEADER_BYTES), {}
    data_start = 8 + int.from_bytes(start[:8], "little")
    try:
        header = json.loads(start[8:data_start])
        for name in names_to_sample({name: shape for name, shape in needed.items() if name in header}):
            dtype, (first, end) = header[name]["dtype"], header[name]["data_offsets"]
            size = (end - first) // needed[name][0]
            row = _decode(hub.read_range(file, data_start + first, size), dtype)
            sample[name] = row.reshape(math.prod(needed[name][1:]))
    except (ValueError, KeyError, TypeError):
        return None
    return sample or None


def _decode(content: bytes, dtype: str) -> np.ndarray:
    if dtype == "BF16":  # the upper half of an fp32
        return (np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(content, {"F32": "<f4", "F16": "<f2"}[dtype]).astype("<f4")
