"""The GEMMs as PyTorch runs them. Each epilogue is a step of its own."""

import torch
from torch import Tensor

from warmtalk.kernels.formats import FP8, MIN_AMAX, Quantised
from warmtalk.kernels.fused.rows import plain_add, plain_gelu_by, row_norms


def emulated_linear(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    """`linear` with no 8-bit hardware."""
    product = x.values.to(bias.dtype) @ weight.values.to(bias.dtype).T  # every 8-bit value is exact in 16 bits
    return (product * x.scale * weight.scale.T + bias).to(bias.dtype)


def linear(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    """x weightᵀ + bias, in the type of the bias."""
    if not (bias.is_cuda and weight.values.dtype == FP8.dtype):
        return emulated_linear(x, weight, bias)
    return torch._scaled_mm(
        x.values, weight.values.T, x.scale, weight.scale.view(1, -1), bias, out_dtype=bias.dtype, use_fast_accum=True
    )


def linear_with_norms(x: Quantised, weight: Quantised, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`linear`, and the `row_norms` of its result."""
    y = linear(x, weight, bias)
    return y, row_norms(y)


def linear_residual(x: Quantised, weight: Quantised, bias: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    """residual + gate * linear."""
    return plain_add(residual, linear(x, weight, bias), gate)


def linear_gelu(x: Quantised, weight: Quantised, bias: Tensor, scale: Tensor) -> Quantised:
    """GELU of `linear`, in FP8 by a `scale` [rows, 1] that is known beforehand: see `output_scale_terms`."""
    return plain_gelu_by(linear(x, weight, bias), scale)


def output_scale_terms(weight: Quantised, bias: Tensor) -> tuple[Tensor, Tensor]:
    """(slope, offset) such that slope * ‖x‖ + offset is an FP8 scale that holds every output of a row x.

    By Cauchy-Schwarz, |x · w + b| ≤ ‖x‖ ‖w‖ + |b|, and |GELU(y)| ≤ |y|.
    """
    largest_norm = (row_norms(weight.values.bfloat16()) * weight.scale).max()
    return largest_norm / FP8.largest, bias.abs().max().float().clamp_min(MIN_AMAX) / FP8.largest
