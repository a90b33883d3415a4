"""The `int8` and `fp8` backends: linears in 8 bits, with a scale per output channel and per token, and fused ops.

Both run this one block. They differ only in the format of each linear, which its stored weight's type tells.
The audio attention stays in bf16. Lip sync depends on it, and folded it is cheaper than it would be in 8 bits unfolded.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.dit import PerBlock
from warmtalk.backends.reference import cast
from warmtalk.config.precision import LINEARS, EightBitFormat
from warmtalk.kernels.attention.norm_rope import NormRope
from warmtalk.kernels.formats import FORMATS, FP8, INT8, Activations, Format, Quantised, format_of, plain_quantise
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.kernels.gemm.plain import emulated_linear, output_scale_terms
from warmtalk.kernels.ops import FusedOps
from warmtalk.model.block import KV, Attend, Block, BlockContext, BlockSizes, Modulation
from warmtalk.model.layers import HEAD_WIDTH, split_heads
from warmtalk.model.speakers import per_masked_token
from warmtalk.weights.checkpoint import State
from warmtalk.weights.tensors import assign

Quantise = Callable[[Tensor], Quantised]
Gemm = Callable[[Quantised, Quantised, Tensor], Tensor]

MAX_FOLDED_BYTES = 10e9  # all blocks' folded audio matrices for a window of 33 frames


def quantise_block(state: State, formats: Mapping[str, EightBitFormat]) -> State:
    """A block's merged fp32 tensors as they are stored. A linear that `formats` does not name stays in 16 bits."""
    quantised: State = {}
    for name, format in formats.items():
        weight = plain_quantise(state[f"{name}.weight"], FORMATS[format])
        quantised |= {f"{name}.weight": weight.values, f"{name}.weight_scale": weight.scale}
    return cast({name: value for name, value in state.items() if name not in quantised}, torch.bfloat16) | quantised


def make_block(sizes: BlockSizes, state: State, ops: FusedOps) -> Block:
    with torch.device("meta"):
        return _with_quantised_linears(QuantisedBlock(sizes, ops), state, ops.quantise, ops.linear)


def make_simulated_block(sizes: BlockSizes, state: State) -> Block:
    """The same rounding in the plain block, with no kernel and no fusion: what the real one is compared with."""
    with torch.device("meta"):
        return _with_quantised_linears(Block(sizes), state, plain_quantise, emulated_linear)


def _with_quantised_linears(block: Block, state: State, quantise: Callable[..., Quantised], gemm: Gemm) -> Block:
    for name in LINEARS:
        weight = state[f"{name}.weight"]
        if format := format_of(weight):
            block.set_submodule(name, QuantisedLinear(weight.shape, format, partial(quantise, format=format), gemm))
    return assign(block, state)


def input_format(linear: nn.Module) -> Format | None:
    """None for a linear in 16 bits."""
    return linear.format if isinstance(linear, QuantisedLinear) else None


class QuantisedLinear(nn.Module):
    def __init__(self, shape: torch.Size, format: Format, quantise: Quantise, gemm: Gemm) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(shape))
        self.weight_scale = nn.Buffer(torch.empty(shape[0], 1))
        self.bias = nn.Buffer(torch.empty(shape[0]))
        self.format, self.quantise, self.gemm = format, quantise, gemm

    def forward(self, x: Activations) -> Tensor:
        return self.gemm(*self.operands(x))

    def operands(self, x: Activations) -> tuple[Quantised, Quantised, Tensor]:
        return x if isinstance(x, Quantised) else self.quantise(x), Quantised(self.weight, self.weight_scale), self.bias

    def output_scale(self, input_norms: Tensor) -> Tensor:
        """An FP8 scale for each row of the output, known before the GEMM runs."""
        slope, offset = self._output_scale_terms
        return torch.addcmul(offset, slope, input_norms)

    @cached_property
    def _output_scale_terms(self) -> tuple[Tensor, Tensor]:
        return output_scale_terms(Quantised(self.weight, self.weight_scale), self.bias)


class QuantisedBlock(Block):
    """`Block`, with residuals and GELU in the GEMMs' epilogues, and one fused op for each norm and its quantising."""

    def __init__(self, sizes: BlockSizes, ops: FusedOps) -> None:
        super().__init__(sizes)
        self.ops = ops

    def forward(self, x: Tensor, time: Tensor, rope: Tensor, context: BlockContext, attention: Attend) -> Tensor:
        if not (isinstance(attention, AttentionKernel) and attention.fused):
            return super().forward(x, time, rope, context, attention)
        # The kernel norms and rotates q and k as it quantises them, so they never reach memory in 16 bits.
        mod, attn, masks = self.modulate(time), self.self_attn, context.masks
        q, k, v = map(split_heads, self._project_qkv(x, mod))
        norm_rope = NormRope(attn.norm_q.weight, attn.norm_k.weight, rope)
        attended, coverage = attention.fused(q, k, v, norm_rope, masks)
        speakers = (
            None if masks is None or coverage is None else self.ops.affinity_rope(per_masked_token(coverage, masks))
        )
        del q, k, v  # 1 GB that the feed-forward can use
        return self.post_attention(x, attended, mod, context, speakers)

    def pre_attention(self, x: Tensor, mod: Modulation[Tensor], rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn, apply_rope = self.self_attn, self.ops.apply_rope
        q, k, v = self._project_qkv(x, mod)
        return apply_rope(q, rope, attn.norm_q.weight), apply_rope(k, rope, attn.norm_k.weight), split_heads(v)

    def post_attention(
        self, x: Tensor, attended: Tensor, mod: Modulation[Tensor], context: BlockContext, speakers: Tensor | None
    ) -> Tensor:
        x = self._add_linear(x, self.self_attn.o, attended.flatten(1), mod.attn_gate)
        x = self._add_linear(x, self.cross_attn.o, self._attend_to_text_and_image(x, context), None)
        self._add_audio_attention(x, context.audio, speakers)
        return self._add_linear(x, self.ffn[2], self._ffn_hidden(x, mod), mod.ffn_gate)

    def audio_kv(self, tokens: Tensor) -> KV:
        """For one speaker, keys ready for folding: scaled, and with the query's bias as a bias on each logit."""
        k, v, _ = super().audio_kv(tokens)
        if len(tokens) > 1:
            return KV(k, v.contiguous())
        k = k.float()
        k = (k - k.mean(dim=1, keepdim=True)) * HEAD_WIDTH**-0.5  # softmax ignores the mean, which costs bf16 precision
        bias = (k * split_heads(self.audio_cross_attn.q_linear.bias)).sum(dim=-1)
        return KV(k.to(tokens.dtype), v.contiguous(), bias.mT.contiguous())

    def fold_audio(self, audio: KV) -> KV:
        """The keys and values as matrices [frames, (heads, keys), width], with the linears on each side folded in.

        A frame has 32 keys a head against 128 channels, so both GEMMs shrink to a quarter. Two speakers have twice the
        keys, and a rotation stands between their queries and keys, so only their values fold.
        """
        (k, v, bias), layers, width = audio, self.audio_cross_attn, self.sizes.width
        if v.ndim == 3:
            return audio
        if bias is not None:
            k = self.ops.fold(k, layers.q_linear.weight.view(-1, HEAD_WIDTH, width), None)
        return KV(k, self.ops.fold(v, split_heads(layers.proj.weight).permute(1, 2, 0), layers.proj.bias), bias)

    def _project_qkv(self, x: Tensor, mod: Modulation[Tensor]) -> tuple[Tensor, ...]:
        qkv = self.self_attn.qkv
        normed = self.ops.layer_norm(x, 1 + mod.attn_scale, mod.attn_shift, input_format(qkv))
        return qkv(normed).chunk(3, dim=-1)

    def _add_linear(self, x: Tensor, linear: nn.Module, inputs: Activations, gate: Tensor | None) -> Tensor:
        if isinstance(linear, QuantisedLinear):
            return self.ops.linear_residual(*linear.operands(inputs), x, gate)
        return self.ops.add(x, linear(inputs), gate)

    def _attend_to_text_and_image(self, x: Tensor, context: BlockContext) -> Activations:
        ops, cross = self.ops, self.cross_attn
        normed = ops.layer_norm(x, self.norm3.weight, self.norm3.bias, input_format(cross.q))
        if isinstance(cross.q, QuantisedLinear):
            q, q_norms = ops.linear_with_norms(*cross.q.operands(normed))
        else:
            q_norms = row_norms(q := cross.q(normed))
        fp8 = input_format(cross.o) == FP8  # INT8 waits for all the heads, to know the row's maximum
        return ops.cross_attention(q, q_norms, cross.norm_q.weight, context.text, context.image, fp8)

    def _add_audio_attention(self, x: Tensor, audio: KV, speakers: Tensor | None) -> None:
        """In place, so that the GEMM adds the residual."""
        audio, normed = self.fold_audio(audio), self.ops.layer_norm(x, self.norm_x.weight, self.norm_x.bias, None)
        assert isinstance(normed, Tensor)
        by_frame = (len(audio.v), -1, self.sizes.width)
        if speakers is None:
            logits = normed.view(by_frame) @ audio.k.mT
            weights = self.ops.audio_softmax(logits, audio.bias)
        else:
            weights = self.ops.speaker_softmax(self.audio_cross_attn.q_linear(normed), speakers, audio.k)
        x.view(by_frame).baddbmm_(weights, audio.v)

    def _ffn_hidden(self, x: Tensor, mod: Modulation[Tensor]) -> Activations:
        (up, gelu, down), scale = self.ffn, 1 + mod.ffn_scale
        if isinstance(up, QuantisedLinear) and input_format(down) == FP8:
            normed, norms = self.ops.layer_norm_with_norms(x, scale, mod.ffn_shift, up.format)
            return self.ops.linear_gelu(*up.operands(normed), up.output_scale(norms))
        # FP8 can take a loose bound for its scale, in the GEMM's epilogue. INT8 needs the row's true maximum.
        hidden = up(self.ops.layer_norm(x, scale, mod.ffn_shift, input_format(up)))
        return self.ops.gelu_to_int8(hidden) if input_format(down) == INT8 else gelu(hidden)


def fold_audio_if_it_fits(blocks: Sequence[Any], audio: Sequence[KV]) -> Sequence[KV]:
    """Fold every block's audio once for all of a window's steps, if the GPU has room. The results are the same."""
    values = audio[0].v
    if not (isinstance(blocks[0], QuantisedBlock) and values.is_cuda):
        return audio
    matrices = 1 if audio[0].bias is None else 2
    needed = len(blocks) * matrices * values.nbytes * blocks[0].sizes.width // HEAD_WIDTH
    if needed > min(MAX_FOLDED_BYTES, _available_bytes(values.device) / 4):
        return audio
    return PerBlock(lambda index: blocks[index].fold_audio(audio[index]), len(blocks))


def _available_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
