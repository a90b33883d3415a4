"""A pipeline that does one rank's shard of the DiT and of the VAE's decoder, and still returns the whole of each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.backends.dit import Dit, Loop
from warmtalk.model.block import Attend, Block, BlockContext
from warmtalk.model.speakers import affinity, affinity_rope
from warmtalk.model.stem import TimeEmbedding, unpatchify
from warmtalk.model.vae import HALO, OnChunk
from warmtalk.parallel.group import RankGroup
from warmtalk.pipeline.core import DevicePipeline


def split(pipeline: DevicePipeline, group: RankGroup) -> DevicePipeline:
    dit = SplitDit(**vars(pipeline.dit), group=group)
    return replace(pipeline, dit=dit, decode=partial(decode_in_strips, pipeline.decode, group))


class TokenShards:
    """Each rank holds the same run of every frame's tokens, so a frame's audio is still all that they attend to.

    Where the runs do not come out even, the last ones are filled up with the frame's last token.
    """

    def __init__(self, group: RankGroup, frames: int, per_frame: int, device: torch.device) -> None:
        self._group, self._per_rank = group, math.ceil(per_frame / group.size)
        self._padded = self._per_rank * group.size != per_frame
        frame, place = torch.arange(frames, device=device)[:, None], torch.arange(per_frame, device=device)
        padded_places = torch.arange(group.size * self._per_rank, device=device).clamp_max(per_frame - 1)
        owner, place_in_run = place // self._per_rank, place % self._per_rank
        # Two lookups, between the model's order and that of all the shards laid end to end.
        self._to_shards = (frame * per_frame + padded_places.view(-1, 1, self._per_rank)).flatten(1)
        self._to_whole = ((owner * frames + frame) * self._per_rank + place_in_run).flatten()

    def shard(self, whole: Tensor) -> Tensor:
        return whole[self._to_shards[self._group.rank]]

    def unshard(self, shard: Tensor) -> Tensor:
        return self._group.all_gather(shard).flatten(0, 1)[self._to_whole]

    def attend(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Ulysses: exchange some tokens of every head for every token of some heads, attend, and go back."""
        ranks, (tokens, heads, _) = self._group.size, q.shape
        if padding := -heads % ranks:
            q, k, v = (F.pad(x, (0, 0, 0, padding)) for x in (q, k, v))
        by_rank = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
        qkv = self._group.all_to_all(torch.stack(by_rank, dim=2).contiguous()).flatten(0, 1)
        if self._padded:
            attended = attend(*qkv[self._to_whole].unbind(1))[self._to_shards]
        else:  # to attention, any order of the tokens is as good as the model's
            attended = attend(*qkv.unbind(1)).unflatten(0, (ranks, tokens))
        return self._group.all_to_all(attended.contiguous()).transpose(0, 1).flatten(1, 2)[:, :heads].contiguous()

    def speaker_rope(self, q: Tensor, k: Tensor, masks: Tensor) -> Tensor:
        """A token's label takes the whole first frame's keys, and is scaled by the range over all tokens."""
        first_frame = self._group.all_gather(k[: self._per_rank]).flatten(0, 1)
        return self.shard(affinity_rope(self.unshard(affinity(q, first_frame, masks).T).T))


@dataclass(frozen=True)
class SplitDit(Dit):
    group: RankGroup

    def _velocity(self, latent: Tensor, condition: Tensor, time: TimeEmbedding, rope: Tensor, loop: Loop) -> Tensor:
        frames = latent.shape[1]
        shards = TokenShards(self.group, frames, len(rope) // frames, latent.device)
        rope = shards.shard(rope)

        def run_block(block: Block, x: Tensor, attention: Attend, context: BlockContext) -> Tensor:
            mod = block.modulate(time.blocks)
            q, k, v = block.pre_attention(x, mod, rope)
            speakers = None if context.masks is None else shards.speaker_rope(q, k, context.masks)
            return block.post_attention(x, shards.attend(attention, q, k, v), mod, context, speakers)

        x = shards.shard(self.stem.patchify(latent, condition)).to(self.dtype)
        x = loop(run_block, x)
        return unpatchify(shards.unshard(self.stem.head(x, time.head)), latent.shape)


def decode_in_strips(
    decode: Callable[..., Tensor], group: RankGroup, latent: Tensor, on_chunk: OnChunk = lambda _: None
) -> Tensor:
    """Each rank decodes a strip across the longer side, with margins so wide that the joins are exact."""
    axis = 2 if latent.shape[2] > latent.shape[3] else 3
    length = latent.shape[axis]
    width = math.ceil(length / group.size)
    starts = [min(rank * width, length - width) for rank in range(group.size)]  # the last ones may overlap

    start = starts[group.rank]
    cut = slice(max(start - HALO, 0), start + width + HALO)
    decoded = decode(latent, (cut, slice(None)) if axis == 2 else (slice(None), cut))
    strips = group.all_gather(decoded.narrow(axis, 8 * (start - cut.start), 8 * width))

    frames = decoded.new_empty(*decoded.shape[:2], *(8 * side for side in latent.shape[2:]))
    for start, strip in zip(starts, strips, strict=True):
        frames.narrow(axis, 8 * start, 8 * width).copy_(strip)
    on_chunk(frames)
    return frames
