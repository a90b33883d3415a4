"""What the proof tries, and the result of each check. `warmtalk.runtime.select` decides the order."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmtalk.config.attention import AttentionName
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import ENGINE_FALLBACK, Variant

VAE = "the fast VAE"
_TRANSIENT = re.compile(
    r"out ?of ?memory|MemoryError|alloc(ation)?_failed|busy or unavailable"
    r"|no space left|quota exceeded|SIGKILL|SIGTERM",
    re.IGNORECASE,
)


class Timing(NamedTuple):
    """An attention by itself, timed to decide the order in which variants are tried."""

    attention: AttentionName

    def __str__(self) -> str:
        return f"{self.attention} attention alone"


Candidate = Variant | Timing | str  # the last is a `vae_candidate`


@dataclass(frozen=True)
class CheckResult:
    outcome: Literal["passed", "rejected", "unavailable"]
    reason: str = ""
    seconds: float | None = None  # a forward pass
    errors: tuple[float, float] | None = None  # over the whole result, and in its worst region
    allowed: tuple[float, float] | None = None
    engines: str | None = None  # the fingerprint of those that were tried
    kernels: str | None = None  # which ran. A pass does not count for others

    @property
    def is_too_far_off(self) -> bool:
        return not all(error <= bound for error, bound in zip(self.errors or (), self.allowed or (), strict=True))


Results = dict[str, CheckResult]  # by `Candidate`, as text


def failed_result(results: Results, variant: Variant) -> CheckResult | None:
    """Engines cannot serve without the backend that they fall back to, so its failure counts as theirs."""
    found = (results.get(str(each)) for each in (variant, variant.without_engines()))
    return next((result for result in found if result and result.outcome != "passed"), None)


def is_transient(reason: str) -> bool:
    """True for a temporary failure, such as a full GPU or disk, which says nothing about what was being tried."""
    return bool(_TRANSIENT.search(reason))


def has_passed(results: Results, candidate: Candidate) -> bool:
    return str(candidate) in results and results[str(candidate)].outcome == "passed"


def seconds_if_passed(results: Results, candidate: Candidate) -> float | None:
    return results[str(candidate)].seconds if has_passed(results, candidate) else None


def engines_won(results: Results, variant: Variant) -> bool:
    """Whether the engines passed with this variant's attention, and were faster than it."""
    engines, other = (seconds_if_passed(results, each) for each in (variant.with_engines(), variant))
    return variant.backend == ENGINE_FALLBACK and engines is not None and other is not None and engines < other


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
