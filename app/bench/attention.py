"""Self-attention alone, side by side."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmtalk.backends.attention import ATTENTIONS, attention_named, time_attention
from warmtalk.errors import UnavailableError
from warmtalk.model.block import Attend
from warmtalk.model.layers import attend


def time_attentions(tokens: int, heads: int, device: torch.device, announce: Callable[[str], None]) -> dict[str, float]:
    """Milliseconds a call, for every attention that can run here."""
    attentions: dict[str, Attend] = {"FlashAttention-2": sdpa_kernel(SDPBackend.FLASH_ATTENTION)(attend)}
    for name in (name for name, kernel in ATTENTIONS.items() if kernel.needs_gpu):
        try:
            attentions[name] = attention_named(name, device)
        except UnavailableError as reason:
            announce(str(reason))
    return {name: 1000 * time_attention(attention, tokens, heads, device) for name, attention in attentions.items()}
