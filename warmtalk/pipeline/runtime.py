"""What a profile comes to on this machine: device, backend, attention and weights. A fallback is announced."""

import logging
from dataclasses import replace
from typing import cast

import torch

from warmtalk.backends.attention import attention_named, fastest_attention
from warmtalk.backends.build import OnBlock, fp8_dit, reference_dit
from warmtalk.backends.dit import Dit
from warmtalk.config.profile import FIRST_WITH_FP8, AttentionName, Profile
from warmtalk.errors import UnavailableError
from warmtalk.kernels.fused import ops
from warmtalk.weights import layout
from warmtalk.weights.checkpoint import Checkpoint, open_checkpoint
from warmtalk.weights.lora import open_lora
from warmtalk.weights.prepared import Prepared
from warmtalk.weights.stand_in import StandIn
from warmtalk.weights.tensors import Weights, WeightsFolder

log = logging.getLogger(__name__)


def choose_device(profile: Profile) -> torch.device:
    if not torch.cuda.is_available():
        if profile.stand_in:
            raise UnavailableError(
                "Full-size stand-in weights need a CUDA GPU, and there is none; --tiny runs anywhere."
            )
        if profile.cuda_graphs:
            raise UnavailableError("cuda_graphs needs a CUDA GPU, and there is none.")
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    if profile.gpu_memory_gb:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(profile.gpu_memory_gb * 1e9 / total, 1.0), device)
    return device


def select_runtime(profile: Profile, device: torch.device) -> Profile:
    """The profile as it will run here, with no `auto` left. What was asked for by name runs, or is an error."""
    on_gpu = device.type == "cuda"
    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= FIRST_WITH_FP8
    lack = f"{torch.cuda.get_device_name(device)} has no FP8" if on_gpu else "there is no CUDA GPU"
    backend, compiled = profile.backend, profile.compile and on_gpu
    if backend == "auto":
        backend = "fp8" if has_fp8 else "reference"
        if not has_fp8:
            log.warning("Running the reference backend on the %s, because %s.", "GPU" if on_gpu else "CPU", lack)
    elif backend == "fp8" and not has_fp8:
        if on_gpu or not profile.tiny:
            raise UnavailableError(f"The fp8 backend cannot run, because {lack}; --backend reference can.")
        log.warning("The fp8 backend's arithmetic is emulated on the CPU, because %s.", lack)
    elif backend == "tensorrt" and not has_fp8:
        raise UnavailableError(f"The tensorrt backend cannot run, because {lack}; --backend reference can.")
    if compiled and backend != "reference":
        config = layout.layout("tiny" if profile.tiny else "published")[layout.DIT_CONFIG]["content"]
        try:
            ops.check(device, config["dim"], config["ffn_dim"])
        except UnavailableError as reason:
            log.warning("%s Falling back to plain PyTorch in place of our kernels, which is slower.", reason)
            compiled = False
    attention = profile.attention
    if attention == "auto":
        attention = cast(AttentionName, fastest_attention(device, eight_bit=compiled and backend != "reference").name)
    attention_named(attention, device)
    return replace(profile, backend=backend, attention=attention, compile=compiled)


def open_weights(profile: Profile, device: torch.device) -> Weights:
    if profile.weights is None and (profile.tiny or profile.stand_in):
        return StandIn("tiny" if profile.tiny else "published", device)
    return WeightsFolder(profile.weights_folder)


def open_profile_checkpoint(weights: Weights, profile: Profile, speakers: int = 1) -> Checkpoint:
    loras = [(weights.tensors(layout.LORA), profile.lora_scale)] if profile.lora_scale else []
    loras += [open_lora(path, strength) for path, strength in profile.extra_loras]
    return open_checkpoint(weights, loras, layout.SINGLE_ADAPTER if speakers == 1 else layout.MULTI_ADAPTER)


def load_dit(
    profile: Profile, source: Checkpoint | Prepared, device: torch.device, on_block: OnBlock | None = None
) -> Dit:
    """The DiT of a settled profile."""
    attention = attention_named(profile.attention, device)
    if profile.backend == "fp8":
        return fp8_dit(source, device, attention, ops.COMPILED if profile.compile else ops.PLAIN, on_block)
    assert isinstance(source, Checkpoint)
    return reference_dit(source, device, compute_dtype(device, torch.bfloat16), attention, on_block)


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """16 bits on a GPU, as the model was published to run; 32 on a CPU, where 16 would gain nothing."""
    return torch.float32 if device.type == "cpu" else dtype
