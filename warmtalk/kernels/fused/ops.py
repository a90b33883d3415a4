"""The fused passes of a block as one set, so that they can be swapped for the plain functions that they equal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.errors import UnavailableError
from warmtalk.kernels.fused import cross_attention, rows
from warmtalk.kernels.fused.rows import Quantised, Rows
from warmtalk.model.block import KV
from warmtalk.model.layers import HEAD_WIDTH, as_rope, heads, relative_error

LARGEST_ERROR = 0.02  # a few roundings of bf16 cost 0.006


class FusedOps(NamedTuple):
    quantise: Callable[[Tensor], Quantised]
    gelu: Callable[..., Rows]
    add: Callable[..., Tensor]
    norm: Callable[..., Rows]
    add_norm: Callable[..., tuple[Tensor, Rows]]
    turn: Callable[..., Tensor]
    look: Callable[..., Tensor]
    audio_softmax: Callable[[Tensor, Tensor], Tensor]


COMPILED = FusedOps(
    rows.quantise,
    rows.gelu,
    rows.add,
    rows.norm,
    rows.add_norm,
    rows.turn,
    cross_attention.look,
    cross_attention.audio_softmax,
)
PLAIN = FusedOps(
    *(rows.plain_quantise, rows.plain_gelu, rows.plain_add, rows.plain_norm, rows.plain_add_norm, rows.plain_turn),
    *(cross_attention.plain_look, cross_attention.plain_audio_softmax),
)


def check(device: torch.device, width: int, ffn_width: int) -> None:
    """Raise `UnavailableError` unless every pass compiles here, for a model this wide, and equals its plain one."""
    for name, arguments in trial_calls(width, ffn_width, 64, device):
        try:
            fused = results(getattr(COMPILED, name)(*arguments))
        except Exception as error:  # Triton needs a C compiler, for one
            raise UnavailableError(f"Triton cannot run a kernel here ({type(error).__name__}: {error}).") from error
        for actual, expected in zip(fused, results(getattr(PLAIN, name)(*arguments)), strict=True):
            if not (off := relative_error(actual, expected).item()) <= LARGEST_ERROR:
                raise UnavailableError(f"The fused pass {name} is {off:.0%} off here.")


def trial_calls(width: int, ffn_width: int, tokens: int, device: torch.device) -> list[tuple[str, tuple]]:
    """Every form in which a block calls each pass, as (name, random arguments)."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=random, device=device).to(dtype)

    def keys(count: int, bias: Tensor | None = None) -> KV:
        return KV(heads(normal(count, width)), heads(normal(count, width)), bias)

    x, update, hidden = normal(tokens, width) + 2, normal(tokens, width), 3 * normal(tokens, ffn_width)
    x[:, 5] *= 100
    update[0] = 0
    gate, scale, shift = normal(3, width, dtype=torch.float32)
    rope, third = as_rope(6 * normal(tokens, 64, dtype=torch.float32)), normal(tokens, 3 * width).chunk(3, dim=1)[1]
    logits, bias = 3 * normal(3, tokens, 32 * width // HEAD_WIDTH), normal(3, 32, width // HEAD_WIDTH).float()
    return [
        ("quantise", (update,)),
        ("add", (x, update, gate)),
        ("turn", (third, rope, scale)),
        ("turn", (update, rope)),
        ("look", (third.contiguous(), scale, keys(128, normal(128, dtype=torch.float32)), keys(257))),
        ("audio_softmax", (logits, bias)),
        *(("gelu", (hidden, fp8)) for fp8 in (True, False)),
        *(("norm", (x, scale, shift, fp8)) for fp8 in (True, False)),
        *(("add_norm", (x, update, g, scale, shift, fp8)) for fp8 in (True, False) for g in (gate, None)),
    ]


def results(value: Rows | tuple) -> list[Tensor]:
    """What a pass returned, as tensors that can be compared."""
    if isinstance(value, Quantised):
        return [value.values.float() * value.scale, value.scale]
    return [value] if isinstance(value, Tensor) else [each for part in value for each in results(part)]
