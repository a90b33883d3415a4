"""FP8 with one fixed scale for each linear's input, as the engines have it, in plain PyTorch.

TensorRT wants a scale in the type of the values that it scales, so every scale here is a bf16 number.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from warmtalk.backends.quantised import QuantisedLinear
from warmtalk.backends.reference import cast
from warmtalk.config.precision import CONTEXT_LINEARS
from warmtalk.kernels.formats import FP8, MIN_AMAX, Quantised, plain_quantise_by
from warmtalk.kernels.gemm.plain import emulated_linear
from warmtalk.model.block import Block, BlockSizes
from warmtalk.weights.checkpoint import State
from warmtalk.weights.tensors import assign

# Room above the largest input seen. FP8 is floating point, so it costs only the very smallest values any precision.
HEADROOM = 2
KEYS_HEADROOM = 8  # a calibration sees a single prompt and picture


def input_scale(linear: str, largest: Tensor) -> float:
    return _scale(largest * (KEYS_HEADROOM if linear.endswith(CONTEXT_LINEARS) else HEADROOM)).item()


def quantise_input(x: Tensor, scale: float) -> Quantised:
    return plain_quantise_by(x, x.new_full((1, 1), scale, dtype=torch.float32))


def quantise_weight(weight: Tensor, per_channel: bool = True) -> Quantised:
    largest = weight.abs().amax(dim=1, keepdim=True)
    return plain_quantise_by(weight, _scale(largest if per_channel else largest.max().expand_as(largest)))


def quantise_block(state: State, scales: Mapping[str, float], per_channel: bool) -> State:
    """A block's merged fp32 tensors as its engines store them. The linears that have a scale go to FP8."""
    quantised: State = {}
    for name in scales:
        values, scale = quantise_weight(state[f"{name}.weight"], per_channel)
        quantised |= {f"{name}.weight": values, f"{name}.weight_scale": scale}
    return cast({name: value for name, value in state.items() if name not in quantised}, torch.bfloat16) | quantised


def make_simulated_block(sizes: BlockSizes, state: State, scales: Mapping[str, float]) -> Block:
    """The plain block with the engines' rounding: what they are compared with."""
    with torch.device("meta"):
        block = Block(sizes)
        for name, scale in scales.items():
            shape = state[f"{name}.weight"].shape
            block.set_submodule(
                name, QuantisedLinear(shape, FP8, partial(quantise_input, scale=scale), emulated_linear)
            )
    return assign(block, state)


def _scale(largest: Tensor) -> Tensor:
    return (largest.float().clamp_min(MIN_AMAX) / FP8.largest).bfloat16().float()
