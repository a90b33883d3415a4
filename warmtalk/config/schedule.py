"""The noise level of each step. It needs no torch, so that a request can be checked against it."""

from warmtalk.config.settings import Schedule


def noise_levels(schedule: Schedule, steps: int, shift: float, keep_motion: float = 0) -> list[float]:
    """σ before each step, and the final 0. A timestep is 1000 σ. `keep_motion` skips that share of the way."""
    if schedule == "distilled":  # even steps, as the LoRA was trained on
        u = [1 - step / steps for step in range(steps)]
    else:  # upstream's ends on a step from 0.001 to 0, which changes next to nothing; "trimmed" stops short of it
        gaps = steps if schedule == "trimmed" else max(steps - 1, 1)
        u = [1 - 0.999 * step / gaps for step in range(steps)]
    u = [x * (1 - keep_motion) for x in u]
    return [shift * x / (1 + (shift - 1) * x) for x in u] + [0.0]
