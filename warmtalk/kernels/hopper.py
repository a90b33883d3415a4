"""The public names of the Hopper attention kernel, whose code is in `attention/hopper.py`."""

from warmtalk.kernels.attention.hopper import attend, attend_packed, check, pack, simulate
from warmtalk.kernels.attention.norm_rope import NormRope

__all__ = ["NormRope", "attend", "attend_packed", "check", "pack", "simulate"]
