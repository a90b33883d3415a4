"""The Hopper attention kernels in plain PyTorch: the same roundings, on any device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.kernels.attention.norm_rope import NormRope
from warmtalk.kernels.formats import hadamard_rotate

DIM = 128  # channels in a head
KEYS = 128  # keys in a tile
GROUPS = 16  # a centre is the median of 16 means of 16 tokens
MIN_AMAX = 1e-35  # a floor under every largest magnitude
MAX_CODE = 126  # the byte of 448, e4m3's largest number
CODES_PER_SCORE = 8 * math.log2(math.e) / math.sqrt(DIM)  # e4m3 has 8 codes to an octave
SCORES_AT_ONCE = 2**28


class ScaledCodes(NamedTuple):
    """Eight-bit numbers, and the fp32 scales that broadcast over them."""

    codes: Tensor
    scales: Tensor

    def dequantise(self) -> Tensor:
        return self.codes.float() * self.scales


def centre(x: Tensor) -> Tensor:
    """The mean over tokens, estimated from an even sample in a way that an outlying token cannot move."""
    sample = x[torch.arange(GROUPS**2, device=x.device) * len(x) // GROUPS**2].float()
    return (sample / GROUPS).unflatten(0, (GROUPS, GROUPS)).sum(0).sort(0).values[GROUPS // 2 - 1]


def quantise_queries(q: Tensor) -> ScaledCodes:
    """int8 [heads, tokens, 128], rotated, with a scale for each token."""
    heads = hadamard_rotate(q.bfloat16()).transpose(0, 1)
    return _quantise(heads, _amax(heads, (2,)), torch.int8)


def quantise_keys(k: Tensor) -> ScaledCodes:
    """int8 [heads, tiles, 8, 4, 4, 128], rotated. Each of the four runs of 4 keys in every 16 has a scale."""
    runs = _tiled(hadamard_rotate((k - centre(k)).bfloat16())).unflatten(2, (8, 4, 4))
    amax = _amax(runs, (2, 4, 5))
    if len(k) % KEYS:  # under another scale, a padding key could outscore the key that it repeats
        amax[:, -1] = amax[:, -1].amax(2, keepdim=True)
    return _quantise(runs, amax, torch.int8)


def quantise_values(v: Tensor) -> ScaledCodes:
    """e4m3 [heads, tiles, 128 keys, 128], with a scale for each tile."""
    tiles = _tiled(v - centre(v))
    return _quantise(tiles, _amax(tiles, (2, 3)), torch.float8_e4m3fn)


def simulate(q: Tensor, k: Tensor, v: Tensor, norm_rope: NormRope | None = None) -> Tensor:
    """What `hopper.attend` computes, as bf16 [len(q), heads, 128]. With no `norm_rope`, q may be a subset of rows."""
    if norm_rope is not None:
        q, k = norm_rope.apply(q, k)
    queries, keys = _rounded_queries_and_keys(q, k)
    values = quantise_values(v).dequantise().flatten(1, 2)[:, : len(v)]
    rows = max(1, SCORES_AT_ONCE // keys.shape[1])
    heads = [
        torch.cat([_attend(some, head_k, head_v) for some in head_q.split(rows)])
        for head_q, head_k, head_v in zip(queries, keys, values, strict=True)
    ]
    return (torch.stack(heads, 1) + centre(v)).bfloat16()


def simulate_coverage(q: Tensor, k: Tensor, masks: Tensor) -> Tensor:
    """`speakers.coverage` as `hopper.attend_fused` computes it: from the rounded scores and weights."""
    heads = zip(*_rounded_queries_and_keys(q, k), strict=True)
    return torch.stack([_attend(head_q, head_k, masks.T) for head_q, head_k in heads]).mean(0).T


def _rounded_queries_and_keys(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """[heads, tokens, 128], whose products are scores in e4m3's codes."""
    return quantise_queries(q).dequantise() * CODES_PER_SCORE, quantise_keys(k).dequantise().flatten(1, -2)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head. A score counted in eighths of an octave, read as an e4m3 byte, is its own exponential."""
    scores = (q @ k.T).unflatten(1, (-1, KEYS))
    tile_max = scores.amax(-1, keepdim=True)
    tile_weights = (tile_max * (math.log(2) / 8)).softmax(1)
    # fp16 counts in whole numbers from 1024, so this one pass rounds, and leaves the code in the low byte.
    codes = torch.add(scores, 1024 + MAX_CODE - tile_max, out=torch.empty_like(scores, dtype=torch.float16))
    p = codes.clamp_(min=1024).view(torch.float8_e4m3fn)[..., ::2].float().mul_(tile_weights).flatten(1)[:, : len(v)]
    return p @ v / p.sum(1, keepdim=True)


def _tiled(x: Tensor) -> Tensor:
    """[tokens, heads, 128] to [heads, tiles, 128 keys, 128], repeating the last token to fill the last tile."""
    return torch.cat([x, x[-1:].expand(-len(x) % KEYS, -1, -1)]).transpose(0, 1).unflatten(1, (-1, KEYS))


def _amax(x: Tensor, over: tuple[int, ...]) -> Tensor:
    return x.abs().amax(over, keepdim=True).clamp(min=MIN_AMAX)


def _quantise(x: Tensor, amax: Tensor, dtype: torch.dtype) -> ScaledCodes:
    limit = 127 if dtype == torch.int8 else 448
    scaled = x * (torch.full_like(amax, limit) / amax)  # a true division: `limit / amax` would round twice
    return ScaledCodes((scaled.round() if dtype == torch.int8 else scaled).to(dtype), amax * (1 / limit))
