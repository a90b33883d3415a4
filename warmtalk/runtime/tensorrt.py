"""The library's one way to TensorRT: loading engines, and serving the requests that they do not fit.

What needs no torch is in `config/engine_spec.py` (which requests fit) and `weights/derived/engines.py` (their files).
"""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.build import OnBlock
from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt.running import EngineDit, engine_dit
from warmtalk.config.residency import ALL_RESIDENT, MemoryBudget
from warmtalk.config.runtime import ENGINE_FALLBACK
from warmtalk.config.settings import ResolvedSettings
from warmtalk.errors import UnavailableError, WarmtalkError, describe
from warmtalk.pipeline.core import DevicePipeline, Progress, Window, WindowState
from warmtalk.request.inputs import Inputs
from warmtalk.weights.checkpoint import Checkpoint
from warmtalk.weights.derived.engine_build import EngineBuildConfig
from warmtalk.weights.prepared import Prepared

log = logging.getLogger(__name__)


class EngineLoadError(UnavailableError):
    """Under `auto`, another backend is then selected."""


def load_engines(
    folder: Path,
    source: Checkpoint | Prepared,
    device: torch.device,
    attention: AttentionKernel,
    on_block: OnBlock | None,
) -> tuple[Dit, frozenset[int]]:
    """Returns the DiT, and the blocks whose attention it was built to have in 16 bits."""
    try:
        in_16_bits = frozenset(EngineBuildConfig.read(folder).attentions)
        return engine_dit(folder, source, device, attention, on_block), in_16_bits
    except Exception as error:  # TensorRT's exceptions share no other base
        raise EngineLoadError(str(error) if isinstance(error, WarmtalkError) else describe(error)) from error


def engine_bytes(dit: Dit) -> int:
    """The GPU memory that PyTorch does not count."""
    return dit.bytes if isinstance(dit, EngineDit) else 0


@dataclass
class EnginePipeline(DevicePipeline):
    load_fallback: Callable[[], Dit] | None = None  # with none, a request that does not fit is refused
    _fallback: DevicePipeline | None = field(default=None, init=False)
    _on_fallback: bool = field(default=False, init=False)  # the latest job

    def describe(self) -> str:
        return self._fallback.describe() if self._fallback and self._on_fallback else super().describe()

    def is_loaded_for(self, settings: ResolvedSettings, speakers: int) -> bool:
        return isinstance(self.dit, EngineDit) and not self.dit.spec.why_unsupported(settings, speakers)

    def windows(
        self,
        inputs: Inputs,
        resume: WindowState | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> Iterator[Window]:
        if self.is_loaded_for(inputs.settings, inputs.speakers):
            self._on_fallback = False
            return super().windows(inputs, resume, on_progress)
        if isinstance(self.dit, EngineDit):
            if self.load_fallback is None:
                self.dit.spec.require(inputs.settings, inputs.speakers)
            why = self.dit.spec.why_unsupported(inputs.settings, inputs.speakers)
            log.warning("The TensorRT engines %s, so this job runs on the %s backend.", why, ENGINE_FALLBACK)
        self._fallback, self._on_fallback = self._fallback or self._load(inputs), True
        return self._fallback.windows(inputs, resume, on_progress)

    def _load(self, inputs: Inputs) -> DevicePipeline:
        assert self.load_fallback
        budget = self._budget_left()
        if isinstance(self.dit, EngineDit) and budget and budget.choose(inputs.workload) != ALL_RESIDENT:
            log.warning("The GPU has no room for both backends, so the engines are unloaded until the next start.")
            self.dit, self._replay = Dit(ENGINE_FALLBACK, self.dit.stem, [], [], self.dit.dtype), None
            gc.collect()
            budget = self._budget_left()
        dit = self.load_fallback()
        parts = self.profile, self.device, self.encoders, dit, self.encode, self.decode, self.checkpoint_for
        return DevicePipeline(*parts, runtime=replace(self.runtime.without_engines(), budget=budget))

    def _make_room(self, inputs: Inputs) -> None:
        """Engines take only the shape that they were loaded with room for."""

    def _budget_left(self) -> MemoryBudget | None:
        """For the fallback, beside what this pipeline keeps on the GPU."""
        budget = self.runtime.budget
        stem = sum(weight.nbytes for weight in self.dit.stem.parameters())
        return budget and replace(budget, gpu=budget.gpu - stem - engine_bytes(self.dit))
