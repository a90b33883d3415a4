"""The DiT's norms, rotary position embedding (RoPE) and attention. Each returns the dtype that it was given."""

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_WIDTH = 128
EPS = 1e-6


def split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD_WIDTH))


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], scale, shift, EPS).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight, EPS).to(x.dtype)


def sinusoid_angles(positions: Tensor, count: int) -> Tensor:
    """[positions, count] angles, at frequencies that fall from 1 toward 1/10000."""
    steps = torch.arange(count, dtype=positions.dtype, device=positions.device)
    return positions[:, None] * 10000 ** (-steps / count)


def rope_table(theta: Tensor) -> Tensor:
    """Angles as the table that `apply_rope` takes: [tokens, 64 pairs, (cos, sin)]."""
    return torch.stack([theta.cos(), theta.sin()], dim=-1).float()


def apply_rope(x: Tensor, rope: Tensor, weight: Tensor | None = None) -> Tensor:
    """Split into heads and rotate each adjacent pair of channels. With a `weight`, RMS-norm across all heads first."""
    normed = x.float() if weight is None else rms_norm(x.float(), weight)
    pairs = torch.view_as_complex(split_heads(normed).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(rope)[:, None]).flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention over [..., tokens, heads, 128]. `bias` is added to each key's logit."""
    q_, k_, v_ = (x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
    mask = None if bias is None else bias.to(q.dtype)[None]
    return F.scaled_dot_product_attention(q_, k_, v_, attn_mask=mask).transpose(1, 2).reshape(q.shape)


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
