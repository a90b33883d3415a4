"""The elementwise ops and norms between a block's GEMMs. One program takes one token's row, and reads it once."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from warmtalk.kernels import formats
from warmtalk.kernels.formats import FP8, INT8, Activations, Format, Quantised, plain_quantise, plain_quantise_by
from warmtalk.kernels.fused import int8_rows
from warmtalk.model import layers

FP8_MAX = tl.constexpr(FP8.largest)
MIN_AMAX = tl.constexpr(formats.MIN_AMAX)
EPS = tl.constexpr(layers.EPS)
HEAD_WIDTH = tl.constexpr(layers.HEAD_WIDTH)


def quantise(x: Tensor, format: Format) -> Quantised:
    if format == INT8:
        return int8_rows.quantise(x)
    out = _empty_fp8(x)
    _quantise[(len(x),)](x.contiguous(), *out, **_row_shape(x))
    return out


def plain_gelu_to_int8(x: Tensor) -> Quantised:
    return plain_quantise(F.gelu(x, approximate="tanh"), INT8)


gelu_to_int8 = int8_rows.gelu


def plain_gelu_by(x: Tensor, scale: Tensor) -> Quantised:
    return plain_quantise_by(F.gelu(x.float(), approximate="tanh"), scale)


def gelu_by(x: Tensor, scale: Tensor) -> Quantised:
    """GELU in FP8, by a scale that was fixed beforehand."""
    out = Quantised(x.new_empty(x.shape, dtype=FP8.dtype), scale)
    _gelu[(len(x),)](x.contiguous(), *out, **_row_shape(x))
    return out


def plain_add(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    return (x + (update if gate is None else gate * update)).to(x.dtype)


def add(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    total = torch.empty_like(x)
    _add[(len(x),)](x, update, gate, total, **_row_shape(x))
    return total


def plain_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, format: Format | None) -> Activations:
    if format:
        return plain_layer_norm_with_norms(x, scale, shift, format)[0]
    return layers.layer_norm(x.float(), scale, shift).to(x.dtype)


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, format: Format | None) -> Activations:
    if format:
        return _quantised_layer_norm(x, scale, shift, format, None)
    out = x.new_empty(x.shape)
    _layer_norm[(len(x),)](x, scale, shift, out, None, None, **_row_shape(x))
    return out


def plain_layer_norm_with_norms(x: Tensor, scale: Tensor, shift: Tensor, format: Format) -> tuple[Quantised, Tensor]:
    y = layers.layer_norm(x.float(), scale, shift)
    return plain_quantise(y.to(x.dtype) if format.rotated else y, format), row_norms(y)  # tensor cores rotate 16 bits


def layer_norm_with_norms(x: Tensor, scale: Tensor, shift: Tensor, format: Format) -> tuple[Quantised, Tensor]:
    """`layer_norm` in 8 bits, and the `row_norms` of its result."""
    norms = x.new_empty((len(x), 1), dtype=torch.float32)
    return _quantised_layer_norm(x, scale, shift, format, norms), norms


def _quantised_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, format: Format, norms: Tensor | None) -> Quantised:
    if format == INT8:
        return int8_rows.layer_norm(x, scale, shift, norms)
    out = _empty_fp8(x)
    _layer_norm[(len(x),)](x, scale, shift, *out, norms, **_row_shape(x))
    return out


def row_norms(x: Tensor) -> Tensor:
    """Euclidean, as fp32 [rows, 1]."""
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)


plain_apply_rope = layers.apply_rope


def apply_rope(x: Tensor, rope: Tensor, weight: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape)
    _apply_rope[(len(x),)](x, x.stride(0), rope, weight, out, **_row_shape(x))
    return layers.split_heads(out)


def _row_shape(x: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 1024, 1), 8)}


def _empty_fp8(x: Tensor) -> Quantised:
    return Quantised(x.new_empty(x.shape, dtype=FP8.dtype), x.new_empty((len(x), 1), dtype=torch.float32))


@triton.jit
def _this_row(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    # Four adjacent channels to a thread. With more, a warp's loads of fp32 gains are strided, and L1 is the limit.
    column = tl.max_contiguous(tl.multiple_of(tl.arange(0, BLOCK), 4), 4)
    return tl.program_id(0).to(tl.int64), column, column < WIDTH


@triton.jit
def _store_row(y: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write `y`, which is zero past the row's end. If there are `scales`, quantise it."""
    row, column, mask = _this_row(WIDTH, BLOCK)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(y)), MIN_AMAX) / FP8_MAX
        tl.store(scales + row, scale)
        y *= 1 / scale
    tl.store(out + row * WIDTH + column, y.to(out.dtype.element_ty), mask)


@triton.jit
def _quantise(x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column, mask = _this_row(WIDTH, BLOCK)
    _store_row(tl.load(x + row * WIDTH + column, mask, 0).to(tl.float32), out, scales, WIDTH, BLOCK)


@triton.jit
def _gelu(x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column, mask = _this_row(WIDTH, BLOCK)
    y = tl.load(x + row * WIDTH + column, mask, 0).to(tl.float32)
    # (1 + tanh u) / 2 is the sigmoid of 2u. The constant is -2 √(2/π) log₂e.
    y /= 1 + tl.exp2(-2.302208198 * y * (1 + 0.044715 * y * y))
    _store_row(y * (1 / tl.load(scales + row)), out, None, WIDTH, BLOCK)


@triton.jit
def _add(
    x: tl.tensor, update: tl.tensor, gate: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column, mask = _this_row(WIDTH, BLOCK)
    change = tl.load(update + row * WIDTH + column, mask, 0).to(tl.float32)
    if gate is not None:
        change *= tl.load(gate + column, mask, 0)
    _store_row(tl.load(x + row * WIDTH + column, mask, 0) + change, out, None, WIDTH, BLOCK)


@triton.jit
def _layer_norm(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    norms: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = _this_row(WIDTH, BLOCK)
    y = tl.load(x + row * WIDTH + column, mask, 0).to(tl.float32)
    y = tl.where(mask, y - tl.sum(y) / WIDTH, 0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + EPS)
    y = y * tl.load(scale + column, mask, 0) + tl.load(shift + column, mask, 0)
    if norms is not None:
        tl.store(norms + row, tl.sqrt(tl.sum(y * y)))
    _store_row(y, out, scales, WIDTH, BLOCK)


@triton.jit
def _apply_rope(
    x: tl.tensor,
    stride: int,
    rope: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = _this_row(WIDTH, BLOCK)
    y = tl.load(x + row * stride + column, mask, 0).to(tl.float32)
    if weight is not None:
        y *= tl.rsqrt(tl.sum(y * y) / WIDTH + EPS) * tl.load(weight + column, mask, 0)
    a, b = tl.split(y.reshape(BLOCK // 2, 2))
    cos, sin = tl.split(tl.load(rope + row * HEAD_WIDTH + column % HEAD_WIDTH).reshape(BLOCK // 2, 2))
    _store_row(tl.interleave(a * cos - b * sin, a * sin + b * cos), out, None, WIDTH, BLOCK)
