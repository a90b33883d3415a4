"""Self-attention on Hopper GPUs, with INT8 scores and FP8 values. docs/concepts/attention.md explains the design."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.kernels import jit
from warmtalk.kernels.attention.hopper_plain import DIM, KEYS, simulate
from warmtalk.kernels.attention.norm_rope import NormRope
from warmtalk.kernels.formats import FP8

__all__ = ["NormRope", "Packed", "attend", "attend_fused", "attend_packed", "check", "pack", "simulate"]

PACK_SOURCE = Path(__file__).with_name("hopper_pack.cu")
ATTEND_SOURCE = Path(__file__).with_name("hopper_attend.cu")

# The CUDA sources assert each of these.
TILE_BYTES = 33024
BLOCK_QUERIES = 192
CLUSTER_QUERIES = 384
SHARED_BYTES = 185184


class Packed(NamedTuple):
    """Q, K and V in eight bits, laid out as hopper_layout.cuh describes."""

    queries: Tensor  # int8 [heads, padded tokens, 128]
    query_scales: Tensor  # fp32 [padded tokens, heads]
    tiles: Tensor  # uint8 [heads, tiles, TILE_BYTES]
    value_centre: Tensor  # fp32 [heads, 128]
    tokens: int


def check(device: torch.device | str) -> None:
    """Compile and load the kernels, or raise UnavailableError with the reason."""
    _kernels(torch.device(device))


def attend(q: Tensor, k: Tensor, v: Tensor, norm_rope: NormRope | None = None) -> Tensor:
    """softmax(q kᵀ / √128) v for each head. All four are bf16 [tokens, heads, 128]."""
    return attend_packed(pack(q, k, v, norm_rope))


def pack(q: Tensor, k: Tensor, v: Tensor, norm_rope: NormRope | None = None) -> Packed:
    """Quantise q, k and v, which may be views of one tensor. With `norm_rope`, q and k get their norm and RoPE."""
    _validate(q, k, v, norm_rope)
    kernels = _kernels(q.device)
    tokens, heads, _ = q.shape
    padded, tile_count = tokens + -tokens % CLUSTER_QUERIES, -(-tokens // KEYS)
    q_weight, k_weight, rope = map(_aligned, (x.flatten() for x in norm_rope)) if norm_rope else (None, None, None)
    q_args, k_args, v_args = ((x, x.stride(0), x.stride(1)) for x in map(_aligned, (q, k, v)))

    queries = q.new_empty((heads, padded, DIM), dtype=torch.int8)
    query_scales = q.new_empty((padded, heads), dtype=torch.float32)
    tiles = q.new_empty((heads, tile_count, TILE_BYTES), dtype=torch.uint8)
    centres = q.new_empty((2, heads, DIM), dtype=torch.float32)
    k_norms = centres.new_empty(padded)

    kernels.queries.launch((padded, 1), *q_args, *k_args, q_weight, rope, tokens, heads, queries, query_scales, k_norms)
    kernels.centres.launch((heads, 2), *k_args, *v_args, k_weight, rope, k_norms, tokens, centres)
    kernels.keys.launch((heads, tile_count), *k_args, k_weight, rope, k_norms, centres[0], tokens, tiles)
    kernels.values.launch((heads, tile_count), *v_args, centres[1], tokens, tiles)
    return Packed(queries, query_scales, tiles, centres[1], tokens)


def attend_packed(packed: Packed) -> Tensor:
    """The attention of what `pack` returned, as contiguous bf16 [tokens, heads, 128]."""
    return _launch(_kernels(packed.tiles.device).attend, packed)


def attend_fused(
    q: Tensor, k: Tensor, v: Tensor, norm_rope: NormRope | None, masks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """`attend`; and for three `masks` of zeros and ones, `speakers.coverage` from the same pass."""
    if masks is None:
        return attend(q, k, v, norm_rope), None
    if masks.ndim != 2 or not 0 < masks.shape[1] <= len(k):
        raise ValueError(f"masks must be [3, at most {len(k)} keys], but it is {list(masks.shape)}.")
    jit.require("masks", masks, torch.float32, (3, masks.shape[1]), q.device)
    packed, rows = pack(q, k, v, norm_rope), _mask_rows(masks)
    by_head = masks.new_empty(*packed.queries.shape[:2], 4)
    out = _launch(_kernels(q.device).attend_with_masks, packed, rows, len(rows), by_head)
    return out, by_head.mean(dim=0)[: len(q), 1:].T


def _launch(kernel: jit.Kernel, packed: Packed, *masks: jit.Argument) -> Tensor:
    heads, padded, _ = packed.queries.shape
    out = packed.queries.new_empty((packed.tokens, heads, DIM), dtype=torch.bfloat16)
    blocks = jit.persistent_blocks(out.device, heads * padded // CLUSTER_QUERIES, CLUSTER_QUERIES // BLOCK_QUERIES)
    kernel.launch((blocks, 1), *packed, heads, padded // BLOCK_QUERIES, out, *masks)
    return out


def _mask_rows(masks: Tensor) -> Tensor:
    """Rows 130 to 135 of V's first tiles, as `Problem` in hopper_attend.cu describes them."""
    rows = torch.stack([masks, torch.ones_like(masks)], dim=1).flatten(0, 1)
    tiles = F.pad(rows, (0, -masks.shape[1] % KEYS)).view(6, -1, KEYS).transpose(0, 1)
    swizzle = torch.arange(KEYS, device=masks.device) ^ torch.arange(32, 128, 16, device=masks.device)[:, None]
    return tiles.gather(2, swizzle.expand_as(tiles)).to(FP8.dtype, memory_format=torch.contiguous_format)


class _Kernels(NamedTuple):
    queries: jit.Kernel
    centres: jit.Kernel
    keys: jit.Kernel
    values: jit.Kernel
    attend: jit.Kernel
    attend_with_masks: jit.Kernel


def _kernels(device: torch.device) -> _Kernels:
    return _load(jit.hopper_index(device, "Hopper attention"))


@cache
def _load(device: int) -> _Kernels:
    packing, attending = jit.build(PACK_SOURCE), jit.build(ATTEND_SOURCE)
    return _Kernels(
        jit.Kernel(packing, "pack_queries", device, threads=128),
        jit.Kernel(packing, "find_centres", device, threads=256),
        jit.Kernel(packing, "pack_keys", device, threads=256),
        jit.Kernel(packing, "pack_values", device, threads=256),
        jit.Kernel(attending, "attend", device, threads=512, shared_bytes=SHARED_BYTES),
        jit.Kernel(attending, "attend_with_masks", device, threads=512, shared_bytes=SHARED_BYTES),
    )


def _validate(q: Tensor, k: Tensor, v: Tensor, norm_rope: NormRope | None) -> None:
    if q.ndim != 3 or q.shape[2] != DIM or not q.numel():
        raise ValueError(f"q must be [tokens, heads, {DIM}] and not empty, but it is {list(q.shape)}.")
    tokens, heads, _ = q.shape
    wanted = [(name, x, torch.bfloat16, [tokens, heads, DIM]) for name, x in zip("qkv", (q, k, v), strict=True)]
    if norm_rope:
        shapes = ([heads * DIM], [heads * DIM], [tokens, DIM // 2, 2])
        wanted += zip(norm_rope._fields, norm_rope, [torch.float32] * 3, shapes, strict=True)
    for name, x, dtype, shape in wanted:
        jit.require(name, x, dtype, shape, q.device)


def _aligned(x: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time; a view that does not allow this is copied."""
    offsets = (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1]))
    if x.stride(-1) == 1 and all(offset % 16 == 0 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)
