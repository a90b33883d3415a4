"""Attention to the prompt plus attention to the picture, each with a softmax of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmtalk.kernels.formats import FP8, MIN_AMAX, Activations, Quantised, plain_quantise_by
from warmtalk.kernels.fused.rows import EPS, HEAD_WIDTH
from warmtalk.model.block import KV
from warmtalk.model.layers import attend, split_heads

LOG2_E = tl.constexpr(1.4426950408889634)
TILING = {"QUERIES": 64, "KEYS": 32, "num_warps": 4, "num_stages": 3}


def plain_cross_attention(q: Tensor, q_norms: Tensor, weight: Tensor, text: KV, image: KV, fp8: bool) -> Activations:
    normed = q * (q_norms.square() / q.shape[1] + EPS.value).rsqrt() * weight
    heads = split_heads(normed.to(q.dtype))
    out = (attend(heads, *text) + attend(heads, *image)).flatten(1)
    return plain_quantise_by(out, _output_scale(len(q), text, image)) if fp8 else out


def cross_attention(q: Tensor, q_norms: Tensor, weight: Tensor, text: KV, image: KV, fp8: bool) -> Activations:
    """RMS-norm the queries [tokens, width], given their `row_norms`, and attend to both."""
    tokens, width = q.shape
    out = torch.empty_like(q, dtype=FP8.dtype if fp8 else q.dtype)
    scale = _output_scale(tokens, text, image) if fp8 else None
    grid = (triton.cdiv(tokens, TILING["QUERIES"]), width // HEAD_WIDTH.value)
    _cross_attention[grid](
        q, q_norms, weight, *text, len(text.k), image.k, image.v, len(image.k), out, scale, tokens, width, **TILING
    )
    return out if scale is None else Quantised(out, scale)


def _output_scale(tokens: int, text: KV, image: KV) -> Tensor:
    """An attention's result is a weighted mean of its values, so the sum of two is at most twice the largest value."""
    largest = torch.maximum(text.v.abs().max(), image.v.abs().max()).float().clamp_min(MIN_AMAX)
    return (2 * largest / FP8.largest).repeat(tokens, 1)


@triton.jit(do_not_specialize=["tokens", "text_count", "image_count"])
def _cross_attention(
    queries: tl.tensor,
    q_norms: tl.tensor,
    weight: tl.tensor,
    text_k: tl.tensor,
    text_v: tl.tensor,
    text_bias: tl.tensor,
    text_count: int,
    image_k: tl.tensor,
    image_v: tl.tensor,
    image_count: int,
    out: tl.tensor,
    out_scale: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    channel = tl.program_id(1) * HEAD_WIDTH + tl.arange(0, HEAD_WIDTH)[None, :]
    offsets, mask = token.to(tl.int64) * WIDTH + channel, token < tokens
    q, q_norm = tl.load(queries + offsets, mask, 0), tl.load(q_norms + token, mask, 1)
    q = (q * tl.rsqrt(q_norm * q_norm / WIDTH + EPS) * tl.load(weight + channel)).to(q.dtype)
    attended = _attend(q, text_k + channel, text_v + channel, text_bias, text_count, WIDTH, KEYS).to(q.dtype)
    attended += _attend(q, image_k + channel, image_v + channel, None, image_count, WIDTH, KEYS).to(q.dtype)
    if out_scale is not None:
        attended = attended * (1 / tl.load(out_scale))
    tl.store(out + offsets, attended.to(out.dtype.element_ty), mask)


@triton.jit
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, count: int, WIDTH: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """One head's online softmax, in base 2. `k` and `v` point at the head's channels of the first key."""
    row_max = tl.full([q.shape[0]], float("-inf"), tl.float32)
    row_sum = tl.zeros([q.shape[0]], tl.float32)
    accumulator = tl.zeros(q.shape, tl.float32)
    for first in range(0, count, KEYS):
        key = first + tl.arange(0, KEYS)
        real = key < count
        offset = tl.where(real, 0.0, float("-inf"))
        if bias is not None:
            offset += tl.load(bias + key, real, 0) * LOG2_E
        scores = tl.dot(q, tl.load(k + key[:, None] * WIDTH, real[:, None], 0).T)
        logits = scores * (LOG2_E * HEAD_WIDTH**-0.5) + offset[None, :]
        new_max = tl.maximum(row_max, tl.max(logits, axis=1))
        rescale, p = tl.exp2(row_max - new_max), tl.exp2(logits - new_max[:, None])
        accumulator = tl.dot(
            p.to(q.dtype), tl.load(v + key[:, None] * WIDTH, real[:, None], 0), accumulator * rescale[:, None]
        )
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, axis=1)
    return accumulator * (1 / row_sum)[:, None]
