"""The QK norm and RoPE, for an attention kernel that applies them itself as it reads q and k."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.model.layers import EPS, HEAD_WIDTH


class NormRope(NamedTuple):
    """What makes queries and keys of the raw projections: an RMS norm over all heads, then the rotation."""

    q_weight: Tensor  # fp32 [heads * 128]
    k_weight: Tensor
    rope: Tensor  # fp32 [tokens, 64, 2]: cos, sin

    def apply(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """The plain version: q and k [tokens, heads, 128] after the norm and the rotation, in fp32."""
        return self._apply(q, self.q_weight), self._apply(k, self.k_weight)

    def _apply(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = F.rms_norm(x.flatten(1).float(), weight.shape, weight, EPS)
        a, b = normed.view(len(x), -1, HEAD_WIDTH // 2, 2).unbind(-1)
        cos, sin = self.rope[:, None].unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(2)
