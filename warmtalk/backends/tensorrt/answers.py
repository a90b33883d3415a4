"""A known answer for each plan, worked out in plain PyTorch.

No token in a plan sees another. So the question repeats a few tokens all over each frame, the answer is small, and yet
every token of the engine's output is checked.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warmtalk.backends.tensorrt.network import Baked, input_types
from warmtalk.backends.tensorrt.quantisation import make_simulated_block
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.windows import latent_frames
from warmtalk.model.block import Block, BlockContext, BlockSizes, Modulation
from warmtalk.model.layers import relative_error, rope_table
from warmtalk.model.stem import StemSizes
from warmtalk.weights.checkpoint import State

DISTINCT = 3  # tokens in a frame
BY_TOKEN = ("x", "attended", "rope")
# This tells a working engine from a broken one. How precise it is, `prove` judges on real activations.
LEAST_ALLOWED = 0.1
MARGIN = 3  # over the error of the same rounding in bf16


@dataclass(frozen=True)
class Question:
    few: State  # the inputs, with each distinct token once
    spread: Tensor  # which of those each token is

    @classmethod
    def draw(cls, sizes: StemSizes, fit: EngineSpec, device: torch.device) -> "Question":
        random, frames, few = np.random.RandomState(0), latent_frames(fit.window), {}  # a stream that never changes
        for name, (dtype, (rows, *rest)) in input_types(sizes, fit).items():
            shape = (frames * DISTINCT if name in BY_TOKEN else rows, *rest)
            few[name] = torch.from_numpy(random.standard_normal(shape)).to(dtype).to(device)
        few |= {"time": few["time"] / 10, "rope": rope_table(few["rope"][..., 0])}
        spread = torch.arange(frames)[:, None] * DISTINCT + torch.arange(fit.frame_tokens) % DISTINCT
        return cls(few, spread.flatten().to(device))

    def inputs(self) -> State:
        return {name: value[self.spread] if name in BY_TOKEN else value for name, value in self.few.items()}

    @torch.no_grad()
    def answer(self, sizes: BlockSizes, ending: Baked | None, beginning: Baked | None) -> State:
        exact, rounded = (self._simulate(sizes, ending, beginning, dtype) for dtype in (torch.float32, torch.bfloat16))
        answer = {name: value.bfloat16().contiguous() for name, value in exact.items()}
        noise = self._worst(rounded, answer, slice(None))
        return answer | {"allowed": torch.tensor(max(LEAST_ALLOWED, MARGIN * noise))}

    def error(self, outputs: State, answer: State) -> float:
        return self._worst(outputs, answer, self.spread)

    def _worst(self, outputs: State, answer: State, tokens: Tensor | slice) -> float:
        """Of `y`, only what the block adds counts: the rest would be right in an engine that did nothing."""
        errors = []
        for name in sorted(answer.keys() - {"allowed"}):
            given = self.few["x"][tokens].float() if name == "y" else 0
            errors.append(relative_error(outputs[name] - given, answer[name][tokens] - given))
        return torch.stack(errors).max().item()

    def _simulate(self, sizes: BlockSizes, ending: Baked | None, beginning: Baked | None, dtype: torch.dtype) -> State:
        def widened(state: State) -> State:
            return {name: value.to(dtype) if value.dtype == torch.bfloat16 else value for name, value in state.items()}

        def block_of(baked: Baked) -> tuple[Block, Modulation[Tensor]]:
            block = make_simulated_block(sizes, widened(baked.state), baked.scales)
            return block, block.modulate(given["time"])

        given, outputs = widened(self.few), {}
        x = given["x"]
        if ending:
            block, mod = block_of(ending)
            text = block.text_kv(given["text"], x.new_zeros(len(given["text"])))
            context = BlockContext(text, block.image_kv(given["image"]), block.audio_kv(given["audio"][None]))
            x = outputs["y"] = block.post_attention(x, given["attended"], mod, context, None)
        if beginning:
            block, mod = block_of(beginning)
            outputs |= {
                name: y.flatten(1) for name, y in zip("qkv", block.pre_attention(x, mod, given["rope"]), strict=True)
            }
        return outputs
