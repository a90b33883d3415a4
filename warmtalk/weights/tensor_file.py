"""A file of weights, by its tensors' names and shapes, and the check that they are those of the model."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from warmtalk.errors import WeightsError, abbreviate
from warmtalk.weights.layout import Shapes
from warmtalk.weights.transfer import upload

log = logging.getLogger(__name__)

# Under any prefix, such a name belongs to a quantisation or an unmerged LoRA.
_MODIFIER = re.compile(r"scale|zero|quant|lora|\.(alpha|diff(_[bm])?|set_weight)$")
HARMLESS_BUFFERS = (".position_ids", ".num_batches_tracked")


@dataclass(frozen=True)
class Tensors:
    """A file whose names and shapes are known, and whose values are read when asked for."""

    file: str
    shapes: Shapes
    read: Callable[[str], Tensor]
    read_onto: Callable[[str, torch.device], Tensor] | None = None  # where that is faster than by way of `read`
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a safetensors header
    dtypes: Mapping[str, str] = field(default_factory=dict)  # by stored name, in such a header's words

    def load(self, name: str, device: torch.device) -> Tensor:
        return self.read_onto(name, device) if self.read_onto else upload(self.read(name), device)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise WeightsError(f"{self.file} lacks the tensor {name}.")
        return self.shapes[name]

    def count(self, prefix: str) -> int:
        """How many numbered layers there are under `prefix`."""
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.shapes)
        return max((int(number[1]) + 1 for number in numbers if number), default=1)

    def require(self, expected: Shapes, unused: str | None = None) -> None:
        """Fail on a missing or misshapen tensor, and on an unknown one that may change what a layer means.

        Warn of any other, unless it matches the pattern `unused`.
        """
        if missing := [name for name in expected if name not in self.shapes]:
            raise WeightsError(f"{self.file} lacks the tensor {abbreviate(missing)}.")
        for name, shape in expected.items():
            if self.shapes[name] != shape:
                raise WeightsError(f"{name} in {self.file} has the shape {self.shapes[name]}, not {shape}.")
        unknown = [
            name
            for name in self.shapes
            if not (name in expected or name.endswith(HARMLESS_BUFFERS) or (unused and re.match(unused, name)))
        ]
        modules = {name.partition(".")[0] for name in expected}
        if unapplied := [name for name in unknown if name.partition(".")[0] in modules or _MODIFIER.search(name)]:
            raise WeightsError(
                f"{self.file} has the tensor {abbreviate(unapplied)}, which changes the model and cannot be applied."
            )
        if unknown:
            log.warning("%s has the unknown tensor %s, which is left unused.", self.file, abbreviate(unknown))
