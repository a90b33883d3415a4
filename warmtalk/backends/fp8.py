"""The `fp8` backend: linears in FP8, with a scale per output channel and per token, and fused ops between them.

The audio attention stays in bf16. Lip sync depends on it, and folded it is cheaper than it would be in FP8 unfolded.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.reference import cast
from warmtalk.kernels.attention.norm_rope import NormRope
from warmtalk.kernels.fused.ops import FusedOps
from warmtalk.kernels.fused.rows import Activations, Quantised, plain_quantise
from warmtalk.model.block import KV, Attend, Block, BlockContext, BlockSizes, Modulation
from warmtalk.model.layers import HEAD_WIDTH, split_heads
from warmtalk.weights.checkpoint import State
from warmtalk.weights.derived.plan import LINEARS
from warmtalk.weights.tensors import assign

Quantise = Callable[[Tensor], Quantised]
Gemm = Callable[[Quantised, Quantised, Tensor], Tensor]


def quantise_block(state: State, linears: Collection[str]) -> State:
    """A block's merged fp32 tensors as this backend keeps them."""
    quantised = {}
    for name in linears:
        quantised[f"{name}.weight"], quantised[f"{name}.weight_scale"] = plain_quantise(state[f"{name}.weight"])
    return cast({name: value for name, value in state.items() if name not in quantised}, torch.bfloat16) | quantised


def make_block(sizes: BlockSizes, state: State, ops: FusedOps) -> Block:
    with torch.device("meta"):
        return _with_fp8_linears(Fp8Block(sizes, ops), state, ops.quantise, fp8_gemm)


def make_simulated_block(sizes: BlockSizes, state: State) -> Block:
    """The same rounding in the plain block, with no kernel and no fusion: what the real one is compared with."""
    with torch.device("meta"):
        return _with_fp8_linears(Block(sizes), state, plain_quantise, plain_fp8_gemm)


def _with_fp8_linears(block: Block, state: State, quantise: Quantise, gemm: Gemm) -> Block:
    for name in LINEARS:
        if f"{name}.weight_scale" in state:
            block.set_submodule(name, Fp8Linear(state[f"{name}.weight"].shape, quantise, gemm))
    return assign(block, state)


def plain_fp8_gemm(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    product = x.values.to(bias.dtype) @ weight.values.to(bias.dtype).T  # every FP8 value is exact in 16 bits
    return (product * x.scale * weight.scale.T + bias).to(bias.dtype)


def fp8_gemm(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    if not bias.is_cuda:
        return plain_fp8_gemm(x, weight, bias)
    return torch._scaled_mm(
        x.values, weight.values.T, x.scale, weight.scale.view(1, -1), bias, out_dtype=bias.dtype, use_fast_accum=True
    )


class Fp8Linear(nn.Module):
    def __init__(self, shape: torch.Size, quantise: Quantise, gemm: Gemm) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(shape))
        self.weight_scale = nn.Buffer(torch.empty(shape[0], 1))
        self.bias = nn.Buffer(torch.empty(shape[0]))
        self.quantise, self.gemm = quantise, gemm

    def forward(self, x: Activations) -> Tensor:
        quantised = x if isinstance(x, Quantised) else self.quantise(x)
        return self.gemm(quantised, Quantised(self.weight, self.weight_scale), self.bias)


class Fp8Block(Block):
    """`Block`, with all that lies between two GEMMs done by one fused op, which also quantises for the next."""

    def __init__(self, sizes: BlockSizes, ops: FusedOps) -> None:
        super().__init__(sizes)
        self.ops = ops

    def forward(self, x: Tensor, time: Tensor, rope: Tensor, context: BlockContext, attention: Attend) -> Tensor:
        if not (isinstance(attention, AttentionKernel) and attention.applies_rope) or context.masks is not None:
            return super().forward(x, time, rope, context, attention)
        # The kernel norms and rotates q and k as it quantises them, so they never reach memory in 16 bits.
        mod, attn = self.modulate(time), self.self_attn
        q, k, v = map(split_heads, self._project_qkv(x, mod))
        attended = attention(q, k, v, NormRope(attn.norm_q.weight, attn.norm_k.weight, rope))
        del q, k, v  # 1 GB that the feed-forward can use
        return self.post_attention(x, attended, mod, context, None)

    def pre_attention(self, x: Tensor, mod: Modulation[Tensor], rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn, apply_rope = self.self_attn, self.ops.apply_rope
        q, k, v = self._project_qkv(x, mod)
        return apply_rope(q, rope, attn.norm_q.weight), apply_rope(k, rope, attn.norm_k.weight), split_heads(v)

    def post_attention(
        self, x: Tensor, attended: Tensor, mod: Modulation[Tensor], context: BlockContext, speakers: Tensor | None
    ) -> Tensor:
        ops, cross, (ffn_up, _, ffn_down) = self.ops, self.cross_attn, self.ffn
        update = self.self_attn.o(attended.flatten(1))
        x, normed = ops.add_norm(x, update, mod.attn_gate, self.norm3.weight, self.norm3.bias, _takes_fp8(cross.q))
        update = cross.o(ops.cross_attention(cross.q(normed), cross.norm_q.weight, context.text, context.image))
        x, normed = ops.add_norm(x, update, None, self.norm_x.weight, self.norm_x.bias, False)
        assert isinstance(normed, Tensor)
        if speakers is None:
            update = self._folded_audio_attention(normed, context.audio)
        else:
            update = self.audio_attention(normed, context.audio, speakers, ops.apply_rope)
        x, normed = ops.add_norm(x, update, None, 1 + mod.ffn_scale, mod.ffn_shift, _takes_fp8(ffn_up))
        return ops.add(x, ffn_down(ops.gelu(ffn_up(normed), _takes_fp8(ffn_down))), mod.ffn_gate)

    def audio_kv(self, tokens: Tensor) -> KV:
        """For one speaker, keys ready for folding: scaled, and with the query's bias as a bias on each logit."""
        keys = super().audio_kv(tokens)
        if len(tokens) > 1:
            return keys
        k = keys.k.float()
        k = (k - k.mean(dim=1, keepdim=True)) * HEAD_WIDTH**-0.5  # softmax ignores the mean, which costs bf16 precision
        bias = (k * split_heads(self.audio_cross_attn.q_linear.bias)).sum(dim=-1)
        return KV(k.to(tokens.dtype), keys.v.contiguous(), bias)

    def _project_qkv(self, x: Tensor, mod: Modulation[Tensor]) -> tuple[Tensor, ...]:
        qkv = self.self_attn.qkv
        return qkv(self.ops.norm(x, 1 + mod.attn_scale, mod.attn_shift, _takes_fp8(qkv))).chunk(3, dim=-1)

    def _folded_audio_attention(self, x: Tensor, audio: KV) -> Tensor:
        """Audio attention with the query's weights folded into the keys, and the output's into the values.

        A frame has 32 keys a head against 128 channels, so both GEMMs shrink to a quarter. The folded matrices
        would take 22 GB to keep, and take little time to make again.
        """
        assert audio.bias is not None
        layers, width = self.audio_cross_attn, x.shape[1]
        to_logits = _fold(audio.k, layers.q_linear.weight.view(-1, HEAD_WIDTH, width))
        to_output = _fold(audio.v, split_heads(layers.proj.weight).permute(1, 2, 0))
        to_output[:, :, 0] += layers.proj.bias  # a head's weights sum to 1, so any one head can carry the bias
        logits = x.view(len(audio.k), -1, width) @ to_logits.flatten(1, 2).mT
        return (self.ops.audio_softmax(logits, audio.bias) @ to_output.flatten(1, 2)).view_as(x)


def _fold(keys: Tensor, weight: Tensor) -> Tensor:
    """[frames, keys, heads, 128] times each head's [128, width], written straight into [frames, keys, heads, width]."""
    folded = keys.new_empty(*keys.shape[:3], weight.shape[-1])
    torch.bmm(keys.flatten(0, 1).transpose(0, 1), weight, out=folded.flatten(0, 1).transpose(0, 1))
    return folded


def _takes_fp8(linear: nn.Module) -> bool:
    return isinstance(linear, Fp8Linear)
