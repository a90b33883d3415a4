"""Flow-matching steps, and the guidance that steers them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from warmtalk.config.schedule import noise_levels
from warmtalk.config.settings import DEFAULT_NEGATIVE_PROMPT, ResolvedSettings

APG_MOMENTUM = -0.75
APG_NORM_THRESHOLD = 55.0


def guidance_branches(settings: ResolvedSettings) -> list[tuple[str, bool, float]]:
    """The forwards of one step, as (prompt, with audio, weight). Each weight is on the change from the pass before."""
    text, audio = settings.text_guidance - 1, settings.audio_guidance - 1
    passes = [(settings.prompt, True, 0.0)]
    if text:
        negative = DEFAULT_NEGATIVE_PROMPT if settings.negative_prompt is None else settings.negative_prompt
        passes.append((negative, True, text))
    if audio:
        passes.append((passes[-1][0], False, audio))
    return passes


def denoise(
    latent: Tensor, prefix: Tensor, predict: Callable[[Tensor, int], Sequence[Tensor]], settings: ResolvedSettings
) -> Tensor:
    """Take noise to a clean latent that starts with `prefix`. `predict(latent, step)` gives each pass's velocity."""
    weights = [weight for _, _, weight in guidance_branches(settings)[1:]]
    momentum = APG_MOMENTUM if settings.apg_momentum is None else settings.apg_momentum
    threshold = APG_NORM_THRESHOLD if settings.apg_norm_threshold is None else settings.apg_norm_threshold
    running = [torch.zeros_like(latent) for _ in weights]
    sigmas = noise_levels(settings.schedule, settings.steps, settings.shift)
    for step, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
        latent = _starting_with(prefix, latent)
        passes = predict(latent, step)
        velocity = passes[0]
        for term, (more, less) in enumerate(pairwise(passes)):
            push = more - less
            if settings.apg:
                running[term] = push + momentum * running[term]
                push = _projected(running[term], passes[0], threshold)
            velocity = velocity + weights[term] * push
        latent = latent - (sigma - next_sigma) * velocity
    return _starting_with(prefix, latent)


def _starting_with(prefix: Tensor, latent: Tensor) -> Tensor:
    return torch.cat([prefix, latent[:, prefix.shape[1] :]], dim=1)


def _projected(push: Tensor, velocity: Tensor, threshold: float) -> Tensor:
    """Adaptive projected guidance: `push`, cut to a length, without its part along the velocity."""
    if threshold > 0:
        push = push * (threshold / push.norm()).clamp_max(1)
    along = velocity / velocity.norm()
    return push - (push * along).sum() * along
