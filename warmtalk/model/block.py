"""One block of the DiT, cut at self-attention: `before`, attention, `after`.

There is no batch axis. Tokens are rows, in (frame, row, column) order, and q, k and v are [tokens, heads, 128].
Parameters have their published names, except that q, k and v of self-attention are one product, `qkv`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warmtalk.model.layers import EPS, attend, heads, layer_norm, rms_norm, turn
from warmtalk.model.speakers import key_rope, speaker_rope

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class BlockSizes:
    width: int
    ffn_width: int
    audio_width: int


class KV(NamedTuple):
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # on each key's logit

    def first(self, frames: int) -> "KV":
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
        m = self.modulation[0] + time
        q, k, v = self.before(x, m, rope)
        speakers = None if context.masks is None else speaker_rope(q, k, context.masks)
        return self.after(x, attention(q, k, v), m, context, speakers)

    def before(self, x: Tensor, m: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = self.self_attn
        q, k, v = own.qkv(layer_norm(x, 1 + m[1], m[0])).chunk(3, dim=-1)
        return turn(q, rope, own.norm_q.weight), turn(k, rope, own.norm_k.weight), heads(v)

    def after(self, x: Tensor, attended: Tensor, m: Tensor, context: BlockContext, speakers: Tensor | None) -> Tensor:
        x = (x + m[2] * self.self_attn.o(attended.flatten(1))).to(x.dtype)
        x = x + self.look(layer_norm(x, self.norm3.weight, self.norm3.bias), context.text, context.image)
        x = x + self.listen(layer_norm(x, self.norm_x.weight, self.norm_x.bias), context.audio, speakers)
        return (x + m[5] * self.ffn(layer_norm(x, 1 + m[4], m[3]))).to(x.dtype)

    def look(self, u: Tensor, text: KV, image: KV) -> Tensor:
        """Attention to the prompt and to the picture, each with a softmax of its own."""
        cross = self.cross_attn
        q = heads(rms_norm(cross.q(u), cross.norm_q.weight))
        return cross.o((attend(q, *text) + attend(q, *image)).flatten(1))

    def listen(self, u: Tensor, audio: KV, speakers: Tensor | None, turn: Callable[..., Tensor] = turn) -> Tensor:
        """Attention to the audio. With two speakers, a rotation draws each token to its own speaker's keys."""
        q = self.audio_cross_attn.q_linear(u)
        q = heads(q) if speakers is None else turn(q, speakers)
        heard = attend(q.unflatten(0, (len(audio.k), -1)), *audio)
        return self.audio_cross_attn.proj(heard.reshape(u.shape))

    def text_kv(self, rows: Tensor, bias: Tensor) -> KV:
        cross = self.cross_attn
        return KV(heads(rms_norm(cross.k(rows), cross.norm_k.weight)), heads(cross.v(rows)), bias)

    def image_kv(self, rows: Tensor) -> KV:
        cross = self.cross_attn
        return KV(heads(rms_norm(cross.k_img(rows), cross.norm_k_img.weight)), heads(cross.v_img(rows)))

    def audio_kv(self, tokens: Tensor) -> KV:
        """Keys for audio tokens [speakers, frames, tokens, width]. A frame's speakers follow one another."""
        speakers, _, count, _ = tokens.shape
        k, v = self.audio_cross_attn.kv_linear(tokens.transpose(0, 1).flatten(1, 2)).chunk(2, dim=-1)
        return KV(heads(k) if speakers == 1 else turn(k, key_rope(count, k.device)), heads(v))
