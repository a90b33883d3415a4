"""What runs: the order in which variants are preferred, and the `Runtime` of the best one that works here.

Every fallback is announced, and what was asked for by name runs or is an `UnavailableError`. A restore's check follows
the same order, so this module imports no torch: whatever needs the device is asked of a `DeviceChecks`.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from warmtalk.config.attention import ATTENTION_SPECS, PORTABLE_ATTENTION, AttentionName, attentions_from
from warmtalk.config.precision import EightBitFormat, PrecisionPlan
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

NO_GPU = "there is no CUDA GPU"
# The first compute capability that has hardware for each.
EIGHT_BIT_BACKENDS: dict[EightBitFormat, tuple[int, int]] = {"int8": (8, 0), "fp8": FIRST_WITH_FP8}


class Capabilities(NamedTuple):
    """What the machine and the workspace have."""

    gpu: bool
    hardware: tuple[EightBitFormat, ...]  # the 8-bit backends that the GPU can run
    planned: tuple[EightBitFormat, ...]  # those that there are weights and a plan for, the preferred one first
    hopper: bool
    checkpoint: bool  # the 16-bit model's files
    engines: bool

    @classmethod
    def of(cls, compute_capability: tuple[int, ...] | None, artifacts: Artifacts) -> "Capabilities":
        """None is a CPU. Where nvidia-smi does not say, it is empty, and the proof finds out what works."""
        gpu = HOPPER if compute_capability == () else compute_capability
        return cls(
            gpu=gpu is not None,
            hardware=tuple(name for name, first in EIGHT_BIT_BACKENDS.items() if gpu and gpu >= first),
            planned=tuple(artifacts.plans),
            hopper=gpu == HOPPER,
            checkpoint=artifacts.has_checkpoint,
            engines=artifacts.engines is not None,
        )


def allowed_variants(profile: Profile, capabilities: Capabilities, results: Results) -> list[Variant]:
    """The preferred one first. Under `auto` the engines are not listed: they replace `fp8` if they are faster."""
    may_compile = profile.compile and capabilities.gpu
    backends: list[BackendName] = [profile.backend]
    without_kernels = backends
    if profile.backend == "auto":
        must_emulate = profile.tiny and not capabilities.gpu and not capabilities.checkpoint
        backends = [name for name in capabilities.planned if must_emulate or name in capabilities.hardware]
        # Without our kernels the INT8 product is emulated, which is slower than 16 bits.
        without_kernels = [*(name for name in backends if name != "int8" or not capabilities.checkpoint), "reference"]
    with_kernels = [name for name in backends if may_compile and name != "reference"]
    attentions = _ranked_attentions(profile, capabilities, results)
    return [
        Variant(backend, attention, compiled)
        for compiled, names in ((True, with_kernels), (False, without_kernels))
        for backend in names
        for attention in attentions
        # 8-bit attention is chosen unasked only together with our other kernels.
        if compiled or profile.attention != "auto" or ATTENTION_SPECS[attention].bits == 16
    ]


def format_to_prepare(
    profile: Profile, compute_capability: tuple[int, ...] | None, results: Results
) -> EightBitFormat | None:
    """That of the best variant, given the 16-bit model to make any from. None if no 8-bit one is left."""
    # A restore on a CPU rehearses one on a GPU, so it prepares what it would emulate.
    capabilities = Capabilities.of(compute_capability, Artifacts(has_checkpoint=compute_capability is not None))
    best = best_variant(profile, capabilities, results)
    return next((name for name in EIGHT_BIT_BACKENDS if best and name == best.without_engines().backend), None)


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
    if best.backend == "reference" and profile.backend == "auto" and capabilities.planned and not capabilities.gpu:
        # A restore on a CPU rehearses one on a GPU, and must still serve once the 16-bit model's files are deleted.
        wanted.append(best._replace(backend=capabilities.planned[0]))
    return next((candidate for candidate in wanted if str(candidate) not in results), None)


def select_runtime(profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Runtime:
    """The best that the profile allows, that the restore did not reject, and whose kernels work here."""
    runtime = runtime_for(select_variant(profile, checks, artifacts), profile, checks, artifacts)
    budget = runtime.loading_budget
    if runtime.engines and not profile.needs_engines and budget and (problem := budget.problem()):
        log.warning("Running the %s backend, because the engines need %s.", ENGINE_FALLBACK, problem)
        return runtime.without_engines()
    return runtime


def select_variant(profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Variant:
    capabilities = Capabilities.of(checks.compute_capability, artifacts)
    _require_backend(profile, capabilities, checks, artifacts)
    variant = _first_working(allowed_variants(profile, capabilities, artifacts.results), checks, artifacts)
    if variant.backend != "reference" and not capabilities.gpu:
        log.warning("The %s backend's arithmetic is emulated on the CPU, because %s.", variant.backend, NO_GPU)
    elif profile.backend == "auto" and not capabilities.gpu:
        log.warning("Running the reference backend on the CPU, because %s.", NO_GPU)
    elif profile.backend == "auto" and not set(capabilities.hardware) & set(capabilities.planned):
        why = (
            _why_unplanned("int8", artifacts)
            if capabilities.hardware
            else f"{checks.device_name} is too old for 8 bits"
        )
        log.warning("Running the reference backend, which is slower, because %s.", why)
    elif variant.compile and profile.attention == "auto" and not capabilities.hopper:
        log.warning("Running the %s attention, because ours needs an H100 or H200.", variant.attention)
    if profile.backend == "auto" and variant.backend == ENGINE_FALLBACK and artifacts.engines:
        named_by_caller = not artifacts.engines_fingerprint
        if named_by_caller or engines_won(artifacts.results, variant):
            return variant.with_engines()
    return variant


def _require_backend(
    profile: Profile, capabilities: Capabilities, checks: "DeviceChecks", artifacts: Artifacts
) -> None:
    """Raises `UnavailableError` if the backend or the attention that the profile names cannot run here."""
    needed = profile.named_format
    emulated = profile.tiny and not capabilities.gpu and profile.backend in EIGHT_BIT_BACKENDS
    cannot_run = f"The {profile.backend} backend cannot run, because"
    if needed and needed not in capabilities.hardware and not emulated:
        lack = f"{checks.device_name} has no {needed.upper()}" if capabilities.gpu else NO_GPU
        raise UnavailableError(f"{cannot_run} {lack}; --backend auto takes one that can.")
    restore = f"`warmtalk restore --backend {profile.backend}`"
    if profile.needs_engines and not capabilities.engines:
        raise UnavailableError(f"The tensorrt backend needs engines, which {restore} builds.")
    if needed and needed not in capabilities.planned:
        raise UnavailableError(f"{cannot_run} {_why_unplanned(profile.backend, artifacts)}.")
    if profile.backend == "reference" and not capabilities.checkpoint:
        raise UnavailableError(f"The reference backend needs the 16-bit model, which {restore} fetches.")
    if not capabilities.planned and not capabilities.checkpoint:
        raise UnavailableError(
            f"The restore is out of date ({artifacts.why_proof_stale}), and the 16-bit model is not here to run "
            "in its place: run `warmtalk restore`."
        )
    names_eight_bit_attention = profile.attention != "auto" and ATTENTION_SPECS[profile.attention].bits == 8
    if names_eight_bit_attention and capabilities.gpu and not capabilities.planned:
        raise UnavailableError(
            f"The {profile.attention} attention cannot run, because {_why_unplanned('auto', artifacts)}."
        )


def _why_unplanned(backend: str, artifacts: Artifacts) -> str:
    if why := artifacts.why_uncalibrated:
        return f"8 bits are not calibrated or proved on these weights ({why}); `warmtalk restore` does both"
    return f"its 8-bit weights have not been prepared; `warmtalk restore --backend {backend}` prepares them"


def formats_of(variant: Variant, artifacts: Artifacts) -> frozenset[EightBitFormat]:
    """Of the linears that it runs."""
    return frozenset() if variant.backend == "reference" else _plan(variant, artifacts).all_formats


def _plan(variant: Variant, artifacts: Artifacts) -> PrecisionPlan:
    """`reference` follows a plan only for an 8-bit attention."""
    attentions = frozenset[int]().union(*(plan.attentions for plan in artifacts.plans.values()))
    backend = variant.without_engines().backend
    return next(
        (plan for name, plan in artifacts.plans.items() if name == backend), PrecisionPlan(attentions=attentions)
    )


def _first_working(variants: list[Variant], checks: "DeviceChecks", artifacts: Artifacts) -> Variant:
    @cache  # many variants share their kernels, or their attention
    def fault(variant: Variant) -> str | None:
        try:
            checks.check_variant(variant, formats_of(variant, artifacts))
        except UnavailableError as reason:
            return str(reason)
        return None

    problems: list[str] = []
    for variant in variants:
        failed = failed_result(artifacts.results, variant)
        kernels_only = variant._replace(attention=PORTABLE_ATTENTION)
        attention_only = Variant("reference", variant.attention, compile=False)
        if failed and failed.outcome == "rejected":  # one that was only unavailable may have been installed since
            problems.append(f"The restore rejected {variant} on this machine: {failed.reason}")
        elif problem := fault(kernels_only) or fault(attention_only):
            problems.append(problem)
        else:
            for problem in dict.fromkeys(problems):
                log.warning("%s Falling back to %s.", problem, variant)
            return variant
    raise UnavailableError(problems[0])


def runtime_for(variant: Variant, profile: Profile, checks: "DeviceChecks", artifacts: Artifacts) -> Runtime:
    """Select all that goes with a variant which has passed `check_variant`."""
    free_bytes = None if profile.tiny else checks.free_bytes  # before the checks below load more of CUDA's libraries
    runtime = Runtime(variant.backend, variant.attention, plan=_plan(variant, artifacts))
    formats = formats_of(variant, artifacts)
    if variant.backend != "reference":
        prepared = artifacts.prepared_for(runtime.plan.format)
        runtime = replace(runtime, prepared=prepared)
        if variant.uses_engines:
            runtime = replace(runtime, engines=artifacts.engines, engines_plan=artifacts.engines_plan)
        if artifacts.is_calibrated and not prepared:
            log.warning(
                "No %s weights are prepared, so they are merged anew, which slows the start.", runtime.plan.format
            )
    if profile.cuda_graphs and "fp8" in formats and not profile.needs_engines and checks.fp8_product_hangs_in_graphs:
        raise UnavailableError(
            f"Before torch 2.12, PyTorch's FP8 product can hang the {checks.device_name} in a CUDA graph, and "
            f"{variant} needs it: turn cuda_graphs off in the profile."
        )
    if ATTENTION_SPECS[variant.attention].bits == 8 and (runtime.plan.attentions or runtime.engines):
        runtime = replace(runtime, sixteen_bit_attention=checks.sixteen_bit_attention())
    if variant.compile:
        fast_vae, fp16 = select_vae(checks, artifacts.results)
        runtime = replace(
            runtime, kernels=select_kernels(variant, formats, checks), fast_vae=fast_vae, fp16_vae_encoder=fp16
        )
    return replace(runtime, budget=_budget(profile, runtime, free_bytes))


def select_kernels(variant: Variant, formats: Collection[EightBitFormat], checks: "DeviceChecks") -> KernelSet:
    if not variant.compile:
        return "plain"
    if checks.compute_capability != HOPPER:
        return "portable"
    try:
        checks.check_hopper_kernels(formats)
    except UnavailableError as reason:
        log.warning("%s Falling back to the portable GEMM and cross-attention, which are slower.", reason)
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
