"""The `reference` backend: the model's own plain blocks, on any device."""

import torch

from warmtalk.model.block import Block, BlockSizes
from warmtalk.weights.checkpoint import State
from warmtalk.weights.tensors import assign


def cast(state: State, dtype: torch.dtype) -> State:
    """A block's tensors with the linear layers in `dtype`. Norms and modulation stay in fp32."""
    return {name: value if "norm" in name or name == "modulation" else value.to(dtype) for name, value in state.items()}


def make_block(sizes: BlockSizes, state: State) -> Block:
    with torch.device("meta"):
        return assign(Block(sizes), state)
