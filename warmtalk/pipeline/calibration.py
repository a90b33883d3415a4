"""Running the 16-bit model on a sample, to see what 8 bits would cost each layer on its real activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from warmtalk.backends.attention import ATTENTIONS, AttentionKernel
from warmtalk.backends.dit import Dit
from warmtalk.backends.fp8 import LINEARS, plain_fp8_gemm
from warmtalk.backends.probe import Probe
from warmtalk.backends.tensorrt import quantisation
from warmtalk.config.schedule import noise_levels
from warmtalk.config.settings import PRESETS, ResolvedSettings
from warmtalk.config.windows import plan_windows
from warmtalk.kernels.fused.rows import plain_quantise
from warmtalk.model.block import Attend
from warmtalk.model.layers import relative_error
from warmtalk.model.stem import grid_rope
from warmtalk.pipeline.conditioning import MASK_CHANNELS, Conditioning
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.pipeline.inputs import Inputs
from warmtalk.pipeline.sampler import denoise, guidance_branches

SAMPLED_TOKENS = 512  # errors are measured on about this many of a layer's tokens, and ranges on all
KEPT_TOKENS = 32  # of each forward, until a layer's range is known and a static scale can be tried on them
PROBE_LEVEL = 5 / 6  # the standard preset's third step, where the latent is part picture and part noise


@dataclass(frozen=True)
class Measurements:
    """Each figure is the largest over all the forwards."""

    timesteps: list[float]
    ranges: dict[str, float]  # of each linear's input
    linear_errors: dict[str, float]  # of its output in FP8
    attention_errors: dict[str, float]  # of each block's self-attention in 8 bits
    static_scales: dict[str, float]  # for each linear's input, where one scale must serve every token
    static_errors: dict[str, float]  # of its output under that scale


@torch.no_grad()
def calibrate(
    pipeline: DevicePipeline, inputs: Inputs, on_forward: Callable[[int, int], None]
) -> tuple[Measurements, Probe]:
    """Denoise the first window of `inputs` under every preset, on the `reference` backend."""
    recipes = _covering_presets(inputs.settings)
    fullest = max(recipes, key=lambda recipe: len(guidance_branches(recipe)))
    watcher = _Watcher(pipeline.dit)
    dit, device = watcher.dit, pipeline.device
    conditioning = Conditioning(replace(inputs, settings=fullest), pipeline.encoders, dit, pipeline.encode, device)
    condition, passes = conditioning.window(plan_windows(inputs.frames, fullest)[0])
    prefix = condition[MASK_CHANNELS:, :1]
    noise = torch.randn(len(prefix), *condition.shape[1:], generator=torch.Generator().manual_seed(0)).to(device)
    rope = grid_rope(noise.shape, device)
    timesteps: list[float] = []
    forwards = sum(recipe.steps * len(guidance_branches(recipe)) for recipe in recipes)

    def predict(recipe: ResolvedSettings, latent: Tensor, step: int) -> list[Tensor]:
        timestep = 1000 * noise_levels(recipe.schedule, recipe.steps, recipe.shift)[step]
        velocities = []
        for contexts in passes[: len(guidance_branches(recipe))]:
            velocities.append(dit.velocity(latent, condition, dit.stem.embed_time(timestep), rope, contexts))
            timesteps.append(timestep)
            on_forward(len(timesteps), forwards)
        return velocities

    for recipe in recipes:
        clean = denoise(noise, prefix, partial(predict, recipe), recipe)
    measurements = Measurements(sorted(set(timesteps)), *watcher.finish())

    latent = torch.cat([prefix, clean.lerp(noise, PROBE_LEVEL)[:, 1:]], dim=1)
    text = pipeline.encoders.text(fullest.prompt)
    image = pipeline.encoders.image(conditioning.first_picture[:, 0])
    speech = conditioning.audio_features[0][: fullest.window + 2]
    return measurements, Probe(latent, condition, torch.tensor(1000 * PROBE_LEVEL), text, image, speech)


def _covering_presets(settings: ResolvedSettings) -> list[ResolvedSettings]:
    """Of the presets that share timesteps, the one with the most passes covers the others."""
    by_guidance = sorted(PRESETS.values(), key=lambda preset: preset["audio_guidance"])
    kept = {(preset["schedule"], preset["steps"], preset["shift"]): preset for preset in by_guidance}
    return [replace(settings, **preset) for preset in kept.values()]


class _Watcher:
    """Measures every layer that has an 8-bit form, each time that `self.dit` runs it."""

    def __init__(self, dit: Dit) -> None:
        self._ranges: dict[str, Tensor] = {}
        self._linear_errors: dict[str, Tensor] = {}
        self._attention_errors: dict[str, Tensor] = {}
        self._kept: dict[str, tuple[nn.Linear, list[Tensor]]] = {}
        self._hooks = [
            block.get_submodule(name).register_forward_hook(partial(self._linear, f"blocks.{index}.{name}"))
            for index, block in enumerate(dit.blocks)
            for name in LINEARS
        ]
        attentions = [
            AttentionKernel(kernel.name, partial(self._attention, str(index), kernel))
            for index, kernel in enumerate(dit.attentions)
        ]
        self.dit = replace(dit, attentions=attentions)

    def finish(self) -> list[dict[str, float]]:
        for hook in self._hooks:
            hook.remove()
        tables = self._ranges, self._linear_errors, self._attention_errors
        scales = {name: quantisation.input_scale(name, largest) for name, largest in self._ranges.items()}
        errors = {name: _static_error(*self._kept[name], scale) for name, scale in scales.items()}
        return [*({name: value.item() for name, value in table.items()} for table in tables), scales, errors]

    def _linear(self, name: str, linear: nn.Linear, arguments: tuple[Tensor], output: Tensor) -> None:
        (x,) = arguments
        rounded = plain_fp8_gemm(plain_quantise(_sampled(x)), plain_quantise(linear.weight), linear.bias)
        _keep_largest(self._ranges, name, torch.linalg.vector_norm(x, torch.inf))
        _keep_largest(self._linear_errors, name, relative_error(rounded, _sampled(output)))
        self._kept.setdefault(name, (linear, []))[1].append(_sampled(x, KEPT_TOKENS).to("cpu", copy=True))

    def _attention(self, name: str, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = attend(q, k, v)
        for kernel in ATTENTIONS.values():
            if kernel.bits == 8:
                error = relative_error(kernel.simulate(_sampled(q), k, v), _sampled(output))
                _keep_largest(self._attention_errors, name, error)
        return output


def _static_error(linear: nn.Linear, inputs: list[Tensor], scale: float) -> float:
    weight, errors = quantisation.quantise_weight(linear.weight), []
    for x in (each.to(linear.weight.device) for each in inputs):
        errors.append(
            relative_error(plain_fp8_gemm(quantisation.quantise_input(x, scale), weight, linear.bias), linear(x))
        )
    return torch.stack(errors).max().item()


def _sampled(x: Tensor, count: int = SAMPLED_TOKENS) -> Tensor:
    return x[:: len(x) // count | 1]  # an odd stride, which does not fall on the same few columns of each row


def _keep_largest(table: dict[str, Tensor], name: str, value: Tensor) -> None:
    table[name] = torch.maximum(table.get(name, value), value)
