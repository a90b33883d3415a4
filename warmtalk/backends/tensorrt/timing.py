"""One engine's speed beside that of the same block on `fp8`."""

import time
from collections.abc import Callable

import torch

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.tensorrt.running import Engine
from warmtalk.model.block import Block, BlockContext
from warmtalk.model.layers import split_heads
from warmtalk.weights.checkpoint import State
from warmtalk.weights.derived.engines import BlockTimes

REPEATS = 20  # about a second for each, so that both run at the GPU's power limit
PROMPT_TOKENS = 64  # `fp8` attends to a prompt's own tokens, where an engine always takes 512


@torch.no_grad()
def time_block(engine: Engine, block: Block, attention: AttentionKernel, inputs: State) -> BlockTimes:
    """Each with its self-attention, since `fp8` does part of its work inside that kernel."""
    scratch, text = engine.resources.scratch(), inputs["text"][:PROMPT_TOKENS]
    outputs = engine(inputs, scratch)
    q, k, v = (split_heads(outputs[name]) for name in "qkv")
    text_kv = block.text_kv(text, text.new_zeros(len(text), dtype=torch.float32))
    context = BlockContext(text_kv, block.image_kv(inputs["image"]), block.audio_kv(inputs["audio"][None]))

    def on_engine() -> object:
        return engine(inputs | {"attended": attention(q, k, v).flatten(1)}, scratch)

    def on_fp8() -> object:
        return block(inputs["x"], inputs["time"], inputs["rope"], context, attention)

    return BlockTimes(_seconds(on_engine, scratch.device), _seconds(on_fp8, scratch.device))


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(2):  # the first round compiles, and warms the GPU up
        start = time.perf_counter()
        for _ in range(REPEATS):
            run()
        synchronize(device)
    return (time.perf_counter() - start) / REPEATS
