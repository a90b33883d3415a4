"""The merged, quantised DiT as a folder, so that a restart reads about 24 GB where it would read and merge 75."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from warmtalk.config.precision import PrecisionPlan
from warmtalk.model.block import BlockSizes
from warmtalk.model.stem import StemSizes
from warmtalk.weights.checkpoint import Checkpoint, State
from warmtalk.weights.derived.prepared import MODEL, read_plan
from warmtalk.weights.tensors import open_tensors, read_all

STEM = "stem.safetensors"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    stem_sizes: StemSizes
    block_sizes: BlockSizes
    blocks: int
    plan: PrecisionPlan

    def read(self, name: str, device: torch.device) -> Tensor:
        """One tensor as it is stored, by its name in the whole model."""
        if in_block := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
            return open_tensors(block_path(self.folder, int(in_block[1]))).load(in_block[2], device)
        return open_tensors(self.folder / STEM).load(name, device)

    def read_stem(self, device: torch.device) -> State:
        return _read_file(self.folder / STEM, device)

    def read_block(self, index: int, device: torch.device) -> State:
        return _read_file(block_path(self.folder, index), device)


def block_path(folder: Path, index: int) -> Path:
    return folder / f"block{index}.safetensors"


def open_prepared(folder: Path) -> Prepared:
    model = json.loads((folder / MODEL).read_bytes())
    stem, block = StemSizes(**model["stem"]), BlockSizes(**model["block"])
    return Prepared(folder, stem, block, model["blocks"], read_plan(folder))


def write_description(folder: Path, checkpoint: Checkpoint, plan: PrecisionPlan) -> None:
    model = {
        "stem": asdict(checkpoint.stem_sizes),
        "block": asdict(checkpoint.block_sizes),
        "blocks": checkpoint.blocks,
        "format": plan.format,
        "linears_in_fp8": sorted(plan.fp8_linears),
        "linears_in_16_bits": sorted(plan.linears),
        "attentions_in_16_bits": sorted(plan.attentions),
    }
    (folder / MODEL).write_text(json.dumps(model, indent=1) + "\n")


def _read_file(path: Path, device: torch.device) -> State:
    tensors = open_tensors(path)
    return read_all(tensors.shapes, lambda name: tensors.load(name, device))
