"""A known answer for each plan, worked out in plain PyTorch.

No token in a plan sees another. So the input repeats a few tokens all over each frame, the answer is small, and yet
every token of the engine's output is checked.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warmtalk.backends.tensorrt.network import QuantisedBlock, input_types
from warmtalk.backends.tensorrt.quantisation import make_simulated_block
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.windows import latent_frames
from warmtalk.model.block import Block, BlockContext, BlockSizes, Modulation
from warmtalk.model.layers import relative_error, rope_table
from warmtalk.model.stem import StemSizes
from warmtalk.weights.checkpoint import State

DISTINCT = 3  # tokens in a frame
BY_TOKEN = ("x", "attended", "rope")
# This tells a working engine from a broken one. `prove` measures its precision, on real activations.
MIN_ALLOWED = 0.1
MARGIN = 3  # over the error of the same rounding in bf16


@dataclass(frozen=True)
class KnownInput:
    distinct: State  # the inputs, with each distinct token once
    index: Tensor  # which of those each token is

    @classmethod
    def draw(cls, sizes: StemSizes, spec: EngineSpec, device: torch.device) -> "KnownInput":
        """From `RandomState`, whose stream is the same in every numpy."""
        random, frames, distinct = np.random.RandomState(0), latent_frames(spec.window), {}
        for name, (dtype, (rows, *rest)) in input_types(sizes, spec).items():
            shape = (frames * DISTINCT if name in BY_TOKEN else rows, *rest)
            distinct[name] = torch.from_numpy(random.standard_normal(shape)).to(dtype).to(device)
        distinct |= {"time": distinct["time"] / 10, "rope": rope_table(distinct["rope"][..., 0])}
        index = torch.arange(frames)[:, None] * DISTINCT + torch.arange(spec.frame_tokens) % DISTINCT
        return cls(distinct, index.flatten().to(device))

    def expanded(self) -> State:
        return {name: value[self.index] if name in BY_TOKEN else value for name, value in self.distinct.items()}

    @torch.no_grad()
    def answer(self, sizes: BlockSizes, post: QuantisedBlock | None, pre: QuantisedBlock | None) -> State:
        exact, rounded = (self._simulate(sizes, post, pre, dtype) for dtype in (torch.float32, torch.bfloat16))
        answer = {name: value.bfloat16().contiguous() for name, value in exact.items()}
        noise = self._worst(rounded, answer, slice(None))
        return answer | {"allowed": torch.tensor(max(MIN_ALLOWED, MARGIN * noise))}

    def error(self, outputs: State, answer: State) -> float:
        return self._worst(outputs, answer, self.index)

    def _worst(self, outputs: State, answer: State, tokens: Tensor | slice) -> float:
        """Of `y`, only what the block adds counts: the rest would be right in an engine that did nothing."""
        errors = []
        for name in sorted(answer.keys() - {"allowed"}):
            inputs = self.distinct["x"][tokens].float() if name == "y" else 0
            errors.append(relative_error(outputs[name] - inputs, answer[name][tokens] - inputs))
        return torch.stack(errors).max().item()

    def _simulate(
        self, sizes: BlockSizes, post: QuantisedBlock | None, pre: QuantisedBlock | None, dtype: torch.dtype
    ) -> State:
        def widened(state: State) -> State:
            return {name: value.to(dtype) if value.dtype == torch.bfloat16 else value for name, value in state.items()}

        def block_of(quantised: QuantisedBlock) -> tuple[Block, Modulation[Tensor]]:
            block = make_simulated_block(sizes, widened(quantised.state), quantised.scales)
            return block, block.modulate(inputs["time"])

        inputs, outputs = widened(self.distinct), {}
        x = inputs["x"]
        if post:
            block, mod = block_of(post)
            text = block.text_kv(inputs["text"], x.new_zeros(len(inputs["text"])))
            context = BlockContext(text, block.image_kv(inputs["image"]), block.audio_kv(inputs["audio"][None]))
            x = outputs["y"] = block.post_attention(x, inputs["attended"], mod, context, None)
        if pre:
            block, mod = block_of(pre)
            qkv = block.pre_attention(x, mod, inputs["rope"])
            outputs |= {name: y.flatten(1) for name, y in zip("qkv", qkv, strict=True)}
        return outputs
