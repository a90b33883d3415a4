"""The merged, quantised DiT as a folder, so that a restart maps 22 GB where it would read and merge 75."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from warmtalk.backends.fp8 import PrecisionPlan, quantise_block
from warmtalk.model.block import BlockSizes
from warmtalk.model.stem import StemSizes
from warmtalk.weights.checkpoint import Checkpoint, State
from warmtalk.weights.tensors import open_tensors, read_all
from warmtalk.weights.transfer import upload


@dataclass(frozen=True)
class Prepared:
    folder: Path
    stem_sizes: StemSizes
    block_sizes: BlockSizes
    blocks: int
    plan: PrecisionPlan

    def read_stem(self, device: torch.device) -> State:
        return _read(self.folder / "stem.safetensors", device)

    def read_block(self, index: int, device: torch.device) -> State:
        return _read(self.folder / f"block{index}.safetensors", device)


def _read(path: Path, device: torch.device) -> State:
    tensors = open_tensors(path)
    return read_all(tensors.shapes, lambda name: upload(tensors.read(name), device))


def open_prepared(folder: Path) -> Prepared:
    model = json.loads((folder / "model.json").read_bytes())
    plan = PrecisionPlan(frozenset(model["linears_in_16_bits"]), frozenset(model["attentions_in_16_bits"]))
    return Prepared(folder, StemSizes(**model["stem"]), BlockSizes(**model["block"]), model["blocks"], plan)


def write_prepared(
    folder: Path,
    checkpoint: Checkpoint,
    plan: PrecisionPlan,
    device: torch.device,
    on_block: Callable[[int, int], None],
) -> None:
    def write_block(index: int) -> None:
        state = quantise_block(checkpoint.read_block(index, device), plan.fp8_linears(index))
        save_file(state, folder / f"block{index}.safetensors")

    save_file(checkpoint.read_stem(device), folder / "stem.safetensors")
    with ThreadPoolExecutor(4) as pool:  # so that reading and writing overlap
        for done, _ in enumerate(pool.map(write_block, range(checkpoint.blocks)), 1):
            on_block(done, checkpoint.blocks)
    model = {
        "stem": asdict(checkpoint.stem_sizes),
        "block": asdict(checkpoint.block_sizes),
        "blocks": checkpoint.blocks,
        "linears_in_16_bits": sorted(plan.linears),
        "attentions_in_16_bits": sorted(plan.attentions),
    }
    (folder / "model.json").write_text(json.dumps(model, indent=1) + "\n")
