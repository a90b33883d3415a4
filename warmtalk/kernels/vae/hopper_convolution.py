"""The autoencoder's 3x3x3 convolutions at high resolution, in CUDA for Hopper GPUs. They equal `convolution.py`'s."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.kernels import jit
from warmtalk.kernels.vae.epilogue import Epilogue

SOURCE = Path(__file__).with_suffix(".cu")
KERNELS = {  # by type and output channels
    (torch.bfloat16, 3): "convolve_bf16_3",
    (torch.bfloat16, 96): "convolve_bf16_96",
    (torch.bfloat16, 192): "convolve_bf16_192",
    (torch.float16, 96): "convolve_f16_96",
    (torch.float16, 192): "convolve_f16_192",
}

# The CUDA source asserts each of these.
NARROW_ROWS = 32
WIDE_ROWS = 16
COLUMNS = 16
DEPTH = 32
SHARED_BYTES = 228960


def supports(weight: Tensor, dtype: torch.dtype) -> bool:
    outputs, inputs, *taps = weight.shape
    on_hopper = weight.is_cuda and torch.cuda.get_device_capability(weight.device) == (9, 0)
    return on_hopper and (dtype, outputs) in KERNELS and inputs % DEPTH == 0 and taps == [3, 3, 3]


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs, 3, 3, 3] as [step, column of taps, input / 8, output, input % 8]."""
    if len(weight) < 8:
        weight = F.pad(weight, (0, 0) * 4 + (0, 8 - len(weight)))
    else:  # in the order of ptx.cuh's `fragment_column`
        weight = weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2).flatten(0, 3)
    return weight.unflatten(1, (-1, DEPTH // 8, 8)).permute(4, 1, 5, 6, 2, 0, 3).flatten(0, 2).contiguous()


def convolve(x: Tensor, packed: Tensor, epilogue: Epilogue) -> None:
    """`convolve_plain`, then `apply_epilogue_plain`. It needs a bias, and for three outputs takes no skip or gain."""
    bias, skip, gain, total, activated = epilogue
    if bias is None or (len(bias) < 8 and (total is None or skip is not None or activated is not None)):
        raise ValueError("The Hopper convolution needs a bias, and for three outputs it writes only their total.")
    (length, height, width, inputs), outputs, device = x.shape, len(bias), x.device
    steps, shape = 9 * inputs // DEPTH, (length - 2, height, width, outputs)
    jit.require("packed", packed, x.dtype, (steps, 3, DEPTH // 8, max(outputs, 8), 8), device)
    for name, each in ("skip", skip), ("total", total), ("activated", activated):
        if each is not None and jit.dense(name, each, x.dtype, shape, device) is not each:
            raise ValueError(f"{name} must be contiguous.")
    for name, each in ("bias", bias), ("gain", gain):
        if each is not None:
            jit.require(name, each, torch.float32, (outputs,), device)
    kernel = _load(KERNELS[x.dtype, outputs], jit.hopper_index(device, "The Hopper convolution"))

    rows, x = NARROW_ROWS if outputs <= 96 else WIDE_ROWS, x.contiguous()
    strides = [2 * stride for stride in (inputs, inputs * width, inputs * width * height)]
    x_map = kernel.tensor_map(x, (2 * inputs, width, height, length), strides, (16, COLUMNS + 2, rows + 2, 1))
    patches = shape[0] * -(-height // rows) * -(-width // COLUMNS)
    kernel.launch((jit.persistent_blocks(device, patches, 1), 1), x_map, packed, *shape[:3], steps, *epilogue)


@cache
def _load(name: str, device: int) -> jit.Kernel:
    return jit.Kernel(jit.build(SOURCE), name, device, threads=384, shared_bytes=SHARED_BYTES)
