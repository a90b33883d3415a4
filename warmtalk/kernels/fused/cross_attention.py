"""Attention to a few keys: the prompt's and the picture's, and a frame's audio."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmtalk.kernels.fused.rows import EPS, HEAD_WIDTH
from warmtalk.model.block import KV
from warmtalk.model.layers import attend, rms_norm, split_heads

LOG2_E = tl.constexpr(1.4426950408889634)
TILING = {"QUERIES": 64, "KEYS": 32, "num_warps": 4, "num_stages": 3}


def plain_cross_attention(q: Tensor, weight: Tensor, text: KV, image: KV) -> Tensor:
    q = split_heads(rms_norm(q, weight))
    return (attend(q, *text) + attend(q, *image)).flatten(1)


def cross_attention(q: Tensor, weight: Tensor, text: KV, image: KV) -> Tensor:
    """RMS-norm the queries [tokens, width], and add their attention to the text to their attention to the image."""
    tokens, width = q.shape
    q_norms = torch.linalg.vector_norm(q, dim=1, dtype=torch.float32)
    out = torch.empty_like(q)
    grid = (triton.cdiv(tokens, TILING["QUERIES"]), width // HEAD_WIDTH.value)
    _cross_attention[grid](
        q, q_norms, weight, *text, len(text.k), image.k, image.v, len(image.k), out, tokens, width, **TILING
    )
    return out


def plain_audio_softmax(logits: Tensor, bias: Tensor) -> Tensor:
    return (logits.unflatten(-1, bias.shape[1:]) + bias[:, None]).softmax(dim=-2).flatten(-2).to(logits.dtype)


def audio_softmax(logits: Tensor, bias: Tensor) -> Tensor:
    """Softmax over the keys of `logits` [frames, tokens, (keys, heads)] plus `bias` [frames, keys, heads]."""
    frames, tokens, _ = logits.shape
    _, keys, head_count = bias.shape
    out = torch.empty_like(logits)
    padded = triton.next_power_of_2(keys), triton.next_power_of_2(head_count)
    _audio_softmax[(tokens, frames)](logits, bias, out, keys, head_count, *padded, num_warps=1)
    return out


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
    tl.store(out + offsets, attended, mask)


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


@triton.jit
def _audio_softmax(
    logits: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    frame = tl.program_id(1)
    row = (frame * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (KEYS * HEADS)
    key, head = tl.arange(0, PADDED_KEYS)[:, None], tl.arange(0, PADDED_HEADS)[None, :]
    offsets, mask = key * HEADS + head, (key < KEYS) & (head < HEADS)
    x = tl.load(logits + row + offsets, mask, float("-inf")) + tl.load(bias + frame * (KEYS * HEADS) + offsets, mask, 0)
    p = tl.exp(x - tl.max(x, axis=0, keep_dims=True))
    tl.store(out + row + offsets, (p * (1 / tl.sum(p, axis=0, keep_dims=True))).to(out.dtype.element_ty), mask)
