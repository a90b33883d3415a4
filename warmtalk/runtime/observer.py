"""Measuring, while the 16-bit model runs, what each 8-bit format would cost each layer on its real activations.

The host waits for the GPU only once a forward, so that queueing the many small kernels costs no time.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmtalk.backends.attention import ATTENTIONS
from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt import quantisation
from warmtalk.config.precision import BF16, EIGHT_BIT_KERNEL, LINEARS
from warmtalk.kernels.formats import FORMATS, Quantised, format_of, plain_quantise, plain_quantise_by
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.kernels.gemm.plain import emulated_linear, output_scale_terms
from warmtalk.model.block import Block
from warmtalk.model.layers import EPS, HEAD_WIDTH, apply_rope, relative_error, split_heads
from warmtalk.runtime.device import tf32_products
from warmtalk.weights.offload import streamed

SAMPLED_TOKENS = 512  # a linear's error is measured on about this many of its tokens, and its range on all
SAMPLED_OUTPUTS = 1024  # and on about this many of its output channels. Each forward takes other ones of both
SAMPLED_QUERIES = 256  # an attention's on about this many queries, against all keys
SAMPLED_HEADS = 10  # of an attention in one forward. The next forward takes the next ten
KEPT_TOKENS = 32  # of each forward, until a layer's range is known and a static scale can be tried on them
OUTLIER_FACTOR = 4  # a channel or a token is an outlier if its norm is over this many times the median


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

    @property
    def heads(self) -> slice:
        """The channels of the heads that this forward measures."""
        width, sampled = self.block.sizes.width, SAMPLED_HEADS * HEAD_WIDTH
        first = self.earlier % math.ceil(width / sampled) * sampled
        return slice(first, min(first + sampled, width))


def centred_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention in fp32, less V's mean. Any weights at all reproduce that, so it would hide wrong scores."""
    scores = torch.einsum("qhc,khc->hqk", q.float() / math.sqrt(HEAD_WIDTH), k.float())
    return torch.einsum("hqk,khc->qhc", (scores if bias is None else scores + bias).softmax(-1), centred(v))


def centred(v: Tensor) -> Tensor:
    return v - v.mean(0, dtype=torch.float32)


def worst_head_error(actual: Tensor, expected: Tensor) -> Tensor:
    norm = partial(torch.linalg.vector_norm, dim=(0, 2))
    return (norm(actual.float() - expected) / norm(expected).clamp_min(1e-30)).max()


def linear_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Of [tokens, channels]. Outliers would hide the others' error, so it is also taken with them scaled down."""
    both = torch.stack([actual.float(), expected.float()])
    for axis in (0, 1):
        norms = torch.linalg.vector_norm(both[1], dim=axis, keepdim=True)
        both /= norms.clamp_min(OUTLIER_FACTOR * norms.median() + 1e-12)
    return torch.maximum(relative_error(actual, expected), relative_error(*both))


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
        _, kept = self._kept.setdefault(name, (linear, []))
        tokens = _sampled_rows(len(x), SAMPLED_TOKENS, offset=len(kept))
        channels = _sampled_rows(output.shape[-1], SAMPLED_OUTPUTS, offset=len(kept))
        sample, expected = x[tokens], output[tokens, channels]
        for format in FORMATS:
            if format == "fp8" and name.endswith("ffn.2"):
                quantised = plain_quantise_by(sample, self._gelu_scale)
            else:
                quantised = plain_quantise(sample, FORMATS[format])
            error = linear_error(_rounded_output(linear, quantised, channels), expected)
            self._record(error, "linear_errors", name, format)
        self._record(torch.linalg.vector_norm(x, torch.inf), "ranges", name)
        kept.append(x[_sampled_rows(len(x), KEPT_TOKENS, offset=len(kept))].clone())

        if name.endswith("ffn.0"):  # its epilogue quantises the next layer's input to FP8 by a bound, maybe a loose one
            slope, offset = output_scale_terms(Quantised(linear.weight, x.new_ones(())), linear.bias)
            self._gelu_scale = slope * row_norms(sample) + offset
        elif name.endswith("self_attn.qkv"):
            with tf32_products(x.device):
                self._measure_self_attention(x, output)
        elif name.endswith("cross_attn.q"):
            self._measure_cross_attention(x)

    def _measure_self_attention(self, x: Tensor, output: Tensor) -> None:
        (name, block, rope, earlier), heads = self._forward, self._forward.heads
        attn, width, queries = block.self_attn, block.sizes.width, _sampled_rows(len(x), SAMPLED_QUERIES, earlier)
        exact_q, exact_k, exact_v = output.chunk(3, dim=-1)
        q_norm, k_norm = (
            _norm_of_heads(exact_q[queries], attn.norm_q, heads),
            _norm_of_heads(exact_k, attn.norm_k, heads),
        )

        def through(format: str) -> tuple[Tensor, Tensor, Tensor]:
            if format == BF16:
                q, k, v = exact_q[queries, heads], exact_k[:, heads], exact_v[:, heads]
            else:
                rounded = plain_quantise(x, FORMATS[format])
                q, k, v = (
                    _rounded_output(attn.qkv, inputs, slice(first + heads.start, first + heads.stop))
                    for inputs, first in ((_rows(rounded, queries), 0), (rounded, width), (rounded, 2 * width))
                )
            return apply_rope(q * q_norm, rope[queries]), apply_rope(k * k_norm, rope), split_heads(v)

        for format in (BF16, *FORMATS):
            q, k, v = through(format)
            attended = centred_attention(q, k, v)
            if format == BF16:
                exact = attended
            path = "attention_errors", f"{name}.self_attn", format
            self._record(worst_head_error(attended, exact), *path, BF16)
            for simulate in {kernel.simulate for kernel in ATTENTIONS.values() if kernel.bits == 8}:
                self._record(worst_head_error(simulate(q, k, centred(v)), exact), *path, EIGHT_BIT_KERNEL)

    def _measure_cross_attention(self, x: Tensor) -> None:
        (name, block, _, earlier), heads = self._forward, self._forward.heads
        cross, x = block.cross_attn, x[_sampled_rows(len(x), SAMPLED_QUERIES, earlier)]
        queries = _heads_by_format(cross.q, x, heads, cross.norm_q)
        all_queries = torch.cat([*queries.values()])
        k, v = _heads_by_format(cross.k, self._text, heads, cross.norm_k), _heads_by_format(cross.v, self._text, heads)
        k_img = _heads_by_format(cross.k_img, self._image, heads, cross.norm_k_img)
        v_img = _heads_by_format(cross.v_img, self._image, heads)

        for context_format in queries:  # BF16 comes first
            to_text = centred_attention(all_queries, k[context_format], v[context_format], self._text_bias)
            to_image = centred_attention(all_queries, k_img[context_format], v_img[context_format])
            by_format = dict(zip(queries, (to_text + to_image).split(len(x)), strict=True))
            if context_format == BF16:
                exact = by_format[BF16]
            for format, attended in by_format.items():
                path = "attention_errors", f"{name}.cross_attn", format, context_format
                self._record(worst_head_error(attended, exact), *path)


def _rounded_output(linear: Any, x: Quantised, channels: slice) -> Tensor:
    """Those output channels alone, with the weight in the format of `x`."""
    format = format_of(x.values)
    assert format
    return emulated_linear(x, plain_quantise(linear.weight[channels], format), linear.bias[channels])


def _heads_by_format(linear: Any, x: Tensor, heads: slice, norm: nn.RMSNorm | None = None) -> dict[str, Tensor]:
    exact = F.linear(x, linear.weight, linear.bias)  # calling `linear` would run its hook
    outputs = {BF16: exact[:, heads]}
    outputs |= {name: _rounded_output(linear, plain_quantise(x, format), heads) for name, format in FORMATS.items()}
    factor = _norm_of_heads(exact, norm, heads) if norm else 1
    return {name: split_heads(output * factor) for name, output in outputs.items()}


def _norm_of_heads(x: Tensor, norm: nn.RMSNorm, heads: slice) -> Tensor:
    """What the norm multiplies those channels of `x` by, in fp32. Rounding hardly moves a mean over all the heads."""
    return (row_norms(x).square() / x.shape[-1] + EPS).rsqrt() * norm.weight[heads]


def _static_error(linear: nn.Linear, x: Tensor, lengths: list[int], scale: float, per_channel: bool) -> Tensor:
    """The largest over the forwards, which share one product. `lengths` are their numbers of rows."""
    weight = quantisation.quantise_weight(linear.weight, per_channel)
    rounded = emulated_linear(quantisation.quantise_input(x, scale), weight, linear.bias)
    return torch.stack(list(map(linear_error, rounded.split(lengths), linear(x).split(lengths)))).max()


def _rows(x: Quantised, rows: slice) -> Quantised:
    return Quantised(x.values[rows], x.scale[rows])


def _sampled_rows(rows: int, count: int, offset: int) -> slice:
    stride = rows // count | 1  # odd, so that it does not fall on the same few columns of the picture
    return slice(offset % stride, None, stride)
