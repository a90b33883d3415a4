"""A pipeline on engines, and what becomes of a request that they do not fit."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt.running import EngineDit
from warmtalk.config.residency import ALL_RESIDENT, MemoryBudget
from warmtalk.config.settings import ResolvedSettings
from warmtalk.pipeline.core import DevicePipeline, Progress, Window, WindowState
from warmtalk.request.inputs import Inputs

log = logging.getLogger(__name__)


@dataclass
class EnginePipeline(DevicePipeline):
    load_fp8: Callable[[], Dit] | None = None  # with none, such a request is refused
    _fp8: DevicePipeline | None = field(default=None, init=False)
    _on_fp8: bool = field(default=False, init=False)  # the latest job

    def describe(self) -> str:
        return self._fp8.describe() if self._fp8 and self._on_fp8 else super().describe()

    def is_loaded_for(self, settings: ResolvedSettings, speakers: int) -> bool:
        return isinstance(self.dit, EngineDit) and not self.dit.spec.why_unsupported(settings, speakers)

    def windows(
        self,
        inputs: Inputs,
        resume: WindowState | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> Iterator[Window]:
        if self.is_loaded_for(inputs.settings, inputs.speakers):
            self._on_fp8 = False
            return super().windows(inputs, resume, on_progress)
        if isinstance(self.dit, EngineDit):
            if self.load_fp8 is None:
                self.dit.spec.require(inputs.settings, inputs.speakers)
            why = self.dit.spec.why_unsupported(inputs.settings, inputs.speakers)
            log.warning("The TensorRT engines %s, so this job runs on the fp8 backend.", why)
        self._fp8, self._on_fp8 = self._fp8 or self._load(inputs), True
        return self._fp8.windows(inputs, resume, on_progress)

    def _load(self, inputs: Inputs) -> DevicePipeline:
        assert self.load_fp8
        budget = self._budget_left()
        if isinstance(self.dit, EngineDit) and budget and budget.choose(inputs.workload) != ALL_RESIDENT:
            log.warning("The GPU has no room for both backends, so the engines are unloaded until the next start.")
            self.dit, self._replay = Dit("fp8", self.dit.stem, [], [], self.dit.dtype), None
            gc.collect()
            budget = self._budget_left()
        dit = self.load_fp8()
        parts = self.profile, self.device, self.encoders, dit, self.encode, self.decode, self.checkpoint_for
        return DevicePipeline(*parts, runtime=replace(self.runtime, backend="fp8", engines=None, budget=budget))

    def _make_room(self, inputs: Inputs) -> None:
        """Engines take only the shape that they were loaded with room for."""

    def _budget_left(self) -> MemoryBudget | None:
        """For `fp8`, beside what this pipeline keeps on the GPU."""
        budget, engines = self.runtime.budget, self.dit.bytes if isinstance(self.dit, EngineDit) else 0
        stem = sum(weight.nbytes for weight in self.dit.stem.parameters())
        return budget and replace(budget, gpu=budget.gpu - stem - engines)
