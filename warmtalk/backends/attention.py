"""Self-attention by name. Each takes q, k and v as [tokens, heads, 128], and returns the same."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmtalk.errors import UnavailableError
from warmtalk.kernels.attention import hopper
from warmtalk.model.block import Attend
from warmtalk.model.layers import HEAD_WIDTH, attend, relative_error

log = logging.getLogger(__name__)

LARGEST_ERROR = 0.06  # on normal values, where 8 bits cost 0.04


class WrongAnswerError(UnavailableError):
    """An attention that is not merely missing: it ran, and was wrong."""


class AttentionKernel(NamedTuple):
    name: str
    attend: Attend


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attend(q, k, v)


def _xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    os.environ.setdefault("XFORMERS_IGNORE_FLASH_VERSION_CHECK", "1")  # it predates the flash-attn that we pin
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q[None], k[None], v[None])[0]


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(q[None], k[None], v[None])[0]


ATTENTIONS: dict[str, Callable[..., Tensor]] = {
    "hopper": hopper.attend,
    "cudnn": _cudnn,
    "xformers": _xformers,
    "flash-attn": _flash_attn,
    "sdpa": attend,
}


def attention_named(name: str, device: torch.device) -> AttentionKernel:
    """The attention of that name, once it has given a known answer. Raises `UnavailableError` with the reason."""
    if name != "sdpa" and device.type != "meta":
        if device.type != "cuda":
            raise UnavailableError(f"The {name} attention needs a CUDA GPU; sdpa runs anywhere.")
        try:
            if name == "hopper":
                hopper.check(device)
            off = _error_of(ATTENTIONS[name], device)
        except Exception as error:  # a library that is absent, built for another torch, or not meant for this GPU
            torch.cuda.synchronize(device)  # raises again if the fault has poisoned CUDA, when nothing is left to try
            reason = (str(error).splitlines() or [type(error).__name__])[0].rstrip(".")
            raise UnavailableError(f"The {name} attention cannot run here: {reason}.") from error
        if not off <= LARGEST_ERROR:
            raise WrongAnswerError(f"The {name} attention is {off:.0%} off a known answer here.")
    return AttentionKernel(name, ATTENTIONS[name])


def _error_of(candidate: Attend, device: torch.device) -> float:
    drawn = torch.randn(3, 700, 2, HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
    q, k, v = drawn.to(device, torch.bfloat16)
    return relative_error(candidate(q, k, v), attend(q, k, v)).item()


def fastest_attention(device: torch.device, eight_bit: bool) -> AttentionKernel:
    if device.type == "cuda":
        for name in ("hopper", "cudnn") if eight_bit else ("cudnn",):
            try:
                return attention_named(name, device)
            except UnavailableError as reason:
                log.warning("%s Falling back to a slower one.", reason)
    return attention_named("sdpa", device)
