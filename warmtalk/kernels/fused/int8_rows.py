"""The passes of rows.py that end in rotated INT8. They are CUDA, since Triton cannot keep the rotation in registers."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warmtalk.kernels import jit
from warmtalk.kernels.formats import INT8, ROTATED_CHANNELS, Quantised

SOURCE = Path(__file__).with_suffix(".cu")

# The CUDA source asserts each of these.
MAX_THREADS = 512
NORM_ROWS = 2


def quantise(x: Tensor) -> Quantised:
    return _launch("int8_quantise", x, 1)


def gelu(x: Tensor) -> Quantised:
    return _launch("int8_gelu", x, 1)


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, norms: Tensor | None) -> Quantised:
    """Fills `norms` [rows, 1] too, if it is given."""
    scale = jit.dense("scale", scale, torch.float32, x.shape[1:], x.device)
    shift = jit.dense("shift", shift, torch.float32, x.shape[1:], x.device)
    return _launch("int8_layer_norm", x, NORM_ROWS, scale, shift, norms)


def _launch(name: str, x: Tensor, rows_a_block: int, *further: Tensor | None) -> Quantised:
    rows, width = x.shape
    groups = -(-width // ROTATED_CHANNELS)
    threads = -(-groups // 8) * 32  # a quad for each group, in whole warps
    if not (rows and 0 < threads <= MAX_THREADS) or width % 8:
        raise ValueError(f"INT8 needs rows of up to {32 * MAX_THREADS} channels in 8s, but x is {list(x.shape)}.")
    x = jit.dense("x", x, torch.bfloat16, x.shape, x.device)
    values = x.new_empty((rows, groups * ROTATED_CHANNELS), dtype=INT8.dtype)
    out = Quantised(values, x.new_empty((rows, 1), dtype=torch.float32))
    _load(name, x.get_device(), threads).launch((-(-rows // rows_a_block), 1), x, rows, width, *out, *further)
    return out


@cache
def _load(name: str, device: int, threads: int) -> jit.Kernel:
    options = jit.options_for(torch.cuda.get_device_capability(device))
    return jit.Kernel(jit.build(SOURCE, options), name, device, threads)
