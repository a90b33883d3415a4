"""Flow-matching steps, and the classifier-free guidance that steers them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from warmtalk.config.schedule import noise_levels
from warmtalk.config.settings import APG_MOMENTUM, APG_NORM_THRESHOLD, DEFAULT_NEGATIVE_PROMPT, ResolvedSettings


class Noise:
    """Normal noise, drawn on the CPU so that a seed means the same on every machine."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self._device = torch.Generator().manual_seed(seed), device
        self._prefetched: Tensor | None = None

    def draw(self, shape: Sequence[int]) -> Tensor:
        drawn, self._prefetched = self._prefetched, None
        if drawn is None:
            drawn = torch.randn(shape, generator=self.generator, pin_memory=self._device.type == "cuda")
        assert drawn.shape == shape
        return drawn.to(self._device, non_blocking=True)

    def prefetch(self, shape: Sequence[int]) -> None:
        """Make the next draw while the GPU is busy. It takes the CPU some milliseconds."""
        self._prefetched = self.draw(shape)


class GuidanceBranch(NamedTuple):
    """One forward pass of a step. Each branch drops a condition that the one before it had."""

    prompt: str
    with_audio: bool
    weight: float  # on the difference from the branch before


def guidance_branches(settings: ResolvedSettings, prompt: str = "") -> list[GuidanceBranch]:
    """A guidance scale of 1 has no effect, and so gets no branch. `prompt` is a window's own, if it has one."""
    branches = [GuidanceBranch(prompt or settings.prompt, True, 0.0)]
    if settings.text_guidance != 1:
        negative = DEFAULT_NEGATIVE_PROMPT if settings.negative_prompt is None else settings.negative_prompt
        branches.append(GuidanceBranch(negative, True, settings.text_guidance - 1))
    if settings.audio_guidance != 1:
        branches.append(GuidanceBranch(branches[-1].prompt, False, settings.audio_guidance - 1))
    return branches


def denoise(
    noise: Callable[[], Tensor],
    prefix: Tensor,
    predict: Callable[[Tensor, int], Sequence[Tensor]],
    settings: ResolvedSettings,
    renoise: bool = False,
    source: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Take noise to a clean latent that starts with `prefix`. `predict(latent, step)` gives each branch's velocity.

    With a `source` latent, it starts from that, noised to the first step's level (SDEdit). Outside a `mask`, it
    is pinned to the source, noised to each step's level (inpainting).
    """
    weights = [branch.weight for branch in guidance_branches(settings)[1:]]
    momentum = APG_MOMENTUM if settings.apg_momentum is None else settings.apg_momentum
    threshold = APG_NORM_THRESHOLD if settings.apg_norm_threshold is None else settings.apg_norm_threshold
    sigmas = noise_levels(settings.schedule, settings.steps, settings.shift, settings.keep_motion)
    first_noise = noise()
    latent = first_noise if source is None else source.lerp(first_noise, sigmas[0])
    if source is not None and mask is not None:
        prefix = torch.where(mask[: prefix.shape[1]], prefix, source[:, : prefix.shape[1]])
    running = [torch.zeros_like(latent) for _ in weights]
    for step, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
        latent = _with_prefix(latent, prefix)
        velocities = predict(latent, step)
        velocity = velocities[0]
        for term, (conditional, unconditional) in enumerate(pairwise(velocities)):
            guidance = conditional - unconditional
            if settings.apg:
                running[term] = guidance + momentum * running[term]
                guidance = _project_guidance(running[term], velocities[0], threshold)
            velocity = velocity + weights[term] * guidance
        if renoise:  # the last draw is multiplied by zero, but moves the generator on as upstream's does
            latent = (1 - next_sigma) * (latent - sigma * velocity) + next_sigma * noise()
        else:
            latent = latent - (sigma - next_sigma) * velocity
        if source is not None and mask is not None:
            latent = torch.where(mask, latent, source.lerp(first_noise, next_sigma))
    return _with_prefix(latent, prefix)


def _with_prefix(latent: Tensor, prefix: Tensor) -> Tensor:
    return torch.cat([prefix, latent[:, prefix.shape[1] :]], dim=1)


def _project_guidance(guidance: Tensor, velocity: Tensor, threshold: float) -> Tensor:
    """Adaptive projected guidance (APG): clip its norm, and remove its component along the velocity."""
    if threshold > 0:
        guidance = guidance * (threshold / guidance.norm()).clamp_max(1)
    direction = velocity / velocity.norm()
    return guidance - (guidance * direction).sum() * direction
