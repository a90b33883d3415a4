"""The backend and kernels that were selected. `warmtalk.runtime.select` selects them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from warmtalk.config.attention import AttentionName
from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.config.profile import TENSORRT, BackendName
from warmtalk.config.residency import MemoryBudget

KernelSet = Literal["plain", "portable", "hopper"]  # of the DiT's blocks: plain PyTorch, or ours for any or one GPU

# Engines have this backend's number format. They are measured against it, and it takes the requests they do not fit.
ENGINE_FALLBACK: BackendName = "fp8"


class Variant(NamedTuple):
    """A way to run the DiT: what the proof passes or rejects."""

    backend: BackendName
    attention: AttentionName
    compile: bool  # with our kernels

    def __str__(self) -> str:
        plain = ", no kernels" if self.backend != "reference" and not self.compile else ""
        return f"{self.backend} with {self.attention}{plain}"

    @property
    def uses_engines(self) -> bool:
        return self.backend == TENSORRT

    def with_engines(self) -> "Variant":
        return self._replace(backend=TENSORRT)

    def without_engines(self) -> "Variant":
        return self._replace(backend=ENGINE_FALLBACK) if self.uses_engines else self


@dataclass(frozen=True)
class Runtime:
    """A `Profile` with no `auto` left. Loading builds exactly this."""

    backend: BackendName
    attention: AttentionName
    sixteen_bit_attention: AttentionName | None = None  # replaces an 8-bit `attention` where the plan asks for 16
    kernels: KernelSet = "plain"
    fast_vae: bool = False
    fp16_vae_encoder: bool = False  # or else fp32
    plan: PrecisionPlan = ALL_EIGHT_BIT
    prepared: Path | None = None  # where the DiT is read from, if not from the published files
    engines: Path | None = None
    engines_plan: PrecisionPlan = ALL_EIGHT_BIT
    budget: MemoryBudget | None = None  # with none, all models stay on the device. Beside engines, their fallback's

    @property
    def variant(self) -> Variant:
        return Variant(self.backend, self.attention, self.kernels != "plain")

    @property
    def loading_budget(self) -> MemoryBudget | None:
        return self.budget.for_engines(self.engines_plan) if self.budget and self.engines else self.budget

    def without_engines(self) -> "Runtime":
        return replace(self, backend=self.variant.without_engines().backend, engines=None)
