"""The functions of plain.py for any GPU from the A100 on: INT8 products in Triton, and FP8 ones by PyTorch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmtalk.kernels.formats import INT8, Quantised
from warmtalk.kernels.fused import rows
from warmtalk.kernels.gemm import plain

# Three stages of these tiles fit the 99 KB of shared memory that a block has on a consumer card.
TILING = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 64, "BAND": 8, "num_warps": 8, "num_stages": 3}


def linear(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    if weight.values.dtype == INT8.dtype:
        return _int8_linear(x, weight, bias, None, None)
    return plain.linear(x, weight, bias)


def linear_with_norms(x: Quantised, weight: Quantised, bias: Tensor) -> tuple[Tensor, Tensor]:
    y = linear(x, weight, bias)
    return y, rows.row_norms(y)


def linear_residual(x: Quantised, weight: Quantised, bias: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    if weight.values.dtype == INT8.dtype:
        return _int8_linear(x, weight, bias, residual.contiguous(), gate)
    return rows.add(residual, plain.linear(x, weight, bias), gate)


def linear_gelu(x: Quantised, weight: Quantised, bias: Tensor, scale: Tensor) -> Quantised:
    return rows.gelu_by(linear(x, weight, bias), scale)


def _int8_linear(x: Quantised, weight: Quantised, bias: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor:
    (m, k), n = x.values.shape, len(weight.values)
    if k % TILING["DEPTH"] or weight.values.shape[1] != k:
        raise ValueError(
            f"The GEMM needs rotated operands of one width, but they have {k} and {weight.values.shape[1]}."
        )
    out = x.values.new_empty((m, n), dtype=torch.bfloat16)
    tiles = triton.cdiv(m, TILING["ROWS"]) * triton.cdiv(n, TILING["COLUMNS"])
    operands = (each.contiguous() for each in (*x, *weight, bias))
    _int8_gemm[(tiles,)](*operands, residual, gate, out, m, n, k, **TILING)
    return out


@triton.jit(do_not_specialize=["m"])
def _int8_gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Tiles are numbered within bands of `BAND` tiles down, so that those that run together share operands in L2."""
    across = tl.cdiv(N, COLUMNS)
    down, over = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(m, ROWS), across, BAND)
    row, column, channel = down * ROWS + tl.arange(0, ROWS), over * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)

    # A tile past the edge reads the last row again, which spares the loop its masks.
    x += tl.minimum(row, m - 1).to(tl.int64)[:, None] * K + channel[None, :]
    weight += tl.minimum(column, N - 1)[None, :] * K + channel[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, K, DEPTH):
        total = tl.dot(tl.load(x + first), tl.load(weight + first), total, out_dtype=tl.int32)

    row, column = row[:, None], column[None, :]
    y = total.to(tl.float32) * tl.load(x_scale + row, row < m) * tl.load(weight_scale + column, column < N)
    y += tl.load(bias + column, column < N)
    offsets, mask = row.to(tl.int64) * N + column, (row < m) & (column < N)
    if gate is not None:
        y *= tl.load(gate + column, column < N)
    if residual is not None:
        y += tl.load(residual + offsets, mask)
    tl.store(out + offsets, y.to(out.dtype.element_ty), mask)
