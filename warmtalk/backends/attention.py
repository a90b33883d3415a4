"""The table of self-attention kernels. Each takes q, k and v as [tokens, heads, 128], and returns the same.

A new kernel is a row of `ATTENTIONS`, and one in `warmtalk.config.attention`, which cannot import torch.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmtalk.config.attention import attentions_from
from warmtalk.errors import UnavailableError
from warmtalk.kernels.attention import hopper
from warmtalk.kernels.attention.norm_rope import NormRope
from warmtalk.model.block import Attend
from warmtalk.model.layers import HEAD_WIDTH, attend, relative_error, rope_table
from warmtalk.model.speakers import coverage

log = logging.getLogger(__name__)

MAX_ERROR = 0.06  # on normal values, where 8 bits cost 0.04
TIMED_SECONDS = 1.0  # calls run back to back for this long, so that they meet the power limit as they would in a job


class WrongAnswerError(UnavailableError):
    """An attention that is not merely missing: it ran, and was wrong."""


@dataclass(frozen=True)
class AttentionKernel:
    name: str
    attend: Callable[..., Tensor]
    bits: int = 16
    simulate: Attend = attend  # the rounding that it is allowed, in plain PyTorch, on any device
    fused: Callable[..., tuple[Tensor, Tensor | None]] | None = None  # as `hopper.attend_fused`
    needs_gpu: bool = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v)


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attend(q, k, v)


def _sage(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from sageattention import sageattn

    return sageattn(q[None], k[None].clone(), v[None], tensor_layout="NHD")[0]  # version 1 centres k in place


def _xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if torch.cuda.get_device_capability(q.device) >= (10, 0):  # the pinned one ends the process: its issue 1323
        raise UnavailableError("it does not support compute capability 10 or later")
    os.environ.setdefault("XFORMERS_IGNORE_FLASH_VERSION_CHECK", "1")  # it predates the flash-attn that we pin
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q[None], k[None], v[None])[0]


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(q[None], k[None], v[None])[0]


ATTENTIONS = {
    kernel.name: kernel
    for kernel in (  # in the order of `ATTENTION_SPECS`
        AttentionKernel("hopper", hopper.attend, bits=8, simulate=hopper.simulate, fused=hopper.attend_fused),
        AttentionKernel("cudnn", _cudnn),
        # How it rounds depends on its version and on the GPU. So it is held to ours, whose design follows it.
        AttentionKernel("sage", _sage, bits=8, simulate=hopper.simulate),
        AttentionKernel("xformers", _xformers),
        AttentionKernel("flash-attn", _flash_attn),
        AttentionKernel("sdpa", attend, needs_gpu=False),
    )
}


def attention_named(name: str, device: torch.device) -> AttentionKernel:
    """The attention of that name, once it has given a known answer. Raises `UnavailableError` with the reason."""
    kernel = ATTENTIONS[name]
    if not kernel.needs_gpu or device.type == "meta":
        return kernel
    if device.type != "cuda":
        raise UnavailableError(f"The {name} attention needs a CUDA GPU; sdpa runs anywhere.")
    try:
        error = _known_answer_error(kernel, device)
    except ModuleNotFoundError as absent:
        raise UnavailableError(f"The {name} attention needs {absent.name}, which is not installed.") from absent
    except Exception as failure:  # a library that is built for another torch, or not meant for this GPU
        torch.cuda.synchronize(device)  # raises again if the fault has poisoned CUDA, when nothing is left to try
        reason = (str(failure).splitlines() or [type(failure).__name__])[0].rstrip(".")
        raise UnavailableError(f"The {name} attention cannot run here: {reason}.") from failure
    if not error <= MAX_ERROR:
        raise WrongAnswerError(f"The {name} attention is {error:.0%} off a known answer here.")
    return kernel


def fastest_attention(device: torch.device, eight_bit: bool) -> AttentionKernel:
    """The first row that runs here. Each one that should have run and does not is announced."""
    *candidates, last_resort = ATTENTIONS.values()
    for kernel in candidates:
        optional = kernel.name in attentions_from("package")
        if optional or (kernel.bits == 8 and not eight_bit) or (kernel.needs_gpu and device.type != "cuda"):
            continue
        try:
            return attention_named(kernel.name, device)
        except UnavailableError as reason:
            log.warning("%s Falling back to a slower one.", reason)
    return last_resort


def time_attention(attention: Attend, tokens: int, heads: int, device: torch.device) -> float:
    """The seconds of one call, on random values."""
    q, k, v = torch.randn(3, tokens, heads, HEAD_WIDTH, dtype=torch.bfloat16, device=device)

    def mean_of(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            out = attention(q, k, v)
        out[0, 0, 0].item()  # waits for the device
        return (time.perf_counter() - start) / count

    mean_of(1)  # compiles
    return mean_of(min(max(round(TIMED_SECONDS / mean_of(3)), 1), 1000))


def _known_answer_error(kernel: AttentionKernel, device: torch.device) -> float:
    qkv = torch.randn(3, 700, 2, HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
    q, k, v = qkv.to(device, torch.bfloat16)
    errors = [relative_error(kernel(q, k, v), attend(q, k, v))]
    if kernel.fused:
        masks = (v[:200, 0, :3].T > 1).float()
        weight = torch.linspace(0.5, 1.2, 2 * HEAD_WIDTH, device=device)
        norm_rope = NormRope(weight, weight.flip(0), rope_table(v[:, 1, : HEAD_WIDTH // 2].float()))
        out, covered = kernel.fused(q, k, v, norm_rope, masks)
        q, k = (x.bfloat16() for x in norm_rope.apply(q, k))
        assert covered is not None
        errors.append(relative_error(out, attend(q, k, v)))
        errors.append(relative_error(covered, coverage(q, k, masks)))
    return torch.stack(errors).max().item()
