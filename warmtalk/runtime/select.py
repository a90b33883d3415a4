"""What a profile comes to on this machine. `select_runtime` alone decides it, and announces every fallback."""

import logging
from functools import cache
from typing import Any

import torch

from warmtalk.backends.attention import attention_named
from warmtalk.config.profile import Profile
from warmtalk.config.residency import CUDA_CONTEXT
from warmtalk.errors import UnavailableError
from warmtalk.kernels import ops
from warmtalk.pipeline.runtime import Runtime
from warmtalk.system.machine import FIRST_WITH_FP8, GB, HOPPER
from warmtalk.weights import layout
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import (
    Capabilities,
    Variant,
    allowed_variants,
    engines_won,
    failed_result,
    vae_rejection,
)

log = logging.getLogger(__name__)


def select_runtime(profile: Profile, device: torch.device, artifacts: Artifacts | None = None) -> Runtime:
    """The fastest variant that the profile allows, that the restore did not reject, and whose kernels work here.

    What was asked for by name runs, or is an `UnavailableError`.
    """
    artifacts, on_gpu = artifacts or Artifacts(), device.type == "cuda"
    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= FIRST_WITH_FP8
    lack = f"{torch.cuda.get_device_name(device)} has no FP8" if on_gpu else "there is no CUDA GPU"
    may_emulate = profile.backend == "fp8" and profile.tiny and not on_gpu
    if profile.backend in ("fp8", "tensorrt") and not (has_fp8 or may_emulate):
        raise UnavailableError(f"The {profile.backend} backend cannot run, because {lack}; --backend reference can.")
    if profile.backend == "tensorrt" and not artifacts.engines:
        raise UnavailableError(
            "The tensorrt backend needs engines, which `warmtalk restore --backend tensorrt` builds."
        )

    if profile.backend == "reference" and not artifacts.has_checkpoint:
        raise UnavailableError(
            "The reference backend needs the 16-bit model, which `warmtalk restore --backend reference` fetches."
        )

    is_hopper = on_gpu and torch.cuda.get_device_capability(device) == HOPPER
    capabilities = Capabilities(on_gpu, has_fp8, is_hopper, artifacts.has_checkpoint, artifacts.engines is not None)
    variant = _first_working(allowed_variants(profile, capabilities, artifacts.results), profile, device, artifacts)
    if variant.backend == "fp8" and not has_fp8:
        log.warning("The fp8 backend's arithmetic is emulated on the CPU, because %s.", lack)
    elif profile.backend == "auto" and not has_fp8:
        log.warning("Running the reference backend on the %s, because %s.", "GPU" if on_gpu else "CPU", lack)
    elif variant.compile and profile.attention == "auto" and not is_hopper:
        log.warning("Running the %s attention, because ours needs an H100 or H200.", variant.attention)
    prefers_engines = engines_won(artifacts.results, variant) or not artifacts.engines_fingerprint
    if profile.backend == "auto" and variant.backend == "fp8" and artifacts.engines and prefers_engines:
        variant = variant.on("tensorrt")
    if variant.compile and (result := vae_rejection(artifacts.results)):
        log.warning("Running the plain VAE, which is slower. The restore rejected the fast one: %s", result.reason)
    return Runtime.of(variant, artifacts)


def _first_working(variants: list[Variant], profile: Profile, device: torch.device, artifacts: Artifacts) -> Variant:
    @cache  # many variants share the fused kernels, or an attention
    def fault(variant: Variant) -> str | None:
        try:
            check_kernels(variant, profile, device)
        except UnavailableError as reason:
            return str(reason)
        return None

    problems: list[str] = []
    for variant in variants:
        result, attention_only = (
            failed_result(artifacts.results, variant),
            Variant("reference", variant.attention, False),
        )
        if result and result.outcome == "rejected":  # one that was only unavailable may have been installed since
            problems.append(f"The restore rejected {variant} on this machine: {result.reason}")
        elif problem := fault(variant._replace(attention="sdpa")) or fault(attention_only):
            problems.append(problem)
        else:
            for problem in dict.fromkeys(problems):
                log.warning("%s Falling back to %s, which is slower.", problem, variant)
            return variant
    raise UnavailableError(problems[0])


def check_kernels(variant: Variant, profile: Profile, device: torch.device) -> None:
    """Compile the DiT's kernels and compare each with a known answer. Raises `UnavailableError` with the reason."""
    if variant.backend != "reference":
        ops.check_gemm(device)
    if variant.compile:
        config = dit_config(profile)
        ops.check(device, config["dim"], config["ffn_dim"])
    attention_named(variant.attention, device)


def dit_config(profile: Profile) -> dict[str, Any]:
    return layout.layout(profile.layout_name)[layout.DIT_CONFIG]["content"]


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
        for_tensors = profile.gpu_memory_gb * GB - (0 if profile.tiny else CUDA_CONTEXT)
        torch.cuda.set_per_process_memory_fraction(min(for_tensors / total, 1.0), device)
    return device


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """16 bits on a GPU, as the model was published to run; 32 on a CPU, where 16 would gain nothing."""
    return torch.float32 if device.type == "cpu" else dtype
