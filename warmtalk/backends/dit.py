"""The whole DiT: the stem, and blocks that a backend supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from warmtalk.backends.attention import AttentionKernel
from warmtalk.model.block import KV, Block, BlockContext
from warmtalk.model.stem import Stem, TimeEmbedding
from warmtalk.system.timing import nvtx
from warmtalk.weights.checkpoint import Checkpoint, in_adapter
from warmtalk.weights.offload import streamed
from warmtalk.weights.prepared import Prepared

Loop = Callable[[Callable[..., Any], Any], Any]  # given how to run one block and the first input, it runs them all
T = TypeVar("T")


class PerBlock(Sequence[T]):
    """A value for each block, made when it is first read.

    Making one is many small launches. In the first forward they hide behind the blocks that the GPU is still running.
    """

    def __init__(self, make: Callable[[int], T], blocks: int) -> None:
        self._make, self._indices = cache(make), range(blocks)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._indices[index])


@dataclass(frozen=True)
class Dit:
    backend: str
    stem: Stem
    blocks: Sequence[Block]
    attentions: Sequence[AttentionKernel]  # one for each block
    dtype: torch.dtype  # of the residual stream

    def text_kv(self, encoded: Tensor) -> list[KV]:
        tokens, bias = self.stem.embed_text(encoded)
        tokens = tokens.to(self.dtype)
        return self._map_blocks(lambda block: block.text_kv(tokens, bias), self.blocks, "cross_attn")

    def image_kv(self, encoded: Tensor) -> list[KV]:
        tokens = self.stem.embed_image(encoded).to(self.dtype)
        return self._map_blocks(lambda block: block.image_kv(tokens), self.blocks, "cross_attn")

    def audio_kv(self, voices: Sequence[Tensor], start: int, latent_frames: int) -> Sequence[KV]:
        tokens = torch.stack([self.stem.embed_audio(voice, start, latent_frames) for voice in voices]).to(self.dtype)

        def make(index: int) -> KV:  # usually in the first forward, when the block is on the GPU anyway
            return self._map_blocks(lambda block: block.audio_kv(tokens), [self.blocks[index]], "audio_cross_attn")[0]

        return PerBlock(make, len(self.blocks))

    def velocity(
        self,
        latent: Tensor,
        condition: Tensor,
        time: TimeEmbedding,
        rope: Tensor,
        contexts: Sequence[BlockContext],
        after_block: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """One forward pass. It only queues work on the GPU, and never waits for it."""

        def loop(run_block: Callable[..., T], x: T) -> T:
            with streamed(self.blocks, self.device) as blocks:
                steps = zip(blocks, self.attentions, contexts, strict=True)
                for index, (block, attention, context) in enumerate(steps):
                    with nvtx(f"block {index}"):
                        x = run_block(block, x, attention, context)
                    after_block()
            return x

        return self._velocity(latent, condition, time, rope, loop)

    def _velocity(self, latent: Tensor, condition: Tensor, time: TimeEmbedding, rope: Tensor, loop: Loop) -> Tensor:
        """A subclass says how one block is run, and what passes from each to the next."""

        def run_block(block: Block, x: Tensor, attention: AttentionKernel, context: BlockContext) -> Tensor:
            return block(x, time.blocks, rope, context, attention)

        x = loop(run_block, self.stem.patchify(latent, condition).to(self.dtype))
        return self.stem.velocity(x, time, latent.shape)

    def swap_adapter(self, checkpoint: Checkpoint | Prepared) -> None:
        """Overwrite the audio layers, which no backend quantises, with the checkpoint's."""
        modules = {"": self.stem} | {f"blocks.{index}.": block for index, block in enumerate(self.blocks)}
        for prefix, module in modules.items():
            for name, parameter in module.named_parameters():
                if in_adapter(name):
                    parameter.copy_(checkpoint.read(prefix + name, self.device))

    def _map_blocks(self, function: Callable[[Block], T], blocks: Sequence[Block], part: str) -> list[T]:
        """`function` may use only that part of a block, since no other is brought to the GPU."""
        with streamed([getattr(block, part) for block in blocks], self.device) as parts:
            return [function(block) for block, _ in zip(blocks, parts, strict=True)]

    @property
    def device(self) -> torch.device:
        return self.stem.patch_embedding.weight.device

    @property
    def attention(self) -> str:
        return " + ".join(dict.fromkeys(attention.name for attention in self.attentions))
