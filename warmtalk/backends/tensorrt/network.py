"""`warmtalk.model.block` as TensorRT layers. Products run in FP8 or bf16, and all between them in fp32.

The keys of the prompt, the picture and the audio are made in the engine, which adds 0.4% to its products. Made outside,
they would need a third of the block's weights in PyTorch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.backends.tensorrt.graph import Graph, Value
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.windows import latent_frames
from warmtalk.model.block import Modulation
from warmtalk.model.layers import EPS, HEAD_WIDTH
from warmtalk.model.stem import TEXT_ROWS, StemSizes
from warmtalk.weights.checkpoint import State

IMAGE_ROWS = 257


class QuantisedBlock(NamedTuple):
    """One block, as it goes into the engines."""

    state: State  # from `quantisation.quantise_block`
    scales: Mapping[str, float]


def input_types(sizes: StemSizes, spec: EngineSpec) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    frames = latent_frames(spec.window)
    tokens = frames * spec.frame_tokens
    return {
        "x": (torch.bfloat16, (tokens, sizes.width)),
        "time": (torch.float32, (6, sizes.width)),
        "rope": (torch.float32, (tokens, HEAD_WIDTH // 2, 2)),
        "attended": (torch.bfloat16, (tokens, sizes.width)),
        "text": (torch.bfloat16, (TEXT_ROWS, sizes.width)),
        "image": (torch.bfloat16, (IMAGE_ROWS, sizes.width)),
        "audio": (torch.bfloat16, (frames, sizes.audio_tokens, sizes.audio_width)),
    }


def define(
    sizes: StemSizes, spec: EngineSpec, post: QuantisedBlock | None, pre: QuantisedBlock | None, per_channel: bool
) -> Graph:
    """From one self-attention to the next: `post`'s second half gives `y`, and `pre`'s first gives q, k and v."""
    graph, types = Graph(), input_types(sizes, spec)

    def inputs(names: str) -> list[Value]:
        return [graph.input(name, *types[name]) for name in names.split()]

    x, time = inputs("x time")
    if post:
        x = _Block(graph, *post, per_channel).post_attention(x, time, *inputs("attended text image audio"))
        graph.output("y", x)
    if pre:
        qkv = _Block(graph, *pre, per_channel).pre_attention(x, time, *inputs("rope"))
        for name, value in zip("qkv", qkv, strict=True):
            graph.output(name, value)
    return graph


@dataclass(frozen=True)
class _Block:
    graph: Graph
    state: State
    scales: Mapping[str, float]
    per_channel: bool

    def pre_attention(self, x: Value, time: Value, rope: Value) -> tuple[Value, Value, Value]:
        mod = self._modulation(time)
        q, k, v = self._linears("self_attn.qkv", _layer_norm(x, mod.attn_scale + 1, mod.attn_shift), parts=3)
        q, k = self._rms_norm("self_attn.norm_q", q), self._rms_norm("self_attn.norm_k", k)
        return _apply_rope(q, rope), _apply_rope(k, rope), v

    def post_attention(self, x: Value, time: Value, attended: Value, text: Value, image: Value, audio: Value) -> Value:
        mod = self._modulation(time)
        x = (x.fp32() + mod.attn_gate * self._linear("self_attn.o", attended).fp32()).bf16()
        x = x + self._cross_attention(_layer_norm(x, self._row("norm3.weight"), self._row("norm3.bias")), text, image)
        x = x + self._audio_attention(_layer_norm(x, self._row("norm_x.weight"), self._row("norm_x.bias")), audio)
        hidden = self._linear("ffn.0", _layer_norm(x, mod.ffn_scale + 1, mod.ffn_shift)).fp32().gelu().bf16()
        return (x.fp32() + mod.ffn_gate * self._linear("ffn.2", hidden).fp32()).bf16()

    def _cross_attention(self, x: Value, text: Value, image: Value) -> Value:
        def by_head(rows: Value) -> Value:
            return rows.reshape(1, rows.shape[0], -1, HEAD_WIDTH).permute(0, 2, 1, 3)

        def attend(rows: Value, suffix: str) -> Value:
            k = self._rms_norm(f"cross_attn.norm_k{suffix}", self._linear(f"cross_attn.k{suffix}", rows))
            v = self._linear(f"cross_attn.v{suffix}", rows)
            return q.attend(by_head((k * HEAD_WIDTH**-0.5).bf16()), by_head(v)).permute(0, 2, 1, 3).reshape(*x.shape)

        q = by_head(self._rms_norm("cross_attn.norm_q", self._linear("cross_attn.q", x)).bf16())
        return self._linear("cross_attn.o", attend(text, "") + attend(image, "_img"))

    def _audio_attention(self, x: Value, audio: Value) -> Value:
        """With the query's weights folded into the keys, and the output's into the values, as in `QuantisedBlock`."""
        (frames, keys, _), width = audio.shape, x.shape[1]
        heads, name = width // HEAD_WIDTH, "audio_cross_attn"

        def fold(rows: Value, weight: Tensor) -> Value:
            """[frames, keys, width] times each head's [128, width], as [heads, frames, keys, width]."""
            by_head = rows.reshape(frames * keys, heads, HEAD_WIDTH).permute(1, 0, 2)
            folded = by_head.matmul(self.graph.constant(weight.reshape(heads, HEAD_WIDTH, width)))
            return folded.reshape(heads, frames, keys, width)

        k, v = self._linears(f"{name}.kv_linear", audio.reshape(frames * keys, -1), parts=2)
        k = k.reshape(frames, keys, width).fp32()
        k = (k - k.mean(1)) * HEAD_WIDTH**-0.5  # no softmax sees the mean, and bf16 logits would
        query_bias = self.graph.constant(self.state[f"{name}.q_linear.bias"].float().view(1, 1, width))
        bias = (k * query_bias).reshape(frames, keys, heads, HEAD_WIDTH).mean(3) * HEAD_WIDTH

        to_logits = fold(k.bf16(), self.state[f"{name}.q_linear.weight"]).permute(1, 3, 0, 2).reshape(frames, width, -1)
        to_output = fold(v, self.state[f"{name}.proj.weight"].T).permute(1, 0, 2, 3).reshape(frames, -1, width)
        logits = x.reshape(frames, -1, width).matmul(to_logits)
        weights = (logits.reshape(frames, -1, heads, keys).fp32() + bias.permute(0, 3, 2, 1)).softmax(3).bf16()
        attended = weights.reshape(frames, -1, heads * keys).matmul(to_output)
        return attended.reshape(*x.shape) + self._row(f"{name}.proj.bias")

    def _linear(self, name: str, x: Value) -> Value:
        return self._linears(name, x, parts=1)[0]

    def _linears(self, name: str, x: Value, parts: int) -> list[Value]:
        """A linear's output in equal parts. TensorRT makes one FP8 product of two dequantised operands."""
        constant = self.graph.constant
        weights = [constant(part) for part in self.state[f"{name}.weight"].chunk(parts)]
        if name in self.scales:
            scale = constant(torch.tensor(self.scales[name], dtype=torch.bfloat16))
            x = x.quantise(scale).dequantise(scale)
            by_row = self.state[f"{name}.weight_scale"].bfloat16().view(parts, -1)
            scales = by_row if self.per_channel else by_row[:, 0]
            weights = [weight.dequantise(constant(each)) for weight, each in zip(weights, scales, strict=True)]
        biases = self.state[f"{name}.bias"].view(parts, 1, -1)
        return [x.matmul(weight, True) + constant(bias) for weight, bias in zip(weights, biases, strict=True)]

    def _rms_norm(self, name: str, x: Value) -> Value:
        return _normalise(x.fp32()) * self._row(f"{name}.weight")

    def _modulation(self, time: Value) -> Modulation[Value]:
        return Modulation(*(self.graph.constant(self.state["modulation"][0]) + time).chunk(6, axis=0))

    def _row(self, name: str) -> Value:
        return self.graph.constant(self.state[name][None])


def _normalise(x: Value) -> Value:
    return x * ((x * x).mean(1) + EPS).rsqrt()


def _layer_norm(x: Value, scale: Value, shift: Value) -> Value:
    x = x.fp32()
    return (_normalise(x - x.mean(1)) * scale + shift).bf16()


def _apply_rope(x: Value, rope: Value) -> Value:
    tokens, pairs, _ = rope.shape
    a, b = x.reshape(tokens, -1, pairs, 2).chunk(2, axis=3)
    cos, sin = rope.reshape(tokens, 1, pairs, 2).chunk(2, axis=3)
    return (a * cos - b * sin).bf16().cat((a * sin + b * cos).bf16(), axis=3).reshape(*x.shape)
