"""The two baselines that every speed-up is stated against. They share no arithmetic with the product, and never change.

eager     plain bf16 PyTorch, with FlashAttention-2
compiled  the same code under torch.compile, with FP8 linears (per token, per channel) and cuDNN attention

Both are given the prompt's, the picture's and the audio's keys ready-made, as our backends are.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.dit import Dit
from warmtalk.model.block import KV, Attend, Block, BlockContext
from warmtalk.weights.tensors import assign

Linear = tuple[Tensor, Tensor | None, Tensor]  # weight, its scales if it is FP8, and bias

_LINEARS = {
    "o": "self_attn.o",
    "cross_q": "cross_attn.q",
    "cross_o": "cross_attn.o",
    "audio_q": "audio_cross_attn.q_linear",
    "audio_o": "audio_cross_attn.proj",
    "ffn_up": "ffn.0",
    "ffn_down": "ffn.2",
}


def eager(reference: Dit) -> Dit:
    return _baseline(reference, "eager baseline", _block, SDPBackend.FLASH_ATTENTION, fp8=False)


def compiled(reference: Dit) -> Dit:
    block = torch.compile(_block, fullgraph=True, dynamic=False)
    return _baseline(reference, "compiled baseline", block, SDPBackend.CUDNN_ATTENTION, fp8=True)


def _baseline(reference: Dit, name: str, run: Callable[..., Tensor], attention: SDPBackend, fp8: bool) -> Dit:
    blocks = [_BaselineBlock(block, run, attention, fp8) for block in reference.blocks]
    flash = "FlashAttention-2" if reference.stem.patch_embedding.weight.is_cuda else "sdpa"
    named = AttentionKernel("cudnn" if attention == SDPBackend.CUDNN_ATTENTION else flash, _attend)
    return replace(reference, backend=name, blocks=blocks, attentions=[named] * len(blocks))


class _BaselineBlock(Block):
    def __init__(self, block: Block, run: Callable[..., Tensor], attention: SDPBackend, fp8: bool) -> None:
        with torch.device("meta"):
            super().__init__(block.sizes)
        state = block.state_dict()
        assign(self, state)
        pairs = {short: (state[f"{name}.weight"], state[f"{name}.bias"]) for short, name in _LINEARS.items()}
        thirds = zip(state["self_attn.qkv.weight"].chunk(3), state["self_attn.qkv.bias"].chunk(3), strict=True)
        pairs |= dict(zip("qkv", thirds, strict=True))
        self._linears = {name: (*(_fp8(w) if fp8 else (w, None)), bias) for name, (w, bias) in pairs.items()}
        self._norms = {name: value for name, value in state.items() if "norm" in name}
        self._run, self._attention = run, attention
        for name in ("self_attn.qkv", *_LINEARS.values()):  # so that only one copy of each weight is held
            self.set_submodule(name, torch.nn.Identity())

    def text_kv(self, h: Tensor, bias: Tensor) -> KV:
        """All 512, padding included."""
        return super().text_kv(torch.cat([h, h[-1:].expand(512 - len(h), -1)]), bias)

    def forward(self, x: Tensor, time: Tensor, rope: Tensor, context: BlockContext, attention: Attend) -> Tensor:
        keys = [(each.k, each.v) for each in (context.text, context.image, context.audio)]
        with sdpa_kernel(self._attention):
            return self._run(x, self.modulation[0] + time, rope, self._linears, self._norms, *keys)


def _block(
    x: Tensor,
    modulation: Tensor,
    rope: Tensor,
    linears: dict[str, Linear],
    norms: dict[str, Tensor],
    text: tuple[Tensor, Tensor],
    image: tuple[Tensor, Tensor],
    audio: tuple[Tensor, Tensor],
) -> Tensor:
    def linear(name: str, h: Tensor) -> Tensor:
        weight, scale, bias = linears[name]
        if scale is None:
            return F.linear(h, weight, bias)
        values, row_scale = _fp8(h)
        return torch._scaled_mm(values, weight.T, row_scale, scale.T, bias, out_dtype=h.dtype, use_fast_accum=True)

    def norm(h: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (F.layer_norm(h.float(), h.shape[-1:], eps=1e-6) * scale + shift).to(h.dtype)

    def rms(h: Tensor, name: str) -> Tensor:
        fp32 = h.float()
        return (fp32 * torch.rsqrt(fp32.square().mean(-1, keepdim=True) + 1e-6) * norms[name]).to(h.dtype)

    def split_heads(h: Tensor) -> Tensor:
        return h.unflatten(-1, (-1, 128))

    def apply_rope(h: Tensor) -> Tensor:
        a, b = split_heads(h).float().unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = rope[:, None].unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(h.dtype)

    attn_shift, attn_scale, attn_gate, ffn_shift, ffn_scale, ffn_gate = modulation.unbind()
    normed = norm(x, 1 + attn_scale, attn_shift)
    q, k = (apply_rope(rms(linear(name, normed), f"self_attn.norm_{name}.weight")) for name in "qk")
    x = (x + attn_gate * linear("o", _attend(q, k, split_heads(linear("v", normed))).flatten(1))).to(x.dtype)

    q = split_heads(
        rms(linear("cross_q", norm(x, norms["norm3.weight"], norms["norm3.bias"])), "cross_attn.norm_q.weight")
    )
    x = x + linear("cross_o", (_attend(q, *text) + _attend(q, *image)).flatten(1))

    q = split_heads(linear("audio_q", norm(x, norms["norm_x.weight"], norms["norm_x.bias"])))
    x = x + linear("audio_o", _attend(q.unflatten(0, (len(audio[0]), -1)), *audio).reshape(x.shape))

    hidden = F.gelu(linear("ffn_up", norm(x, 1 + ffn_scale, ffn_shift)), approximate="tanh")
    return (x + ffn_gate * linear("ffn_down", hidden)).to(x.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q_, k_, v_ = (x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q_, k_, v_).transpose(1, 2).reshape(q.shape)


def _fp8(h: Tensor) -> tuple[Tensor, Tensor]:
    scale = h.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 448
    return (h / scale).to(torch.float8_e4m3fn), scale
