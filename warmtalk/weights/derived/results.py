"""The variants of the DiT, in the order of their expected speed, and what came of trying each."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from warmtalk.config.profile import EIGHT_BIT_ATTENTIONS, UNRECORDABLE_ATTENTIONS, AttentionName, BackendName, Profile

VAE = "the fast VAE"
_TRANSIENT = re.compile(
    r"out ?of ?memory|MemoryError|alloc(ation)?_failed|busy or unavailable"
    r"|no space left|quota exceeded|SIGKILL|SIGTERM",
    re.IGNORECASE,
)


class Variant(NamedTuple):
    """How the DiT is run."""

    backend: BackendName
    attention: AttentionName
    compile: bool  # with our kernels

    def __str__(self) -> str:
        plain = ", no kernels" if self.backend != "reference" and not self.compile else ""
        return f"{self.backend} with {self.attention}{plain}"

    def on(self, backend: BackendName) -> "Variant":
        return self._replace(backend=backend)


class Timing(NamedTuple):
    """An attention by itself, timed to decide the order in which variants are tried."""

    attention: AttentionName

    def __str__(self) -> str:
        return f"{self.attention} attention alone"


Candidate = Variant | Timing | str  # the last is a `vae_candidate`

_TIMINGS = [Timing(name) for name in get_args(AttentionName) if name not in ("auto", "hopper")]


@dataclass(frozen=True)
class CheckResult:
    outcome: Literal["passed", "rejected", "unavailable"]
    reason: str = ""
    seconds: float | None = None  # a forward pass
    errors: tuple[float, float] | None = None  # over the whole result, and in its worst region
    allowed: tuple[float, float] | None = None
    engines: str | None = None  # the fingerprint of those that were tried


Results = dict[str, CheckResult]  # by `Candidate`, as text


class Capabilities(NamedTuple):
    """What the machine and the workspace have."""

    gpu: bool
    fp8: bool  # in hardware
    hopper: bool
    checkpoint: bool  # the 16-bit model's files
    engines: bool


def allowed_variants(profile: Profile, capabilities: Capabilities, results: Results) -> list[Variant]:
    """The expected winner first. Under `auto` the engines are not listed: they replace `fp8` if `engines_won`."""
    backends: list[BackendName] = [profile.backend]
    if profile.backend == "auto":
        emulated = not capabilities.gpu and profile.tiny and not capabilities.checkpoint
        backends = ["fp8", "reference"] if capabilities.fp8 or emulated else ["reference"]
    attentions = _ranked_attentions(profile, capabilities, results)
    may_compile = profile.compile and capabilities.gpu
    # 8-bit attention is chosen unasked only together with our other kernels, or on a GPU that is too old for them.
    always_eight_bit = profile.attention != "auto" or (
        may_compile and profile.backend == "auto" and not capabilities.fp8
    )
    return [
        Variant(backend, attention, compiled)
        for backend in backends
        for compiled in ((True, False) if may_compile and backend != "reference" else (False,))
        for attention in attentions
        if compiled or always_eight_bit or attention not in EIGHT_BIT_ATTENTIONS
    ]


def _ranked_attentions(profile: Profile, capabilities: Capabilities, results: Results) -> list[AttentionName]:
    """Ours, and then the others by their timings. Until they are timed, those are the two that PyTorch always has."""
    if profile.attention != "auto":
        return [profile.attention]
    if not capabilities.gpu:
        return ["sdpa"]
    timed = sorted((each for each in _TIMINGS if has_passed(results, each)), key=lambda each: _seconds(results, each))
    names: list[AttentionName] = ["hopper"] if capabilities.hopper else []
    ruled_out = UNRECORDABLE_ATTENTIONS if profile.cuda_graphs else ()
    names += [each.attention for each in timed if each.attention not in ruled_out]
    if str(Timing("cudnn")) not in results:
        names.append("cudnn")
    return names if "sdpa" in names else [*names, "sdpa"]


def failed_result(results: Results, variant: Variant) -> CheckResult | None:
    """Engines are measured against `fp8`, which also takes the requests that they do not fit. So its failure counts."""
    variants = [variant, variant.on("fp8")] if variant.backend == "tensorrt" else [variant]
    found = (results.get(str(each)) for each in variants)
    return next((result for result in found if result and result.outcome != "passed"), None)


def is_transient(reason: str) -> bool:
    """Whether a failure comes of the moment, such as a full GPU, and so says nothing of what was being tried."""
    return bool(_TRANSIENT.search(reason))


def has_passed(results: Results, candidate: Candidate) -> bool:
    return str(candidate) in results and results[str(candidate)].outcome == "passed"


def _seconds(results: Results, candidate: Candidate) -> float:
    return results[str(candidate)].seconds or 0


def engines_won(results: Results, variant: Variant) -> bool:
    """Whether the engines passed with this attention, and were faster than `fp8`."""
    engines, fp8 = variant.on("tensorrt"), variant.on("fp8")
    if variant.backend == "reference" or not (has_passed(results, engines) and has_passed(results, fp8)):
        return False
    return _seconds(results, engines) < _seconds(results, fp8)


def best_variant(profile: Profile, capabilities: Capabilities, results: Results) -> Variant | None:
    """The first that has not failed. It may be untried."""
    allowed = allowed_variants(profile, capabilities, results)
    variant = next((each for each in allowed if not failed_result(results, each)), None)
    if variant and profile.backend == "auto" and capabilities.engines and engines_won(results, variant):
        return variant.on("tensorrt")
    return variant


def next_candidate(profile: Profile, capabilities: Capabilities, results: Results) -> Candidate | None:
    """What a restore has to try next for this profile, or None once the best variant has passed or none is left."""
    best = best_variant(profile, capabilities, results)
    if best is None:
        return None
    wanted: list[Candidate] = [vae_candidate(profile)] if best.compile else []
    if capabilities.gpu and profile.attention == "auto" and best.attention != "hopper":
        wanted += _TIMINGS
    if best.backend == "reference":
        wanted.append(best)
        if not capabilities.gpu:  # a restore on a CPU rehearses one on a GPU, and must outlast the 16-bit model's files
            wanted += [best.on("fp8")] if profile.backend == "auto" else []
    else:
        wanted += [best.on("fp8"), best.on("tensorrt")] if capabilities.engines else [best]
    return next((candidate for candidate in wanted if str(candidate) not in results), None)


def vae_candidate(profile: Profile) -> str:
    """It is tried on the profile's largest clip, since some of cuDNN's faults show only on large tensors."""
    return f"{VAE}, {profile.window} frames of {profile.largest_size}"


def vae_rejection(results: Results) -> CheckResult | None:
    found = (result for name, result in results.items() if name.startswith(VAE))
    return next((result for result in found if result.outcome == "rejected"), None)


def format_table(results: Results) -> str:
    rows = [f"{'':<36}{'a forward':>10}{'error':>9}{'allowed':>9}{'region':>9}{'allowed':>9}"]
    for name, result in results.items():
        figures = " " * 10 if result.seconds is None else f"{result.seconds:8.2f} s"
        for error, allowed in zip(result.errors or (), result.allowed or (), strict=True):
            figures += f"{error:9.4f}{allowed:9.4f}"
        rows.append(f"{name:<36}{figures:<46}  {result.outcome}" + (f": {result.reason}" if result.reason else ""))
    return "\n".join(rows)
