"""The backend and kernels that were selected."""

from dataclasses import dataclass
from pathlib import Path

from warmtalk.config.precision import ALL_EIGHT_BIT, PrecisionPlan
from warmtalk.config.profile import AttentionName, BackendName
from warmtalk.config.residency import MemoryBudget
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import Variant, vae_rejection


@dataclass(frozen=True)
class Runtime:
    """The answer to a `Profile`, with no `auto` left."""

    backend: BackendName
    attention: AttentionName
    compile: bool = False  # our kernels in the DiT
    fast_vae: bool = False
    plan: PrecisionPlan = ALL_EIGHT_BIT
    prepared: Path | None = None  # where the DiT is read from, if not from the published files
    engines: Path | None = None
    budget: MemoryBudget | None = None  # measured as the models load; with none, all of them stay on the device

    @property
    def variant(self) -> Variant:
        return Variant(self.backend, self.attention, self.compile)

    @classmethod
    def of(cls, variant: Variant, artifacts: Artifacts) -> "Runtime":
        if variant.backend == "reference":
            return cls(variant.backend, variant.attention, plan=PrecisionPlan(attentions=artifacts.plan.attentions))
        fast_vae = variant.compile and not vae_rejection(artifacts.results)
        engines = artifacts.engines if variant.backend == "tensorrt" else None
        return cls(*variant, fast_vae, artifacts.plan, artifacts.prepared, engines)
