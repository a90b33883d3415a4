"""The half of the search that needs torch, in a child process: each candidate is opened as the loader will open it."""

import re
from pathlib import Path

import torch

from bootstrap.steps.weights.choice import Candidate, Precision
from bootstrap.steps.weights.samples import Sample
from bootstrap.steps.weights.scan import needed_shapes, why_not
from warmtalk.config.models import LayoutName
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.system.process import Parent
from warmtalk.weights.parts import Part
from warmtalk.weights.scales import apply_scales, has_scales
from warmtalk.weights.stand_in import StandIn
from warmtalk.weights.tensor_file import HARMLESS_BUFFERS, Tensors
from warmtalk.weights.tensors import as_published, open_tensors

# By the safetensors header's word: the significant bits, and the usual name.
_PRECISIONS = {
    "F32": (24, "fp32"),
    "F16": (11, "fp16"),
    "BF16": (8, "bf16"),
    "I8": (7, "INT8"),
    "F8_E4M3": (4, "E4M3 FP8"),
    "F8_E5M2": (3, "E5M2 FP8"),
}


def read_candidates(
    parent: Parent, wanted: list[tuple[Part, list[Path], list[str]]], layout: LayoutName, stand_ins_on: str | None
) -> None:
    """For each part, its files and the names to sample: sends each file as a `Candidate`, or why it is none.

    With stand-ins, which are drawn on the device `stand_ins_on`, it adds their sample.
    """
    for part, paths, names in wanted:
        results: dict[Path, Candidate | str] = {}
        for path in paths:
            try:
                results[path] = _read_candidate(part, path, names, layout)
            except WeightsError as error:
                results[path] = str(error)
        stand_in = StandIn(layout, torch.device(stand_ins_on)).tensors(part.path) if stand_ins_on else None
        parent.send((results, stand_in and _sample(stand_in, names)))


def _read_candidate(part: Part, path: Path, names: list[str], layout: LayoutName) -> Candidate | str:
    stored, needed = open_tensors(path), needed_shapes(part, layout)
    tensors = as_published(apply_scales(stored), part.path)
    if reason := why_not(part, tensors.shapes, needed):
        return f"{path} {reason}."
    further = [name for name in tensors.shapes if name not in needed and not name.endswith(HARMLESS_BUFFERS)]
    if further := [name for name in further if not (part.unused and re.match(part.unused, name))]:
        return f"{path} is not {part.label} of this model: it also has the tensor {abbreviate(further, 2)}."

    matrices = [name for name, shape in stored.shapes.items() if len(shape) > 1 and not name.endswith(HARMLESS_BUFFERS)]
    dtypes = {stored.dtypes[name] for name in matrices}
    if unknown := sorted(dtypes - _PRECISIONS.keys()):
        return f"{path} has weights of the type {abbreviate(unknown)}, which is not supported."
    bits, name = min(_PRECISIONS[dtype] for dtype in dtypes)
    return Candidate(path, Precision(bits, has_scales(stored), name), _sample(tensors, names))


def _sample(tensors: Tensors, names: list[str]) -> Sample:
    return {name: tensors.read(name)[0].flatten().float().cpu().numpy().copy() for name in names}
