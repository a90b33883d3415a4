"""A block's kernels as one set, so that they can be swapped for the plain functions that they equal."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.errors import UnavailableError
from warmtalk.kernels.formats import FP8, INT8, Activations, Format, Quantised, plain_quantise
from warmtalk.kernels.fused import audio, cross_attention, hopper_cross_attention, rows
from warmtalk.kernels.gemm import hopper as hopper_gemm
from warmtalk.kernels.gemm import plain as plain_gemm
from warmtalk.kernels.gemm import portable as portable_gemm
from warmtalk.model.block import KV
from warmtalk.model.layers import HEAD_WIDTH, relative_error, rope_table, split_heads
from warmtalk.model.speakers import affinity_rope

MAX_ERROR = 0.03  # a few roundings of bf16 cost 0.006, and 0.02 where they tip roundings to FP8


class FusedOps(NamedTuple):
    quantise: Callable[..., Quantised]
    gelu_to_int8: Callable[[Tensor], Quantised]
    add: Callable[..., Tensor]
    layer_norm: Callable[..., Activations]
    layer_norm_with_norms: Callable[..., tuple[Quantised, Tensor]]
    apply_rope: Callable[..., Tensor]
    cross_attention: Callable[..., Activations]
    fold: Callable[..., Tensor]
    audio_softmax: Callable[..., Tensor]
    affinity_rope: Callable[[Tensor], Tensor]
    speaker_softmax: Callable[..., Tensor]
    linear: Callable[..., Tensor]
    linear_with_norms: Callable[..., tuple[Tensor, Tensor]]
    linear_residual: Callable[..., Tensor]
    linear_gelu: Callable[..., Quantised]


PLAIN = FusedOps(
    quantise=plain_quantise,
    gelu_to_int8=rows.plain_gelu_to_int8,
    add=rows.plain_add,
    layer_norm=rows.plain_layer_norm,
    layer_norm_with_norms=rows.plain_layer_norm_with_norms,
    apply_rope=rows.plain_apply_rope,
    cross_attention=cross_attention.plain_cross_attention,
    fold=audio.plain_fold,
    audio_softmax=audio.plain_audio_softmax,
    affinity_rope=affinity_rope,
    speaker_softmax=audio.plain_speaker_softmax,
    linear=plain_gemm.linear,
    linear_with_norms=plain_gemm.linear_with_norms,
    linear_residual=plain_gemm.linear_residual,
    linear_gelu=plain_gemm.linear_gelu,
)
# For any GPU from the A100 on.
COMPILED = PLAIN._replace(
    quantise=rows.quantise,
    gelu_to_int8=rows.gelu_to_int8,
    add=rows.add,
    layer_norm=rows.layer_norm,
    layer_norm_with_norms=rows.layer_norm_with_norms,
    apply_rope=rows.apply_rope,
    cross_attention=cross_attention.cross_attention,
    fold=audio.fold,
    audio_softmax=audio.audio_softmax,
    affinity_rope=audio.affinity_rope,
    speaker_softmax=audio.speaker_softmax,
    linear=portable_gemm.linear,
    linear_with_norms=portable_gemm.linear_with_norms,
    linear_residual=portable_gemm.linear_residual,
    linear_gelu=portable_gemm.linear_gelu,
)
HOPPER = COMPILED._replace(
    cross_attention=hopper_cross_attention.cross_attention,
    linear=hopper_gemm.linear,
    linear_with_norms=hopper_gemm.linear_with_norms,
    linear_residual=hopper_gemm.linear_residual,
    linear_gelu=hopper_gemm.linear_gelu,
)
KERNEL_SETS = {"plain": PLAIN, "portable": COMPILED, "hopper": HOPPER}  # by `Runtime.kernels`


def check_gemm(device: torch.device) -> None:
    """Raise `UnavailableError` unless PyTorch's GEMM with row scales, on which even `PLAIN` runs, is right here."""
    arguments = dict(sample_calls(256, 640, 300, device, [FP8]))["linear"]
    _compare("PyTorch's FP8 GEMM", plain_gemm.linear, plain_gemm.emulated_linear, arguments)


def check(device: torch.device, width: int, ffn_width: int, formats: Collection[Format] = (FP8,)) -> None:
    """Raise `UnavailableError` unless every op of `COMPILED` runs here, for a model this wide, and is right."""
    _check(COMPILED, PLAIN, sample_calls(width, ffn_width, 64, device, formats))


def check_hopper(device: torch.device, width: int, ffn_width: int, formats: Collection[Format] = (FP8,)) -> None:
    """The same for `HOPPER`, on a device that has passed `check`."""
    try:  # with enough rows that every block of the GEMM takes several tiles
        _check(HOPPER, COMPILED, sample_calls(width, ffn_width, 2000, device, formats))
    except UnavailableError:
        torch.cuda.synchronize(device)  # raises again if the fault has poisoned CUDA, when nothing is left to try
        raise


def _check(ops: FusedOps, checked: FusedOps, calls: list[tuple[str, tuple]]) -> None:
    """Compare with the plain functions all the `ops` that are not among those already `checked`."""
    for name, arguments in calls:
        if (op := getattr(ops, name)) is not getattr(checked, name):
            _compare(f"The fused op {name}", op, getattr(PLAIN, name), arguments)


def _compare(name: str, op: Callable, plain: Callable, arguments: tuple) -> None:
    try:
        results = as_tensors(op(*arguments))
    except Exception as failure:  # Triton needs a C compiler, for one
        raise UnavailableError(f"{name} cannot run here ({type(failure).__name__}: {failure}).") from failure
    for actual, expected in zip(results, as_tensors(plain(*arguments)), strict=True):
        if not (error := relative_error(actual, expected).item()) <= MAX_ERROR:
            raise UnavailableError(f"{name} is {error:.0%} off here.")


def sample_calls(
    width: int, ffn_width: int, tokens: int, device: torch.device, formats: Collection[Format]
) -> list[tuple[str, tuple]]:
    """Every form in which a block with linears of those `formats` calls each op, as (name, random arguments)."""
    random, heads = torch.Generator(device).manual_seed(0), width // HEAD_WIDTH

    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=random, device=device, dtype=dtype)

    def keys(count: int, bias: Tensor | None = None) -> KV:
        return KV(split_heads(normal(count, width)), split_heads(normal(count, width)), bias)

    def gemm(inputs: int, outputs: int, format: Format) -> tuple[Quantised, Quantised, Tensor]:
        weight = normal(outputs, inputs) * (normal(outputs, 1) * inputs**-0.5)
        return plain_quantise(normal(tokens, inputs), format), plain_quantise(weight, format), normal(outputs)

    x, update, q = normal(tokens, width) + 2, normal(tokens, width), normal(tokens, width)
    x[:, 5] *= 100
    update[0] = 0
    gate, scale, shift = normal(3, width, dtype=torch.float32)
    rope, k_view = rope_table(6 * normal(tokens, 64, dtype=torch.float32)), normal(tokens, 3 * width).chunk(3, dim=1)[1]
    text, image = keys(128, normal(128, dtype=torch.float32)), keys(257)
    one_speaker, two_speakers = normal(3, 32, heads, HEAD_WIDTH), normal(2, 64, heads, HEAD_WIDTH)
    weight = normal(width, width) * HEAD_WIDTH**-0.5
    by_row, by_column = weight.view(heads, HEAD_WIDTH, width), split_heads(weight).permute(1, 2, 0)
    calls: list[tuple[str, tuple]] = [
        *(("add", (x, update, g)) for g in (gate, None)),
        ("layer_norm", (x, scale, shift, None)),
        ("apply_rope", (k_view, rope, scale)),
        ("cross_attention", (q, rows.row_norms(q), scale, text, image, False)),
        ("fold", (one_speaker, by_row, None)),
        *(("fold", (values, by_column, normal(width))) for values in (one_speaker, two_speakers)),
        ("audio_softmax", (3 * normal(3, tokens, heads * 32), normal(3, heads, 32, dtype=torch.float32))),
        ("affinity_rope", (normal(tokens, 3, dtype=torch.float32).softmax(dim=1).T,)),
        ("speaker_softmax", (q.repeat(2, 1), rope.repeat(2, 1, 1), two_speakers)),
    ]
    for format in formats:
        narrow = gemm(ffn_width, width, format)
        calls += [
            ("quantise", (update, format)),
            ("layer_norm", (x, scale, shift, format)),
            ("linear", narrow),
            ("linear_with_norms", narrow),
            *(("linear_residual", (*narrow, update, g)) for g in (gate, None)),
        ]
        if FP8 in formats:  # the feed-forward's second layer may be in it
            output_scale = 0.1 + normal(tokens, 1, dtype=torch.float32).abs()
            calls.append(("layer_norm_with_norms", (x, scale, shift, format)))
            calls.append(("linear_gelu", (*gemm(width, ffn_width, format), output_scale)))
    if FP8 in formats:
        calls.append(("cross_attention", (q, rows.row_norms(q), scale, text, image, True)))
    if INT8 in formats:
        calls.append(("gelu_to_int8", (normal(tokens, ffn_width),)))
    return calls


def as_tensors(value: Activations | tuple) -> list[Tensor]:
    """What an op returned, as tensors that can be compared."""
    if isinstance(value, Quantised):
        return [value.values.float() * value.scale, value.scale]
    return [value] if isinstance(value, Tensor) else [each for part in value for each in as_tensors(part)]
