"""`cross_attention.cross_attention` in CUDA for Hopper GPUs, where it is several times as fast as in Triton."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warmtalk.kernels import jit
from warmtalk.kernels.formats import FP8, Activations, Quantised
from warmtalk.model.block import KV
from warmtalk.model.layers import HEAD_WIDTH

SOURCE = Path(__file__).with_suffix(".cu")

# The CUDA source asserts each of these.
TILE_KEYS = 64
TILE_BYTES = 33024
BLOCK_QUERIES = 128
SHARED_BYTES = 231280


def cross_attention(q: Tensor, q_norms: Tensor, weight: Tensor, text: KV, image: KV, fp8: bool) -> Activations:
    (tokens, width), device = q.shape, q.device
    heads = width // HEAD_WIDTH
    if not (tokens and len(text.k) and len(image.k)):
        raise ValueError("Cross-attention needs at least one query, one text key and one image key.")

    def keys_and_values(name: str, kv: KV) -> list[Tensor]:
        return [jit.dense(name, x, torch.bfloat16, (len(kv.k), heads, HEAD_WIDTH), device) for x in (kv.k, kv.v)]

    q = jit.dense("q", q, torch.bfloat16, (tokens, heads * HEAD_WIDTH), device)
    q_norms = jit.dense("q_norms", q_norms, torch.float32, (tokens, 1), device)
    weight = jit.dense("weight", weight, torch.float32, (width,), device)
    bias = None if text.bias is None else jit.dense("text.bias", text.bias, torch.float32, (len(text.k),), device)
    keys = (*keys_and_values("text", text), bias, len(text.k), *keys_and_values("image", image), len(image.k))
    pack, attend = _load(jit.hopper_index(device, "Hopper cross-attention"))

    text_tiles = -(-len(text.k) // TILE_KEYS)
    all_tiles = text_tiles + -(-len(image.k) // TILE_KEYS)
    tiles = q.new_empty((heads, all_tiles, TILE_BYTES), dtype=torch.uint8)
    v_amax = q_norms.new_empty(heads, all_tiles)
    pack.launch((all_tiles, heads), *keys, weight, tiles, v_amax)

    out, scale = torch.empty_like(q, dtype=FP8.dtype if fp8 else q.dtype), torch.empty_like(q_norms) if fp8 else None
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    grid = (min(max(multiprocessors // heads, 1), -(-tokens // BLOCK_QUERIES)), heads)
    attend.launch(grid, q, q_norms, tiles, v_amax, tokens, text_tiles, all_tiles, out, scale)
    return out if scale is None else Quantised(out, scale)


@cache
def _load(device: int) -> tuple[jit.Kernel, jit.Kernel]:
    cubin = jit.build(SOURCE)
    pack = jit.Kernel(cubin, "pack", device, threads=256)
    return pack, jit.Kernel(cubin, "cross_attend", device, threads=384, shared_bytes=SHARED_BYTES)
