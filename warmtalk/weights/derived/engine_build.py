"""All that engines are built from beside the weights, and how their files are named."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.precision import LINEARS, PrecisionPlan
from warmtalk.errors import UnavailableError
from warmtalk.system.packages import installed_version
from warmtalk.system.records import read_record

GRAPH = 1  # raise it when the same weights and build config should give other plans, or other known answers
BUILD_CONFIG, TIMING_CACHE = "calibration.json", "timing.cache"
ENTRY = -1  # the plan before block 0's

RTX = "TensorRT-RTX"
DISTRIBUTIONS = {
    "tensorrt-cu12": "TensorRT",
    "tensorrt-cu13": "TensorRT",
    "tensorrt": "TensorRT",
    "tensorrt-rtx-cu12-bindings": RTX,
    "tensorrt-rtx-cu13-bindings": RTX,
}


@dataclass(frozen=True)
class EngineBuildConfig:
    spec: EngineSpec
    blocks: int
    scales: dict[str, float]  # of each FP8 linear's input, such as "blocks.3.ffn.2"; the rest stay in bf16
    attentions: list[int]  # the blocks whose self-attention stays in 16 bits
    per_channel: bool = True  # the weights' scales; or else one for each tensor

    @property
    def plans(self) -> range:
        """Plan k has block k's `post_attention` and block k + 1's `pre_attention`."""
        return range(ENTRY, self.blocks)

    @property
    def precision(self) -> PrecisionPlan:
        linears = frozenset(f"blocks.{block}.{name}" for block in range(self.blocks) for name in LINEARS)
        return PrecisionPlan(linears.difference(self.scales), frozenset(self.attentions), "fp8")

    def scales_of(self, block: int) -> dict[str, float]:
        prefix = f"blocks.{block}."
        return {name.removeprefix(prefix): scale for name, scale in self.scales.items() if name.startswith(prefix)}

    def to_json(self) -> str:
        stored = asdict(self)
        return json.dumps({"format": GRAPH, "fit": stored.pop("spec")} | stored, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "EngineBuildConfig":
        stored = read_record(folder / BUILD_CONFIG, GRAPH)
        if not stored.pop("format", None):
            raise UnavailableError(f"{folder} has no engines of this release; `warmtalk restore` builds them.")
        return cls(EngineSpec(**stored.pop("fit")), **stored)


def plan_path(folder: Path, plan: int) -> Path:
    return folder / ("entry.plan" if plan == ENTRY else f"block{plan}.plan")


def answer_path(folder: Path, plan: int) -> Path:
    return plan_path(folder, plan).with_suffix(".answer")


def installed_tensorrt() -> str | None:
    """The name and exact version of TensorRT, or else of TensorRT-RTX, found without importing it."""
    for distribution, name in DISTRIBUTIONS.items():
        if version := installed_version(distribution):
            return f"{name} {version}"
    return None
