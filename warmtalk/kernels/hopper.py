"""`warmtalk.kernels.attention.hopper`, under the names that the first release documented."""

from warmtalk.kernels.attention.hopper import attend, attend_packed, check, pack, simulate
from warmtalk.kernels.attention.norm_rope import NormRope as Turn

__all__ = ["Turn", "attend", "attend_packed", "check", "pack", "simulate"]
