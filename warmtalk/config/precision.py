"""The number format of each layer of the DiT."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

EightBitFormat = Literal["int8", "fp8"]  # each names a backend too

BF16, EIGHT_BIT_KERNEL = "bf16", "8-bit"  # beside the formats, in a calibration's tables

# These run once for each prompt or picture.
CONTEXT_LINEARS = ("cross_attn.k", "cross_attn.v", "cross_attn.k_img", "cross_attn.v_img")
# A block's linear layers that have an 8-bit form.
LINEARS = ("self_attn.qkv", "self_attn.o", "ffn.0", "ffn.2", "cross_attn.q", *CONTEXT_LINEARS, "cross_attn.o")


@dataclass(frozen=True)
class PrecisionPlan:
    """A backend's format, and the layers that it would cost too much."""

    linears: frozenset[str] = frozenset()  # in 16 bits, such as "blocks.3.ffn.2"
    attentions: frozenset[int] = frozenset()  # in 16 bits, by block
    format: EightBitFormat = "fp8"
    fp8_linears: frozenset[str] = frozenset()  # under `int8`, those that run in FP8

    @property
    def all_formats(self) -> frozenset[EightBitFormat]:
        return frozenset([self.format, "fp8"] if self.fp8_linears else [self.format])

    def formats(self, block: int) -> dict[str, EightBitFormat]:
        """Of each linear of that block that is in 8 bits."""
        names = {name: f"blocks.{block}.{name}" for name in LINEARS}
        return {
            name: "fp8" if full_name in self.fp8_linears else self.format
            for name, full_name in names.items()
            if full_name not in self.linears
        }


ALL_EIGHT_BIT = PrecisionPlan()
Plans = Mapping[EightBitFormat, PrecisionPlan]  # for each backend that can be loaded, in the order of preference


def unguarded_plans() -> Plans:
    """With nothing promoted: for stand-ins that no restore has calibrated."""
    return {format: PrecisionPlan(format=format) for format in get_args(EightBitFormat)}
