"""Putting a `Dit` together for each backend, a block at a time."""

from collections.abc import Callable, Collection

import torch

from warmtalk.backends import quantised, reference
from warmtalk.backends.attention import AttentionKernel, fastest_attention
from warmtalk.backends.dit import Dit
from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.kernels.ops import FusedOps
from warmtalk.model.block import Block
from warmtalk.model.stem import Stem
from warmtalk.weights.checkpoint import Checkpoint, State
from warmtalk.weights.offload import offload
from warmtalk.weights.prepared import Prepared
from warmtalk.weights.tensors import assign

OnBlock = Callable[[int, int], None]


def reference_dit(
    source: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    attention: AttentionKernel,
    on_block: OnBlock | None = None,
    offloaded: Collection[int] = (),
) -> Dit:
    def make_block(_: int, state: State) -> Block:
        return reference.make_block(source.block_sizes, reference.cast(state, dtype))

    blocks = _load_blocks(source, make_block, device, offloaded, on_block)
    return Dit("reference", load_stem(source, device), blocks, [attention] * len(blocks), dtype)


def quantised_dit(
    source: Checkpoint | Prepared,
    device: torch.device,
    attention: AttentionKernel,
    ops: FusedOps,
    on_block: OnBlock | None = None,
    plan: PrecisionPlan = ALL_EIGHT_BIT,
    offloaded: Collection[int] = (),
) -> Dit:
    plan = source.plan if isinstance(source, Prepared) else plan

    def make_block(index: int, state: State) -> Block:
        if isinstance(source, Checkpoint):
            state = quantised.quantise_block(state, plan.formats(index))
        return quantised.make_block(source.block_sizes, state, ops)

    blocks = _load_blocks(source, make_block, device, offloaded, on_block)
    return Dit(plan.format, load_stem(source, device), blocks, [attention] * len(blocks), torch.bfloat16)


def simulated(dit: Dit) -> Dit:
    """An 8-bit DiT's rounding in plain PyTorch, over the same tensors: what its kernels are compared with."""
    blocks = [quantised.make_simulated_block(block.sizes, block.state_dict(keep_vars=True)) for block in dit.blocks]
    sixteen_bit = fastest_attention(dit.device, eight_bit=False)
    attentions = [
        AttentionKernel("simulated", each.simulate) if each.bits == 8 else sixteen_bit for each in dit.attentions
    ]
    return Dit("simulated", dit.stem, blocks, attentions, dit.dtype)


def load_stem(source: Checkpoint | Prepared, device: torch.device) -> Stem:
    with torch.device("meta"):
        stem = Stem(source.stem_sizes)
    return assign(stem, source.read_stem(device))


def _load_blocks(
    source: Checkpoint | Prepared,
    make_block: Callable[[int, State], Block],
    device: torch.device,
    offloaded: Collection[int],
    on_block: OnBlock | None,
) -> list[Block]:
    """Every block is made on the device, so that it has the same bits wherever it then stays."""
    blocks = []
    for index in range(source.blocks):
        blocks.append(make_block(index, source.read_block(index, device)))
        if index in offloaded:
            offload(blocks[-1])
        if on_block:
            on_block(index + 1, source.blocks)
    return blocks
