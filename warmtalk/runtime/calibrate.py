"""Running the 16-bit model on a sample, to see what 8 bits would cost each layer on its real activations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from warmtalk.backends.attention import ATTENTIONS, AttentionKernel
from warmtalk.backends.dit import Dit
from warmtalk.backends.probe import Probe
from warmtalk.backends.tensorrt import quantisation
from warmtalk.config.engine_spec import timesteps
from warmtalk.config.models import ModelSpec
from warmtalk.config.precision import LINEARS
from warmtalk.config.settings import PRESETS
from warmtalk.kernels.formats import FP8, plain_quantise, plain_quantise_by
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.kernels.gemm.plain import emulated_linear, output_scale_terms
from warmtalk.model.block import Attend
from warmtalk.model.layers import HEAD_WIDTH, relative_error
from warmtalk.pipeline.conditioning import Conditioning
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.request.inputs import Inputs
from warmtalk.weights.offload import streamed

SAMPLED_TOKENS = 512  # a linear's error is measured on about this many of its tokens, and its range on all
SAMPLED_QUERIES = 256
KEPT_TOKENS = 32  # of each forward, until a layer's range is known and a static scale can be tried on them
PROBE_TIMESTEP = 800  # about here, the latent is part picture and part noise


@dataclass(frozen=True)
class Measurements:
    """Each figure is the largest over all the forwards."""

    timesteps: list[float]
    ranges: dict[str, float]  # of each linear's input
    linear_errors: dict[str, float]  # of its output in FP8
    attention_errors: dict[str, float]  # of the worst head of each block's self-attention in 8 bits
    static_scales: dict[str, float]  # for each linear's input, where one scale must serve every token
    static_errors: dict[str, float]  # of its output under that scale
    per_matrix_errors: dict[str, float]  # the same, if the weight too has a single scale


class Calibration(NamedTuple):
    measurements: Measurements
    frames: np.ndarray  # the 16-bit model's window
    probe: Probe
    answer: Tensor  # its velocity for the probe


@torch.no_grad()
def calibrate(pipeline: DevicePipeline, inputs: Inputs, on_progress: Callable[[int, int], None]) -> Calibration:
    """Make the first window of `inputs` on the `reference` backend, and measure its forward passes.

    What the other presets add is covered by one pass each, on that window with noise mixed back in.
    """
    settings, observer = inputs.settings, Observer(pipeline.dit)
    own = timesteps(settings.schedule, settings.steps, settings.shift)
    further = _further_passes(own, inputs.model)
    total = len(own) + len(further)
    try:
        window = next(
            replace(pipeline, dit=observer.dit).windows(
                inputs, on_progress=lambda at: on_progress(int(at.fraction * at.windows * len(own)), total)
            )
        )
        clean_probe = _probe_of(pipeline, inputs, window.latent.to(pipeline.device))
        clean = clean_probe.latent
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(1)).to(clean.device)
        for done, (timestep, with_audio) in enumerate(further, len(own) + 1):
            latent = torch.cat([clean[:, :1], clean.lerp(noise, timestep / 1000)[:, 1:]], dim=1)
            speech = clean_probe.speech if with_audio else torch.zeros_like(clean_probe.speech)
            probe = replace(clean_probe, latent=latent, timestep=torch.tensor(timestep), speech=speech)
            velocity, _ = probe.run(observer.dit)
            on_progress(done, total)
    finally:
        observer.detach()
    covered = sorted({*own, *(timestep for timestep, _ in further)})
    return Calibration(observer.measurements(covered), window.frames, probe, velocity)


def _further_passes(covered: list[float], model: ModelSpec) -> list[tuple[float, bool]]:
    """Each as (timestep, with audio). The last is the one that the proof repeats."""
    every, guided = set[float](), set[float]()
    for preset in map(PRESETS.__getitem__, model.presets):
        steps = timesteps(preset["schedule"], preset["steps"], preset["shift"])
        every.update(steps)
        guided.update(steps if preset["audio_guidance"] != 1 else ())
    probe = min(every, key=lambda timestep: abs(timestep - PROBE_TIMESTEP))
    without_audio = [(timestep, False) for timestep in sorted({min(guided), max(guided)})] if guided else []
    return [*without_audio, *((timestep, True) for timestep in sorted(every - {*covered, probe})), (probe, True)]


def _probe_of(pipeline: DevicePipeline, inputs: Inputs, latent: Tensor) -> Probe:
    settings, encoders = inputs.settings, pipeline.encoders
    conditioning = Conditioning(inputs, encoders, pipeline.dit, pipeline.encode, pipeline.device)
    condition, _ = conditioning.window(window_spec := next(inputs.window_specs()))
    text, image = encoders.text(settings.prompt), encoders.image(conditioning.first_picture[:, 0])
    (speech,), start = conditioning.audio_features(window_spec)
    return Probe(latent, condition, torch.tensor(0.0), text, image, speech[start : start + settings.window + 2])


def attention_error(simulate: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The relative error of the worst head, against attention in fp32.

    V's mean is removed first. Any weights at all reproduce it, so it would hide an attention that ignored its scores.
    """
    q, k, v = q.float(), k.float(), v.float()
    v = v - v.mean(0)
    by_head = zip(*(x.unbind(1) for x in (q / math.sqrt(HEAD_WIDTH), k, v)), strict=True)
    exact = torch.stack([(head_q @ head_k.T).softmax(-1) @ head_v for head_q, head_k, head_v in by_head], dim=1)
    norm = partial(torch.linalg.vector_norm, dim=(0, 2))
    return (norm(simulate(q, k, v).float() - exact) / norm(exact).clamp_min(1e-30)).max()


class Observer:
    """Measures every layer that has an 8-bit form, each time that `self.dit` runs it."""

    def __init__(self, dit: Dit) -> None:
        self._ranges: dict[str, Tensor] = {}
        self._linear_errors: dict[str, Tensor] = {}
        self._attention_errors: dict[str, Tensor] = {}
        self._kept: dict[str, tuple[nn.Linear, list[Tensor]]] = {}
        self._hooks = [
            block.get_submodule(name).register_forward_hook(partial(self._on_linear, f"blocks.{index}.{name}"))
            for index, block in enumerate(dit.blocks)
            for name in LINEARS
        ]
        attentions = [
            AttentionKernel(kernel.name, partial(self._on_attention, str(index), kernel))
            for index, kernel in enumerate(dit.attentions)
        ]
        self.dit = replace(dit, attentions=attentions)

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def measurements(self, covered: list[float]) -> Measurements:
        """Only after `detach`."""
        ranges, linear_errors, attention_errors = (
            {name: value.item() for name, value in table.items()}
            for table in (self._ranges, self._linear_errors, self._attention_errors)
        )
        scales = {name: quantisation.input_scale(name, largest) for name, largest in self._ranges.items()}
        per_channel, per_matrix = {}, {}
        with streamed([linear for linear, _ in self._kept.values()], self.dit.device) as linears:
            for (name, (_, inputs)), linear in zip(self._kept.items(), linears, strict=True):
                per_channel[name] = _static_error(linear, inputs, scales[name], per_channel=True)
                per_matrix[name] = _static_error(linear, inputs, scales[name], per_channel=False)
        return Measurements(covered, ranges, linear_errors, attention_errors, scales, per_channel, per_matrix)

    def _on_linear(self, name: str, linear: nn.Linear, arguments: tuple[Tensor], output: Tensor) -> None:
        (x,) = arguments
        sample, weight = _sampled(x), plain_quantise(linear.weight, FP8)
        if name.endswith("ffn.0"):  # its epilogue quantises the next layer's input by a bound, which may be loose
            slope, offset = output_scale_terms(weight, linear.bias)
            self._gelu_scale = slope * row_norms(sample) + offset
        quantised = (
            plain_quantise_by(sample, self._gelu_scale) if name.endswith("ffn.2") else plain_quantise(sample, FP8)
        )
        rounded = emulated_linear(quantised, weight, linear.bias)
        _keep_largest(self._ranges, name, torch.linalg.vector_norm(x, torch.inf))
        _keep_largest(self._linear_errors, name, relative_error(rounded, _sampled(output)))
        self._kept.setdefault(name, (linear, []))[1].append(_sampled(x, KEPT_TOKENS).to("cpu", copy=True))

    def _on_attention(self, name: str, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        for simulate in {kernel.simulate for kernel in ATTENTIONS.values() if kernel.bits == 8}:
            error = attention_error(simulate, _sampled(q, SAMPLED_QUERIES), k, v)
            _keep_largest(self._attention_errors, name, error)
        return attend(q, k, v)


def _static_error(linear: nn.Linear, inputs: list[Tensor], scale: float, per_channel: bool) -> float:
    """The largest over the forwards, which share one product."""
    x, lengths = torch.cat(inputs).to(linear.weight.device), [len(each) for each in inputs]
    weight = quantisation.quantise_weight(linear.weight, per_channel)
    rounded = emulated_linear(quantisation.quantise_input(x, scale), weight, linear.bias)
    return torch.stack(list(map(relative_error, rounded.split(lengths), linear(x).split(lengths)))).max().item()


def _sampled(x: Tensor, count: int = SAMPLED_TOKENS) -> Tensor:
    return x[:: len(x) // count | 1]  # an odd stride, which does not fall on the same few columns of each row


def _keep_largest(table: dict[str, Tensor], name: str, value: Tensor) -> None:
    table[name] = torch.maximum(table.get(name, value), value)
