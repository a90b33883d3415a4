"""All that engines are built from beside the weights, and how their files are named."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from warmtalk.config.engine_spec import EngineSpec
from warmtalk.errors import UnavailableError

GRAPH = 1  # raise it when the same weights and recipe should give other plans, or other known answers
RECIPE, TIMING_CACHE = "calibration.json", "timing.cache"
ENTRY = -1  # the plan before block 0's


@dataclass(frozen=True)
class Recipe:
    fit: EngineSpec
    blocks: int
    scales: dict[str, float]  # of each FP8 linear's input, such as "blocks.3.ffn.2"; the rest stay in bf16
    attentions: list[int]  # the blocks whose self-attention stays in 16 bits
    per_channel: bool = True  # the weights' scales; or else one for each tensor

    @property
    def plans(self) -> range:
        """Plan k holds block k's `post_attention` and block k + 1's `pre_attention`."""
        return range(ENTRY, self.blocks)

    def scales_of(self, block: int) -> dict[str, float]:
        prefix = f"blocks.{block}."
        return {name.removeprefix(prefix): scale for name, scale in self.scales.items() if name.startswith(prefix)}

    def to_json(self) -> str:
        return json.dumps({"format": GRAPH} | asdict(self), indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Recipe":
        try:
            stored = json.loads((folder / RECIPE).read_bytes())
        except (OSError, ValueError):
            stored = {}
        if stored.pop("format", None) != GRAPH:
            raise UnavailableError(f"{folder} has no engines of this release; `warmtalk restore` builds them.")
        return cls(**stored | {"fit": EngineSpec(**stored["fit"])})


def plan_path(folder: Path, plan: int) -> Path:
    return folder / ("entry.plan" if plan == ENTRY else f"block{plan}.plan")


def answer_path(folder: Path, plan: int) -> Path:
    return plan_path(folder, plan).with_suffix(".answer")
