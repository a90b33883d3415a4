"""An earlier name of `warmtalk.load`."""

from __future__ import annotations

from collections.abc import Callable

import warmtalk


def load(profile: warmtalk.Profile, on_block: Callable[[int, int], None] | None = None) -> warmtalk.Pipeline:
    return warmtalk.load(profile, on_block=on_block)
