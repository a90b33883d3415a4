"""The whole DiT: the stem, and blocks that a backend supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warmtalk.backends.attention import AttentionKernel
from warmtalk.model.block import KV, Block, BlockContext
from warmtalk.model.stem import Stem, Time
from warmtalk.system.timing import nvtx
from warmtalk.weights.checkpoint import Checkpoint, in_adapter


@dataclass(frozen=True)
class Dit:
    backend: str
    stem: Stem
    blocks: Sequence[Block]
    attentions: Sequence[AttentionKernel]  # one for each block
    dtype: torch.dtype  # of the residual stream

    def text_kv(self, encoded: Tensor) -> list[KV]:
        rows, bias = self.stem.text(encoded)
        rows = rows.to(self.dtype)
        return [block.text_kv(rows, bias) for block in self.blocks]

    def image_kv(self, encoded: Tensor) -> list[KV]:
        rows = self.stem.image(encoded).to(self.dtype)
        return [block.image_kv(rows) for block in self.blocks]

    def audio_kv(self, voices: Sequence[Tensor], start: int, latent_frames: int) -> list[KV]:
        tokens = torch.stack([self.stem.audio(voice, start, latent_frames) for voice in voices]).to(self.dtype)
        return [block.audio_kv(tokens) for block in self.blocks]

    def velocity(
        self,
        latent: Tensor,
        condition: Tensor,
        time: Time,
        rope: Tensor,
        contexts: Sequence[BlockContext],
        after_block: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """One forward. It only queues work on the GPU, and never waits for it."""
        x = self.stem.tokens(latent, condition).to(self.dtype)
        for index, (block, attention, context) in enumerate(zip(self.blocks, self.attentions, contexts, strict=True)):
            with nvtx(f"block {index}"):
                x = block(x, time.blocks, rope, context, attention.attend)
            after_block()
        return self.stem.velocity(x, time, latent.shape)

    def swap_adapter(self, checkpoint: Checkpoint) -> None:
        """Overwrite the audio layers, which no backend quantises, with the checkpoint's."""
        modules = {"": self.stem} | {f"blocks.{index}.": block for index, block in enumerate(self.blocks)}
        for prefix, module in modules.items():
            for name, parameter in module.named_parameters():
                if in_adapter(name):
                    parameter.copy_(checkpoint.read(prefix + name, parameter.device))

    @property
    def attention(self) -> str:
        return " + ".join(dict.fromkeys(attention.name for attention in self.attentions))
