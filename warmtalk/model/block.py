"""One block of the DiT, cut at self-attention: `pre_attention`, attention, `post_attention`.

There is no batch axis. Tokens are rows, in (frame, row, column) order, and q, k and v are [tokens, heads, 128].
Parameters have their published names, except that q, k and v of self-attention are one linear, `qkv`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from warmtalk.model.layers import EPS, apply_rope, attend, layer_norm, rms_norm, split_heads
from warmtalk.model.speakers import key_rope, speaker_rope

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
T = TypeVar("T")


@dataclass(frozen=True)
class BlockSizes:
    width: int
    ffn_width: int
    audio_width: int


class Modulation(NamedTuple, Generic[T]):
    """How the timestep steers one block (adaptive layer norm). Each is a vector over the channels."""

    attn_shift: T
    attn_scale: T
    attn_gate: T
    ffn_shift: T
    ffn_scale: T
    ffn_gate: T


class KV(NamedTuple):
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # on each key's logit

    def first_frames(self, frames: int) -> "KV":
        return KV(self.k[:frames], self.v[:frames], None if self.bias is None else self.bias[:frames])


class BlockContext(NamedTuple):
    """What one block attends to beside the video. None of it changes from step to step."""

    text: KV
    image: KV
    audio: KV  # [frames, keys, heads, 128]: a frame's tokens see that frame's audio alone
    masks: Tensor | None = None  # with two speakers, who is where in the first frame: [3, tokens of a frame]


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.o = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_q, self.norm_k = (nn.RMSNorm(width, EPS) for _ in range(2))


class CrossAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.k_img, self.v_img, self.o = (nn.Linear(width, width) for _ in range(6))
        self.norm_q, self.norm_k, self.norm_k_img = (nn.RMSNorm(width, EPS) for _ in range(3))


class AudioAttention(nn.Module):
    def __init__(self, width: int, audio_width: int) -> None:
        super().__init__()
        self.q_linear, self.proj = nn.Linear(width, width), nn.Linear(width, width)
        self.kv_linear = nn.Linear(audio_width, 2 * width)


class Block(nn.Module):
    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.sizes, width = sizes, sizes.width
        self.modulation = nn.Parameter(torch.empty(1, 6, width))
        self.self_attn = SelfAttention(width)
        self.norm3, self.cross_attn = nn.LayerNorm(width, EPS), CrossAttention(width)
        self.norm_x, self.audio_cross_attn = nn.LayerNorm(width, EPS), AudioAttention(width, sizes.audio_width)
        self.ffn = nn.Sequential(nn.Linear(width, sizes.ffn_width), nn.GELU("tanh"), nn.Linear(sizes.ffn_width, width))

    def forward(self, x: Tensor, time: Tensor, rope: Tensor, context: BlockContext, attention: Attend) -> Tensor:
        mod = self.modulate(time)
        q, k, v = self.pre_attention(x, mod, rope)
        speakers = None if context.masks is None else speaker_rope(q, k, context.masks)
        return self.post_attention(x, attention(q, k, v), mod, context, speakers)

    def modulate(self, time: Tensor) -> Modulation[Tensor]:
        return Modulation(*(self.modulation[0] + time))

    def pre_attention(self, x: Tensor, mod: Modulation[Tensor], rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn = self.self_attn
        q, k, v = attn.qkv(layer_norm(x, 1 + mod.attn_scale, mod.attn_shift)).chunk(3, dim=-1)
        return apply_rope(q, rope, attn.norm_q.weight), apply_rope(k, rope, attn.norm_k.weight), split_heads(v)

    def post_attention(
        self, x: Tensor, attended: Tensor, mod: Modulation[Tensor], context: BlockContext, speakers: Tensor | None
    ) -> Tensor:
        x = (x + mod.attn_gate * self.self_attn.o(attended.flatten(1))).to(x.dtype)
        x = x + self.cross_attention(layer_norm(x, self.norm3.weight, self.norm3.bias), context.text, context.image)
        x = x + self.audio_attention(layer_norm(x, self.norm_x.weight, self.norm_x.bias), context.audio, speakers)
        return (x + mod.ffn_gate * self.ffn(layer_norm(x, 1 + mod.ffn_scale, mod.ffn_shift))).to(x.dtype)

    def cross_attention(self, x: Tensor, text: KV, image: KV) -> Tensor:
        """Attention to the prompt and to the picture, each with a softmax of its own."""
        cross = self.cross_attn
        q = split_heads(rms_norm(cross.q(x), cross.norm_q.weight))
        return cross.o((attend(q, *text) + attend(q, *image)).flatten(1))

    def audio_attention(self, x: Tensor, audio: KV, speakers: Tensor | None) -> Tensor:
        """Attention to the audio. With two speakers, the RoPE table `speakers` draws each token to its own speaker."""
        q = self.audio_cross_attn.q_linear(x)
        q = split_heads(q) if speakers is None else apply_rope(q, speakers)
        attended = attend(q.unflatten(0, (len(audio.k), -1)), *audio)
        return self.audio_cross_attn.proj(attended.reshape(x.shape))

    def text_kv(self, tokens: Tensor, bias: Tensor) -> KV:
        cross = self.cross_attn
        return KV(split_heads(rms_norm(cross.k(tokens), cross.norm_k.weight)), split_heads(cross.v(tokens)), bias)

    def image_kv(self, tokens: Tensor) -> KV:
        cross = self.cross_attn
        return KV(split_heads(rms_norm(cross.k_img(tokens), cross.norm_k_img.weight)), split_heads(cross.v_img(tokens)))

    def audio_kv(self, tokens: Tensor) -> KV:
        """Keys for audio tokens [speakers, frames, tokens, width]. A frame's speakers follow one another."""
        speakers, _, count, _ = tokens.shape
        k, v = self.audio_cross_attn.kv_linear(tokens.transpose(0, 1).flatten(1, 2)).chunk(2, dim=-1)
        return KV(split_heads(k) if speakers == 1 else apply_rope(k, key_rope(count, k.device)), split_heads(v))
