"""Two speakers: which of them a token belongs to, as a label RoPE (L-RoPE) that ties it to their audio."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.model.layers import HEAD_WIDTH, attend, rope_table, sinusoid_angles

# Labels are positions on a line: each speaker's tokens fill a span, with that speaker's keys at its middle.
SPAN = 4
SECOND_SPEAKER = 20
BACKGROUND = 12


def coverage(q: Tensor, k: Tensor, masks: Tensor) -> Tensor:
    """[3, tokens]: each mask's share of a token's attention to the first frame, averaged over heads."""
    first_frame = k[: masks.shape[1]]
    # With the masks as values, attention sums the weights under each, and the map itself is never held.
    values = F.pad(masks.T, (0, HEAD_WIDTH - len(masks))).to(q.dtype)[:, None].expand_as(first_frame)
    return attend(q, first_frame, values.contiguous())[..., : len(masks)].float().mean(dim=1).T


def per_masked_token(covered: Tensor, masks: Tensor) -> Tensor:
    return covered / masks.sum(dim=1, keepdim=True).clamp_min(1)


def affinity(q: Tensor, k: Tensor, masks: Tensor) -> Tensor:
    """[3, tokens]: each token's mean attention to the first frame's speaker 1, speaker 2 and background."""
    return per_masked_token(coverage(q, k, masks), masks)


def speaker_rope(q: Tensor, k: Tensor, masks: Tensor) -> Tensor:
    return affinity_rope(affinity(q, k, masks))


def affinity_rope(affinities: Tensor) -> Tensor:
    low, high = affinities.aminmax(dim=1, keepdim=True)
    first, second, _ = SPAN * (affinities - low) / (high - low + 1e-8)
    labels = torch.stack([first, SECOND_SPEAKER + second, torch.full_like(first, BACKGROUND)])
    return _label_rope(labels.gather(0, affinities.argmax(dim=0, keepdim=True))[0])


def key_rope(keys_each: int, device: torch.device) -> Tensor:
    speaker = torch.arange(2 * keys_each, device=device) // keys_each
    return _label_rope(speaker * SECOND_SPEAKER + SPAN / 2)


def _label_rope(labels: Tensor) -> Tensor:
    return rope_table(sinusoid_angles(labels, HEAD_WIDTH // 2))
