"""Self-attention alone, side by side, on the same random q, k and v."""

import time
from collections.abc import Callable
from functools import partial
from importlib import metadata

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmtalk.backends.attention import ATTENTIONS, attention_named
from warmtalk.errors import UnavailableError
from warmtalk.model.layers import HEAD_WIDTH, attend

SECONDS = 1.0  # each runs back to back for this long, so that it meets the power limit as it would in a job


def time_attentions(tokens: int, heads: int, device: torch.device, announce: Callable[[str], None]) -> dict[str, float]:
    """Milliseconds a call, for every attention that can run here."""
    q, k, v = torch.randn(3, tokens, heads, HEAD_WIDTH, dtype=torch.bfloat16, device=device)
    calls: dict[str, Callable[[], object]] = {
        "FlashAttention-2": partial(sdpa_kernel(SDPBackend.FLASH_ATTENTION)(attend), q, k, v)
    }
    for name in (name for name, kernel in ATTENTIONS.items() if kernel.needs_gpu):
        try:
            calls[name] = partial(attention_named(name, device), q, k, v)
        except UnavailableError as reason:
            announce(str(reason))
    milliseconds = {name: 1000 * _sustained_seconds(call) for name, call in calls.items()}
    try:
        from sageattention import sageattn

        call = partial(sageattn, q[None], k[None], v[None], tensor_layout="NHD")
        milliseconds[f"SageAttention{(sage_version() or '2').partition('.')[0]}"] = 1000 * _sustained_seconds(call)
    except Exception as error:  # absent, or built for another torch or GPU: no reason to lose the other figures
        announce(f"SageAttention cannot run here: {error}")
    return milliseconds


def sage_version() -> str | None:
    """The package index has only version 1, which is much slower than 2."""
    return next((each.version for each in metadata.distributions(name="sageattention")), None)


def _sustained_seconds(call: Callable[[], object]) -> float:
    def mean_of(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    mean_of(1)
    return mean_of(min(max(round(SECONDS / mean_of(3)), 1), 1000))
