"""Measuring, while the 16-bit model runs, what each 8-bit format would cost each layer on its real activations.

The host waits for the GPU only once a forward, so that queueing the many small kernels costs no time.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmtalk.backends.attention import ATTENTIONS
from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt import quantisation
from warmtalk.config.precision import BF16, CONTEXT_LINEARS, EIGHT_BIT_KERNEL, LINEARS
from warmtalk.kernels.formats import FORMATS, Quantised, plain_quantise, plain_quantise_by
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.kernels.gemm.plain import emulated_linear, output_scale_terms
from warmtalk.model.block import Block
from warmtalk.model.layers import EPS, HEAD_WIDTH, apply_rope, relative_error, rms_norm, split_heads
from warmtalk.weights.offload import streamed

SAMPLED_TOKENS = 512  # a linear's error is measured on about this many of its tokens, and its range on all
SAMPLED_QUERIES = 256  # an attention's on about this many queries, against all keys
SAMPLED_HEADS = 10  # of a self-attention in one forward. The next forward takes the next ten
KEPT_TOKENS = 32  # of each forward, until a layer's range is known and a static scale can be tried on them


@dataclass(frozen=True)
class Measurements:
    """Each figure is the largest over all the forwards."""

    timesteps: list[float]
    ranges: dict[str, float]  # of each linear's input
    linear_errors: dict[str, dict[str, float]]  # of its output, by format
    # Of the worst head. A self-attention's are by the format of qkv and then by the kernel. A cross-attention's are by
    # the format of q and then by that of the keys and values.
    attention_errors: dict[str, dict[str, dict[str, float]]]
    static_scales: dict[str, float]  # for each linear's input, where one FP8 scale must serve every token
    static_errors: dict[str, float]  # of its output under that scale
    per_matrix_errors: dict[str, float]  # the same, if the weight too has a single scale


class _Forward(NamedTuple):
    """The block that is running."""

    name: str
    block: Block
    rope: Tensor
    earlier: int  # how many forwards it has had


def centred_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention in fp32, less V's mean. Any weights at all reproduce that, so it would hide wrong scores."""
    scores = torch.einsum("qhc,khc->hqk", q.float() / math.sqrt(HEAD_WIDTH), k.float())
    return torch.einsum("hqk,khc->qhc", (scores if bias is None else scores + bias).softmax(-1), centred(v))


def centred(v: Tensor) -> Tensor:
    return v - v.mean(0, dtype=torch.float32)


def worst_head_error(actual: Tensor, expected: Tensor) -> Tensor:
    norm = partial(torch.linalg.vector_norm, dim=(0, 2))
    return (norm(actual.float() - expected) / norm(expected).clamp_min(1e-30)).max()


class Observer:
    """While it is entered, it measures `dit`'s forwards. `text` and `image` are what the encoders gave."""

    @torch.no_grad()
    def __init__(self, dit: Dit, text: Tensor, image: Tensor) -> None:
        self._dit = dit
        text, self._text_bias = dit.stem.embed_text(text)
        self._text, self._image = text.to(dit.dtype), dit.stem.embed_image(image).to(dit.dtype)
        self._largest: dict[tuple[str, ...], Tensor] = {}  # by their path in `Measurements`
        self._kept: dict[str, tuple[nn.Linear, list[Tensor]]] = {}
        self._forwards = Counter[str]()
        self._gelu_scale: Tensor

    def __enter__(self) -> Self:
        self._hooks = []
        for index, block in enumerate(self._dit.blocks):
            self._hooks.append(block.register_forward_pre_hook(partial(self._on_block, f"blocks.{index}")))
            for name in LINEARS:
                on_linear = partial(self._on_linear, f"blocks.{index}.{name}")
                self._hooks.append(block.get_submodule(name).register_forward_hook(on_linear))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def measurements(self, timesteps: list[float]) -> Measurements:
        """Only once it has been left."""
        scales = {name: quantisation.input_scale(name, self._largest["ranges", name]) for name in self._kept}
        with streamed([linear for linear, _ in self._kept.values()], self._dit.device) as linears:
            for (name, (_, inputs)), linear in zip(self._kept.items(), linears, strict=True):
                x, lengths = torch.cat([each.to(self._dit.device) for each in inputs]), [len(each) for each in inputs]
                for table, per_channel in ("static_errors", True), ("per_matrix_errors", False):
                    self._record(_static_error(linear, x, lengths, scales[name], per_channel), table, name)
        tables: dict[str, Any] = {}
        for (*path, last), value in zip(self._largest, torch.stack([*self._largest.values()]).tolist(), strict=True):
            table_at = tables
            for key in path:
                table_at = table_at.setdefault(key, {})
            table_at[last] = value
        return Measurements(timesteps=timesteps, static_scales=scales, **tables)

    def _record(self, value: Tensor, *path: str) -> None:
        self._largest[path] = torch.maximum(self._largest.get(path, value), value).float()

    def _on_block(self, name: str, block: Block, arguments: tuple) -> None:
        _, _, rope, *_ = arguments
        self._forward = _Forward(name, block, rope, self._forwards[name])
        self._forwards[name] += 1
        if block is self._dit.blocks[0]:  # all the forwards' tokens would take 1 GB of the GPU
            for _, inputs in self._kept.values():
                inputs[:] = [each.cpu() for each in inputs]

    def _on_linear(self, name: str, linear: nn.Linear, arguments: tuple[Tensor], output: Tensor) -> None:
        (x,) = arguments
        weights, sample = _quantised_weights(linear), _sampled(x, SAMPLED_TOKENS)
        for format, weight in weights.items():
            if format == "fp8" and name.endswith("ffn.2"):
                quantised = plain_quantise_by(sample, self._gelu_scale)
            else:
                quantised = plain_quantise(sample, FORMATS[format])
            error = relative_error(emulated_linear(quantised, weight, linear.bias), _sampled(output, SAMPLED_TOKENS))
            self._record(error, "linear_errors", name, format)
        self._record(torch.linalg.vector_norm(x, torch.inf), "ranges", name)
        self._kept.setdefault(name, (linear, []))[1].append(_sampled(x, KEPT_TOKENS).clone())

        if name.endswith("ffn.0"):  # its epilogue quantises the next layer's input to FP8 by a bound, maybe a loose one
            slope, offset = output_scale_terms(weights["fp8"], linear.bias)
            self._gelu_scale = slope * row_norms(sample) + offset
        elif name.endswith("self_attn.qkv"):
            self._measure_self_attention(x, weights, output)
        elif name.endswith("cross_attn.q"):
            self._measure_cross_attention(x, weights)

    def _measure_self_attention(self, x: Tensor, weights: Mapping[str, Quantised], output: Tensor) -> None:
        name, block, rope, earlier = self._forward
        attn, width = block.self_attn, block.sizes.width
        group = earlier % math.ceil(width / (SAMPLED_HEADS * HEAD_WIDTH))
        heads = slice(group * SAMPLED_HEADS * HEAD_WIDTH, (group + 1) * SAMPLED_HEADS * HEAD_WIDTH)
        queries = _sampled_rows(len(x), SAMPLED_QUERIES, earlier)

        def as_attended(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            q = apply_rope(_normed_channels(q, attn.norm_q.weight, heads), rope[queries])
            return q, apply_rope(_normed_channels(k, attn.norm_k.weight, heads), rope), split_heads(v)

        def through(format: str) -> tuple[Tensor, Tensor, Tensor]:
            if format == BF16:
                q, k, v = output.chunk(3, dim=-1)
                return as_attended(q[queries], k, v[:, heads])
            rounded = plain_quantise(x, FORMATS[format])
            q_weight, k_weight, v_weight = (_rows(weights[format], slice(i * width, (i + 1) * width)) for i in range(3))
            q_bias, k_bias, v_bias = attn.qkv.bias.chunk(3)
            return as_attended(
                emulated_linear(_rows(rounded, queries), q_weight, q_bias),
                emulated_linear(rounded, k_weight, k_bias),
                emulated_linear(rounded, _rows(v_weight, heads), v_bias[heads]),
            )

        for format in (BF16, *weights):
            q, k, v = through(format)
            attended = centred_attention(q, k, v)
            if format == BF16:
                exact = attended
            path = "attention_errors", f"{name}.self_attn", format
            self._record(worst_head_error(attended, exact), *path, BF16)
            for simulate in {kernel.simulate for kernel in ATTENTIONS.values() if kernel.bits == 8}:
                self._record(worst_head_error(simulate(q, k, centred(v)), exact), *path, EIGHT_BIT_KERNEL)

    def _measure_cross_attention(self, x: Tensor, weights: Mapping[str, Quantised]) -> None:
        name, block, _, earlier = self._forward
        cross, x = block.cross_attn, x[_sampled_rows(len(x), SAMPLED_QUERIES, earlier)]
        queries = _outputs_by_format(cross.q, weights, x)
        all_queries = split_heads(rms_norm(torch.cat([*queries.values()]), cross.norm_q.weight))
        linears = [block.get_submodule(each) for each in CONTEXT_LINEARS]
        k, v, k_img, v_img = (
            _outputs_by_format(linear, _quantised_weights(linear), tokens)
            for linear, tokens in zip(linears, (self._text, self._text, self._image, self._image), strict=True)
        )

        def attend(k: Tensor, norm: nn.RMSNorm, v: Tensor, bias: Tensor | None = None) -> Tensor:
            return centred_attention(all_queries, split_heads(rms_norm(k, norm.weight)), split_heads(v), bias)

        for context_format in queries:  # BF16 comes first
            to_text = attend(k[context_format], cross.norm_k, v[context_format], self._text_bias)
            to_image = attend(k_img[context_format], cross.norm_k_img, v_img[context_format])
            by_format = dict(zip(queries, (to_text + to_image).split(len(x)), strict=True))
            if context_format == BF16:
                exact = by_format[BF16]
            for format, attended in by_format.items():
                path = "attention_errors", f"{name}.cross_attn", format, context_format
                self._record(worst_head_error(attended, exact), *path)


def _quantised_weights(linear: Any) -> dict[str, Quantised]:
    return {name: plain_quantise(linear.weight, format) for name, format in FORMATS.items()}


def _outputs_by_format(linear: Any, weights: Mapping[str, Quantised], x: Tensor) -> dict[str, Tensor]:
    exact = F.linear(x, linear.weight, linear.bias)  # calling `linear` would run its hook
    return {BF16: exact} | {
        format: emulated_linear(plain_quantise(x, FORMATS[format]), weight, linear.bias)
        for format, weight in weights.items()
    }


def _normed_channels(x: Tensor, weight: Tensor, channels: slice) -> Tensor:
    """`rms_norm(x, weight)[:, channels]` in fp32, without computing the others."""
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return x[:, channels] * (norms.square() / x.shape[-1] + EPS).rsqrt() * weight[channels]


def _static_error(linear: nn.Linear, x: Tensor, lengths: list[int], scale: float, per_channel: bool) -> Tensor:
    """The largest over the forwards, which share one product. `lengths` are their numbers of rows."""
    weight = quantisation.quantise_weight(linear.weight, per_channel)
    rounded = emulated_linear(quantisation.quantise_input(x, scale), weight, linear.bias)
    return torch.stack(list(map(relative_error, rounded.split(lengths), linear(x).split(lengths)))).max()


def _rows(x: Quantised, rows: slice) -> Quantised:
    return Quantised(x.values[rows], x.scale[rows])


def _sampled_rows(rows: int, count: int, offset: int = 0) -> slice:
    stride = rows // count | 1  # odd, so that it does not fall on the same few columns of the picture
    return slice(offset % stride, None, stride)


def _sampled(x: Tensor, count: int) -> Tensor:
    return x[_sampled_rows(len(x), count)]
