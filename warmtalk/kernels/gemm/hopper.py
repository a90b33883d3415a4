"""The functions of plain.py, each as one kernel for Hopper GPUs. docs/concepts/gemm.md explains the design."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warmtalk.kernels import jit
from warmtalk.kernels.formats import FP8, INT8, Quantised

SOURCE = Path(__file__).with_name("hopper_gemm.cu")

# The CUDA source asserts each of these.
TILE_M = 128
TILE_N = 256
TILE_K = 128
CLUSTER = 2
SHARED_BYTES = 196672


def linear(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    out = _empty_output(x, weight, torch.bfloat16)
    _launch("linear", x, weight, bias, out, None)
    return out


def linear_with_norms(x: Quantised, weight: Quantised, bias: Tensor) -> tuple[Tensor, Tensor]:
    out = _empty_output(x, weight, torch.bfloat16)
    tile_norms = out.new_empty((-(-out.shape[1] // TILE_N), len(out), 1), dtype=torch.float32)
    _launch("linear", x, weight, bias, out, tile_norms)
    return out, torch.linalg.vector_norm(tile_norms, dim=0)


def linear_residual(x: Quantised, weight: Quantised, bias: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    out = _empty_output(x, weight, torch.bfloat16)
    residual = jit.dense("residual", residual, out.dtype, out.shape, out.device)
    if gate is not None:
        weight = Quantised(weight.values, weight.scale * gate[:, None])
        bias = torch.mul(bias, gate, out=torch.empty_like(bias))
    _launch("linear_residual", x, weight, bias, out, residual)
    return out


def linear_gelu(x: Quantised, weight: Quantised, bias: Tensor, scale: Tensor) -> Quantised:
    out = _empty_output(x, weight, FP8.dtype)
    scale = jit.dense("scale", scale, torch.float32, (len(out), 1), out.device)
    _launch("linear_gelu", x, weight, bias, out, scale)
    return Quantised(out, scale)


def _empty_output(x: Quantised, weight: Quantised, dtype: torch.dtype) -> Tensor:
    return x.values.new_empty((len(x.values), len(weight.values)), dtype=dtype)


def _launch(name: str, x: Quantised, weight: Quantised, bias: Tensor, out: Tensor, extra: Tensor | None) -> None:
    (m, n), k, device = out.shape, x.values.shape[-1], out.device
    if not (m and n and k) or n % 8 or k % 16:
        raise ValueError(f"The GEMM needs rows, outputs in 8s and inputs in 16s, but there are {m}, {n} and {k}.")
    prefix, dtype = ("int8", INT8.dtype) if weight.values.dtype == INT8.dtype else ("fp8", FP8.dtype)
    x_values = jit.dense("x", x.values, dtype, (m, k), device)
    weight_values = jit.dense("weight", weight.values, dtype, (n, k), device)
    vectors = (
        jit.dense("x.scale", x.scale, torch.float32, (m, 1), device),
        jit.dense("weight.scale", weight.scale, torch.float32, (n, 1), device),
        jit.dense("bias", bias, torch.bfloat16, (n,), device),
    )
    kernel = _load(f"{prefix}_{name}", jit.hopper_index(device, "The Hopper GEMM"))

    x_map = kernel.tensor_map(x_values, (k, m), (k,), (TILE_K, TILE_M))
    # wgmma gives lane t of a quad columns 8j + 2t + c of every 32. Loading the weight's row 8t + 2j + c in that place
    # gives the lane eight adjacent outputs, which it can write with one store. The axes are (k, c, t, j).
    weight_map = kernel.tensor_map(weight_values, (k, 2, n // 8, 4), (k, 8 * k, 2 * k), (TILE_K, 2, 4, 4))
    tiles = -(-m // (CLUSTER * TILE_M)) * -(-n // TILE_N)
    kernel.launch((jit.persistent_blocks(device, tiles, CLUSTER), 1), x_map, weight_map, m, n, k, *vectors, out, extra)


@cache
def _load(name: str, device: int) -> jit.Kernel:
    return jit.Kernel(jit.build(SOURCE), name, device, threads=384, shared_bytes=SHARED_BYTES)
