"""A block's fused ops as one set, so that they can be swapped for the plain functions that they equal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.errors import UnavailableError
from warmtalk.kernels.fused import cross_attention, rows
from warmtalk.kernels.fused.rows import Activations, Quantised
from warmtalk.model.block import KV
from warmtalk.model.layers import HEAD_WIDTH, relative_error, rope_table, split_heads

MAX_ERROR = 0.02  # a few roundings of bf16 cost 0.006


class FusedOps(NamedTuple):
    quantise: Callable[[Tensor], Quantised]
    gelu: Callable[..., Activations]
    add: Callable[..., Tensor]
    norm: Callable[..., Activations]
    add_norm: Callable[..., tuple[Tensor, Activations]]
    apply_rope: Callable[..., Tensor]
    cross_attention: Callable[..., Tensor]
    audio_softmax: Callable[[Tensor, Tensor], Tensor]


COMPILED = FusedOps(
    rows.quantise,
    rows.gelu,
    rows.add,
    rows.norm,
    rows.add_norm,
    rows.apply_rope,
    cross_attention.cross_attention,
    cross_attention.audio_softmax,
)
PLAIN = FusedOps(
    rows.plain_quantise,
    rows.plain_gelu,
    rows.plain_add,
    rows.plain_norm,
    rows.plain_add_norm,
    rows.plain_apply_rope,
    cross_attention.plain_cross_attention,
    cross_attention.plain_audio_softmax,
)


def check(device: torch.device, width: int, ffn_width: int) -> None:
    """Raise `UnavailableError` unless every op compiles here, for a model this wide, and equals its plain function."""
    for name, arguments in sample_calls(width, ffn_width, 64, device):
        try:
            fused = as_tensors(getattr(COMPILED, name)(*arguments))
        except Exception as failure:  # Triton needs a C compiler, for one
            raise UnavailableError(
                f"Triton cannot run a kernel here ({type(failure).__name__}: {failure})."
            ) from failure
        for actual, expected in zip(fused, as_tensors(getattr(PLAIN, name)(*arguments)), strict=True):
            if not (error := relative_error(actual, expected).item()) <= MAX_ERROR:
                raise UnavailableError(f"The fused op {name} is {error:.0%} off here.")


def sample_calls(width: int, ffn_width: int, tokens: int, device: torch.device) -> list[tuple[str, tuple]]:
    """Every form in which a block calls each op, as (name, random arguments)."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=random, device=device).to(dtype)

    def keys(count: int, bias: Tensor | None = None) -> KV:
        return KV(split_heads(normal(count, width)), split_heads(normal(count, width)), bias)

    x, update, hidden = normal(tokens, width) + 2, normal(tokens, width), 3 * normal(tokens, ffn_width)
    x[:, 5] *= 100
    update[0] = 0
    gate, scale, shift = normal(3, width, dtype=torch.float32)
    rope, k_view = rope_table(6 * normal(tokens, 64, dtype=torch.float32)), normal(tokens, 3 * width).chunk(3, dim=1)[1]
    logits, bias = 3 * normal(3, tokens, 32 * width // HEAD_WIDTH), normal(3, 32, width // HEAD_WIDTH).float()
    return [
        ("quantise", (update,)),
        ("add", (x, update, gate)),
        ("apply_rope", (k_view, rope, scale)),
        ("apply_rope", (update, rope)),
        ("cross_attention", (k_view.contiguous(), scale, keys(128, normal(128, dtype=torch.float32)), keys(257))),
        ("audio_softmax", (logits, bias)),
        *(("gelu", (hidden, fp8)) for fp8 in (True, False)),
        *(("norm", (x, scale, shift, fp8)) for fp8 in (True, False)),
        *(("add_norm", (x, update, g, scale, shift, fp8)) for fp8 in (True, False) for g in (gate, None)),
    ]


def as_tensors(value: Activations | tuple) -> list[Tensor]:
    """What an op returned, as tensors that can be compared."""
    if isinstance(value, Quantised):
        return [value.values.float() * value.scale, value.scale]
    return [value] if isinstance(value, Tensor) else [each for part in value for each in as_tensors(part)]
