"""The ways of running the DiT, in the order of their expected speed, and what came of trying each."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from warmtalk.config.profile import EIGHT_BIT_ATTENTIONS, AttentionName, BackendName, Profile

VAE = "the fast VAE"
_TRANSIENT = re.compile(
    r"out ?of ?memory|MemoryError|alloc(ation)?_failed|busy or unavailable"
    r"|no space left|quota exceeded|SIGKILL|SIGTERM",
    re.IGNORECASE,
)


class Way(NamedTuple):
    backend: BackendName
    attention: AttentionName
    compile: bool  # with our kernels

    def __str__(self) -> str:
        plain = ", no kernels" if self.backend != "reference" and not self.compile else ""
        return f"{self.backend} with {self.attention}{plain}"

    def on(self, backend: BackendName) -> "Way":
        return self._replace(backend=backend)


@dataclass(frozen=True)
class Trial:
    outcome: Literal["passed", "rejected", "unavailable"]
    reason: str = ""
    seconds: float | None = None  # a forward pass
    errors: tuple[float, float] | None = None  # over the whole result, and in its worst region
    allowed: tuple[float, float] | None = None
    engines: str | None = None  # the fingerprint of those that were tried


Verdict = dict[str, Trial]  # by what was tried: a `Way` as text, or a `vae_subject`


class Capabilities(NamedTuple):
    """What the machine and the workspace offer."""

    gpu: bool
    fp8: bool  # in hardware
    checkpoint: bool  # the 16-bit model's files
    engines: bool


def allowed_ways(profile: Profile, offered: Capabilities) -> list[Way]:
    """The expected winner first. Under `auto` the engines are not listed: they replace `fp8` if `engines_won`."""
    backends: list[BackendName] = [profile.backend]
    if profile.backend == "auto":
        emulated = not offered.gpu and profile.tiny and not offered.checkpoint
        backends = ["fp8", "reference"] if offered.fp8 or emulated else ["reference"]
    attentions: list[AttentionName] = [profile.attention]
    if profile.attention == "auto":
        attentions = [name for name in get_args(AttentionName) if name != "auto"] if offered.gpu else ["sdpa"]
    return [
        Way(backend, attention, compiled)
        for backend in backends
        for compiled in ((True, False) if profile.compile and offered.gpu and backend != "reference" else (False,))
        for attention in attentions
        # 8-bit attention is chosen unasked only together with our other kernels.
        if compiled or attention == profile.attention or attention not in EIGHT_BIT_ATTENTIONS
    ]


def failed_trial(verdict: Verdict, way: Way) -> Trial | None:
    """Engines are measured against `fp8`, which also takes the requests that they do not fit. So its failure counts."""
    trials = (verdict.get(str(each)) for each in ([way, way.on("fp8")] if way.backend == "tensorrt" else [way]))
    return next((trial for trial in trials if trial and trial.outcome != "passed"), None)


def is_transient(reason: str) -> bool:
    """Whether a failure comes of the moment, such as a full GPU, and so says nothing of what was being tried."""
    return bool(_TRANSIENT.search(reason))


def has_passed(verdict: Verdict, way: Way) -> bool:
    return str(way) in verdict and verdict[str(way)].outcome == "passed"


def engines_won(verdict: Verdict, way: Way) -> bool:
    """Whether the engines passed in this way, and were faster than `fp8`."""
    engines, fp8 = way.on("tensorrt"), way.on("fp8")
    if way.backend == "reference" or not (has_passed(verdict, engines) and has_passed(verdict, fp8)):
        return False
    return (verdict[str(engines)].seconds or 0) < (verdict[str(fp8)].seconds or 0)


def best_way(profile: Profile, offered: Capabilities, verdict: Verdict) -> Way | None:
    """The first that has not failed. It may be untried."""
    way = next((way for way in allowed_ways(profile, offered) if not failed_trial(verdict, way)), None)
    if way and profile.backend == "auto" and offered.engines and engines_won(verdict, way):
        return way.on("tensorrt")
    return way


def next_subject(profile: Profile, offered: Capabilities, verdict: Verdict) -> Way | str | None:
    """What a restore has to try next for this profile, or None once the best way has passed or none is left."""
    best = best_way(profile, offered, verdict)
    if best is None:
        return None
    wanted: list[Way | str] = [vae_subject(profile)] if best.compile else []
    if best.backend == "reference":
        wanted.append(best)
        if not offered.gpu:  # a restore on a CPU rehearses one on a GPU, and must outlast the 16-bit model's files
            wanted += [best.on("fp8")] if profile.backend == "auto" else []
    else:
        wanted += [best.on("fp8"), best.on("tensorrt")] if offered.engines else [best]
    return next((subject for subject in wanted if str(subject) not in verdict), None)


def vae_subject(profile: Profile) -> str:
    """It is tried on the profile's largest clip, since some of cuDNN's faults show only on large tensors."""
    return f"{VAE}, {profile.window} frames of {profile.largest_size}"


def vae_rejection(verdict: Verdict) -> Trial | None:
    trials = (trial for subject, trial in verdict.items() if subject.startswith(VAE))
    return next((trial for trial in trials if trial.outcome == "rejected"), None)


def format_table(verdict: Verdict) -> str:
    rows = [f"{'':<36}{'a forward':>10}{'error':>9}{'allowed':>9}{'region':>9}{'allowed':>9}"]
    for subject, trial in verdict.items():
        figures = " " * 10 if trial.seconds is None else f"{trial.seconds:8.2f} s"
        for error, allowed in zip(trial.errors or (), trial.allowed or (), strict=True):
            figures += f"{error:9.4f}{allowed:9.4f}"
        rows.append(f"{subject:<36}{figures:<46}  {trial.outcome}" + (f": {trial.reason}" if trial.reason else ""))
    return "\n".join(rows)
