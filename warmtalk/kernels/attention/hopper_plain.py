"""The Hopper attention kernels in plain PyTorch: the same roundings, on any device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

DIM = 128  # channels in a head
KEYS = 128  # keys in a tile
GROUPS = 16  # a centre is the median of 16 means of 16 tokens
SMALLEST = 1e-35  # a floor under every largest magnitude
TOP_CODE = 126  # the byte of 448, e4m3's largest number
CODES_PER_SCORE = 8 * math.log2(math.e) / math.sqrt(DIM)  # e4m3 has 8 codes to an octave
SCORES_AT_ONCE = 2**28


class Turn(NamedTuple):
    """What makes queries and keys of the raw products: an RMS norm over all heads, then the rotation."""

    q_weight: Tensor  # fp32 [heads * 128]
    k_weight: Tensor
    rope: Tensor  # fp32 [tokens, 64, 2]: cos, sin


class Quantised(NamedTuple):
    """Eight-bit numbers, and the fp32 scales that broadcast over them."""

    numbers: Tensor
    scales: Tensor

    def restored(self) -> Tensor:
        return self.numbers.float() * self.scales


def turned(x: Tensor, weight: Tensor, rope: Tensor) -> Tensor:
    """[tokens, heads, 128] after the norm and the rotation, in fp32."""
    normed = torch.nn.functional.rms_norm(x.flatten(1).float(), weight.shape, weight, eps=1e-6)
    a, b = normed.view(len(x), -1, DIM // 2, 2).unbind(-1)
    cos, sin = rope[:, None].unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(2)


def centre(x: Tensor) -> Tensor:
    """The mean over tokens, estimated from an even sample in a way that an outlying token cannot move."""
    sample = x[torch.arange(GROUPS**2, device=x.device) * len(x) // GROUPS**2].float()
    return (sample / GROUPS).unflatten(0, (GROUPS, GROUPS)).sum(0).sort(0).values[GROUPS // 2 - 1]


def quantise_queries(q: Tensor) -> Quantised:
    """int8 [heads, tokens, 128], with a scale for each token."""
    heads = q.float().transpose(0, 1)
    return _quantise(heads, _largest(heads, (2,)), torch.int8)


def quantise_keys(k: Tensor) -> Quantised:
    """int8 [heads, tiles, 8, 4, 4, 128]: the four runs of 4 keys in every 16 each have a scale for the tile."""
    runs = _tiled(k - centre(k)).unflatten(2, (8, 4, 4))
    top = _largest(runs, (2, 4, 5))
    if len(k) % KEYS:  # under another scale, a padding key could outscore the key that it repeats
        top[:, -1] = top[:, -1].amax(2, keepdim=True)
    return _quantise(runs, top, torch.int8)


def quantise_values(v: Tensor) -> Quantised:
    """e4m3 [heads, tiles, 128 keys, 128], with a scale for each tile."""
    tiles = _tiled(v - centre(v))
    return _quantise(tiles, _largest(tiles, (2, 3)), torch.float8_e4m3fn)


def simulate(q: Tensor, k: Tensor, v: Tensor, turn: Turn | None = None) -> Tensor:
    """What `hopper.attend` computes, as bf16 [len(q), heads, 128]. With no `turn`, q may be any subset of the rows."""
    if turn is not None:
        q, k = turned(q, turn.q_weight, turn.rope), turned(k, turn.k_weight, turn.rope)
    queries = quantise_queries(q).restored() * CODES_PER_SCORE
    keys = quantise_keys(k).restored().flatten(1, -2)
    values = quantise_values(v).restored().flatten(1, 2)[:, : len(v)]
    rows = max(1, SCORES_AT_ONCE // keys.shape[1])
    heads = [
        torch.cat([_attend(some, head_k, head_v) for some in head_q.split(rows)])
        for head_q, head_k, head_v in zip(queries, keys, values, strict=True)
    ]
    return (torch.stack(heads, 1) + centre(v)).bfloat16()


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head. A score counted in eighths of an octave, read as an e4m3 byte, is its own exponential."""
    scores = (q @ k.T).unflatten(1, (-1, KEYS))
    tops = scores.amax(-1, keepdim=True)
    tile_weights = (tops * (math.log(2) / 8)).softmax(1)
    # fp16 counts in whole numbers from 1024, so this one pass rounds, and leaves the code in the low byte.
    codes = torch.add(scores, 1024 + TOP_CODE - tops, out=torch.empty_like(scores, dtype=torch.float16))
    p = codes.clamp_(min=1024).view(torch.float8_e4m3fn)[..., ::2].float().mul_(tile_weights).flatten(1)[:, : len(v)]
    return p @ v / p.sum(1, keepdim=True)


def _tiled(x: Tensor) -> Tensor:
    """[tokens, heads, 128] to [heads, tiles, 128 keys, 128], repeating the last token to fill the last tile."""
    return torch.cat([x, x[-1:].expand(-len(x) % KEYS, -1, -1)]).transpose(0, 1).unflatten(1, (-1, KEYS))


def _largest(x: Tensor, over: tuple[int, ...]) -> Tensor:
    return x.abs().amax(over, keepdim=True).clamp(min=SMALLEST)


def _quantise(x: Tensor, top: Tensor, dtype: torch.dtype) -> Quantised:
    limit = 127 if dtype == torch.int8 else 448
    scaled = x * (torch.full_like(top, limit) / top)  # a true division: `limit / top` would round twice
    return Quantised((scaled.round() if dtype == torch.int8 else scaled).to(dtype), top * (1 / limit))
