"""What runs: the order in which variants are preferred, and the `Runtime` of the best one that works here.

Every fallback is announced, and what was asked for by name runs or is an `UnavailableError`. A restore's check follows
the same order, so this module imports no torch: whatever needs the device is asked of a `DeviceChecks`.
"""

import logging
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from warmtalk.config.attention import ATTENTION_SPECS, PORTABLE_ATTENTION, AttentionName, attentions_from
from warmtalk.config.precision import PrecisionPlan
from warmtalk.config.profile import BackendName, Profile
from warmtalk.config.residency import MemoryBudget, memory_budget
from warmtalk.config.runtime import ENGINE_FALLBACK, KernelSet, Runtime, Variant
from warmtalk.errors import UnavailableError
from warmtalk.system.machine import FIRST_WITH_FP8, HOPPER
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import (
    Candidate,
    Results,
    Timing,
    engines_won,
    failed_result,
    seconds_if_passed,
    vae_candidate,
    vae_rejection,
)

if TYPE_CHECKING:
    from warmtalk.runtime.device import DeviceChecks

log = logging.getLogger(__name__)

# In the order in which `auto` prefers them, each with the first compute capability that runs it.
EIGHT_BIT_BACKENDS: dict[BackendName, tuple[int, int]] = {"fp8": FIRST_WITH_FP8}


class Capabilities(NamedTuple):
    """What the machine and the workspace have."""

    gpu: bool
    eight_bit_backends: tuple[BackendName, ...]  # those that the GPU has hardware for
    hopper: bool
    checkpoint: bool  # the 16-bit model's files
    engines: bool

    @classmethod
    def of(cls, compute_capability: tuple[int, ...] | None, artifacts: Artifacts) -> "Capabilities":
        """None is a CPU. Where nvidia-smi does not say, it is empty, and the proof finds out what works."""
        gpu = HOPPER if compute_capability == () else compute_capability
        backends = tuple(name for name, first in EIGHT_BIT_BACKENDS.items() if gpu and gpu >= first)
        return cls(gpu is not None, backends, gpu == HOPPER, artifacts.has_checkpoint, artifacts.engines is not None)


def allowed_variants(profile: Profile, capabilities: Capabilities, results: Results) -> list[Variant]:
    """The expected winner first. Under `auto` the engines are not listed: they take over if they are faster."""
    backends: list[BackendName] = [profile.backend]
    if profile.backend == "auto":
        must_emulate = profile.tiny and not capabilities.gpu and not capabilities.checkpoint
        backends = [*(EIGHT_BIT_BACKENDS if must_emulate else capabilities.eight_bit_backends), "reference"]
    attentions = _ranked_attentions(profile, capabilities, results)
    may_compile = profile.compile and capabilities.gpu
    # 8-bit attention is chosen unasked only together with our other kernels, or on a GPU that is too old for them.
    too_old_for_kernels = may_compile and profile.backend == "auto" and not capabilities.eight_bit_backends
    return [
        Variant(backend, attention, compiled)
        for backend in backends
        for compiled in ((True, False) if may_compile and backend != "reference" else (False,))
        for attention in attentions
        if compiled or too_old_for_kernels or profile.attention != "auto" or ATTENTION_SPECS[attention].bits == 16
    ]


def _ranked_attentions(profile: Profile, capabilities: Capabilities, results: Results) -> list[AttentionName]:
    """Ours, and then the others by their timings. Until they are timed, the others are PyTorch's own."""
    if profile.attention != "auto":
        return [profile.attention]
    if not capabilities.gpu:
        return [PORTABLE_ATTENTION]
    ours = attentions_from("ours") if capabilities.hopper else []
    seconds = {name: each for name in ATTENTION_SPECS if (each := seconds_if_passed(results, Timing(name)))}
    untimed = [name for name in attentions_from("torch") if str(Timing(name)) not in results]
    ranked = dict.fromkeys([*ours, *sorted(seconds, key=seconds.__getitem__), *untimed, PORTABLE_ATTENTION])
    return [name for name in ranked if ATTENTION_SPECS[name].recordable or not profile.cuda_graphs]


def best_variant(profile: Profile, capabilities: Capabilities, results: Results) -> Variant | None:
    """The first that has not failed. It may be untried."""
    allowed = allowed_variants(profile, capabilities, results)
    variant = next((each for each in allowed if not failed_result(results, each)), None)
    if variant and profile.backend == "auto" and capabilities.engines and engines_won(results, variant):
        return variant.with_engines()
    return variant


def next_candidate(profile: Profile, capabilities: Capabilities, results: Results) -> Candidate | None:
    """What a restore has to try next for this profile, or None once the best variant has passed or none is left."""
    best = best_variant(profile, capabilities, results)
    if best is None:
        return None
    wanted: list[Candidate] = [vae_candidate(profile)] if best.compile else []
    if capabilities.gpu and profile.attention == "auto" and best.attention not in attentions_from("ours"):
        wanted += map(Timing, attentions_from("torch", "package"))
    wanted.append(best.without_engines())
    if capabilities.engines and best.without_engines().backend == ENGINE_FALLBACK:
        wanted.append(best.with_engines())
    if best.backend == "reference" and profile.backend == "auto" and not capabilities.gpu:
        # A restore on a CPU rehearses one on a GPU, and must still serve once the 16-bit model's files are deleted.
        wanted.append(best._replace(backend=next(iter(EIGHT_BIT_BACKENDS))))
    return next((candidate for candidate in wanted if str(candidate) not in results), None)


def select_runtime(profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Runtime:
    """The fastest that the profile allows, that the restore did not reject, and whose kernels work here."""
    runtime = runtime_for(select_variant(profile, checks, artifacts), profile, checks, artifacts)
    budget = runtime.loading_budget
    if runtime.engines and not profile.needs_engines and budget and (problem := budget.problem()):
        log.warning("Running the %s backend, because the engines need %s.", ENGINE_FALLBACK, problem)
        return runtime.without_engines()
    return runtime


def select_variant(profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Variant:
    capabilities = Capabilities.of(checks.compute_capability, artifacts)
    no_hardware = f"{checks.device_name} has no FP8" if capabilities.gpu else "there is no CUDA GPU"
    _require_backend(profile, capabilities, no_hardware)
    variant = _first_working(allowed_variants(profile, capabilities, artifacts.results), checks, artifacts.results)
    if variant.backend != "reference" and not capabilities.gpu:
        log.warning("The %s backend's arithmetic is emulated on the CPU, because %s.", variant.backend, no_hardware)
    elif profile.backend == "auto" and not capabilities.eight_bit_backends:
        where = "GPU" if capabilities.gpu else "CPU"
        log.warning("Running the reference backend on the %s, because %s.", where, no_hardware)
    elif variant.compile and profile.attention == "auto" and not capabilities.hopper:
        log.warning("Running the %s attention, because ours needs an H100 or H200.", variant.attention)
    if profile.backend == "auto" and variant.backend == ENGINE_FALLBACK and artifacts.engines:
        named_by_caller = not artifacts.engines_fingerprint
        if named_by_caller or engines_won(artifacts.results, variant):
            return variant.with_engines()
    return variant


def _require_backend(profile: Profile, capabilities: Capabilities, no_hardware: str) -> None:
    """Raises `UnavailableError` if the backend that the profile names cannot run here."""
    needed = ENGINE_FALLBACK if profile.needs_engines else profile.backend
    emulated = profile.tiny and not capabilities.gpu and not profile.needs_engines
    if needed in EIGHT_BIT_BACKENDS and needed not in capabilities.eight_bit_backends and not emulated:
        raise UnavailableError(
            f"The {profile.backend} backend cannot run, because {no_hardware}; --backend reference can."
        )
    restore = f"`warmtalk restore --backend {profile.backend}`"
    if profile.needs_engines and not capabilities.engines:
        raise UnavailableError(f"The tensorrt backend needs engines, which {restore} builds.")
    if profile.backend == "reference" and not capabilities.checkpoint:
        raise UnavailableError(f"The reference backend needs the 16-bit model, which {restore} fetches.")


def _first_working(variants: list[Variant], checks: "DeviceChecks", results: Results) -> Variant:
    @cache  # many variants share their kernels, or their attention
    def fault(variant: Variant) -> str | None:
        try:
            checks.check_variant(variant)
        except UnavailableError as reason:
            return str(reason)
        return None

    problems: list[str] = []
    for variant in variants:
        failed = failed_result(results, variant)
        kernels_only = variant._replace(attention=PORTABLE_ATTENTION)
        attention_only = Variant("reference", variant.attention, compile=False)
        if failed and failed.outcome == "rejected":  # one that was only unavailable may have been installed since
            problems.append(f"The restore rejected {variant} on this machine: {failed.reason}")
        elif problem := fault(kernels_only) or fault(attention_only):
            problems.append(problem)
        else:
            for problem in dict.fromkeys(problems):
                log.warning("%s Falling back to %s, which is slower.", problem, variant)
            return variant
    raise UnavailableError(problems[0])


def runtime_for(variant: Variant, profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Runtime:
    """Select all that goes with a variant which has passed `check_variant`."""
    free_bytes = None if profile.tiny else checks.free_bytes  # before the checks below load more of CUDA's libraries
    runtime = Runtime(variant.backend, variant.attention, plan=PrecisionPlan(attentions=artifacts.plan.attentions))
    if variant.backend != "reference":
        engines = artifacts.engines if variant.uses_engines else None
        runtime = replace(runtime, plan=artifacts.plan, prepared=artifacts.prepared, engines=engines)
    if ATTENTION_SPECS[variant.attention].bits == 8 and (runtime.plan.attentions or runtime.engines):
        runtime = replace(runtime, sixteen_bit_attention=checks.sixteen_bit_attention())
    if variant.compile:
        fast_vae, fp16 = select_vae(checks, artifacts.results)
        runtime = replace(runtime, kernels=select_kernels(variant, checks), fast_vae=fast_vae, fp16_vae_encoder=fp16)
    return replace(runtime, budget=_budget(profile, runtime, free_bytes))


def select_kernels(variant: Variant, checks: "DeviceChecks") -> KernelSet:
    if not variant.compile:
        return "plain"
    if checks.compute_capability != HOPPER:
        return "portable"
    try:
        checks.check_hopper_kernels()
    except UnavailableError as reason:
        log.warning("%s Falling back to PyTorch's GEMM and Triton's cross-attention, which are slower.", reason)
        return "portable"
    return "hopper"


def select_vae(checks: "DeviceChecks", results: Results) -> tuple[bool, bool]:
    """Whether the fast VAE runs, and whether its encoder does so in fp16."""
    if rejection := vae_rejection(results):
        log.warning("Running the plain VAE, which is slower. The restore rejected the fast one: %s", rejection.reason)
        return False, False
    try:
        fp16_is_right = checks.check_fast_vae()
    except UnavailableError as reason:
        log.warning("The VAE's kernels cannot run here: %s. Falling back to the plain VAE, which is slower.", reason)
        return False, False
    if not fp16_is_right:
        log.warning("The VAE's encoder misses its known answer in fp16. Falling back to fp32, which is slower.")
    return True, fp16_is_right


def _budget(profile: Profile, runtime: Runtime, free_bytes: int | None) -> MemoryBudget | None:
    if free_bytes is None:
        return None
    return memory_budget(profile, free_bytes, runtime.backend, runtime.fast_vae, runtime.plan)
