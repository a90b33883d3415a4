"""How the models are loaded and run: everything that outlives a request."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from warmtalk.config.limits import DEFAULT_LIMITS, Limits
from warmtalk.config.settings import Size, check_choice, check_range, check_window
from warmtalk.config.workspace import Workspace
from warmtalk.errors import InputError
from warmtalk.weights.layout import MULTI_ADAPTER

BackendName = Literal["auto", "reference", "fp8", "tensorrt"]
AttentionName = Literal["auto", "hopper", "cudnn", "xformers", "flash-attn", "sdpa"]

FULL_SIZES = ("832x448", "448x832", "640x640")
TINY_SIZES = ("48x32", "32x48", "32x32")
GPU_COUNTS = (1, 2, 4, 8)
FIRST_WITH_FP8 = (8, 9)  # compute capability
NEARLY_SQUARE = 1.15  # the longer side over the shorter


@dataclass(frozen=True, kw_only=True)
class Profile:
    workspace: Path = Path("workspace")
    weights: Path | None = None  # the published files; by default the workspace's weights/
    tiny: bool = False  # small stand-in weights that run on any CPU, and make coloured noise
    stand_in: bool = False  # full-size stand-in weights, made on the GPU, for measuring a machine
    lora_scale: float = 1.0  # 0 leaves the step-distillation LoRA out
    loras: tuple[str, ...] = ()  # further LoRAs, each PATH or PATH:STRENGTH
    two_speakers: bool = False  # also restore the adapter for two speakers

    backend: BackendName = "auto"
    attention: AttentionName = "auto"
    compile: bool = True  # our compiled kernels; without them, the plain functions that they equal
    cuda_graphs: bool = False
    gpu_memory_gb: float | None = None  # the most that PyTorch may take
    gpus: int = 1  # that share the work on each clip

    sizes: tuple[str, ...] = ()  # what a request's size defaults to, and what a server warms
    window: int = 81
    motion_frames: int = 9
    first_window: int | None = None  # a shorter first window, for an earlier first picture
    limits: Limits = DEFAULT_LIMITS

    def __post_init__(self) -> None:
        object.__setattr__(self, "workspace", _expanded(self.workspace))
        object.__setattr__(self, "weights", self.weights and _expanded(self.weights))
        object.__setattr__(self, "loras", tuple(map(str, self.loras)))
        check_choice("backend", self.backend, get_args(BackendName))
        check_choice("attention", self.attention, get_args(AttentionName))
        check_range("lora_scale", self.lora_scale, 0, 4)
        for path, strength in map(_parse_lora, self.loras):
            check_range(f"the strength of the LoRA {path}", strength, -4, 4)
        check_range("gpu_memory_gb", self.gpu_memory_gb, 1)
        check_window(self.window, self.motion_frames)
        check_window(self.first_window, self.motion_frames, "first_window")
        for size in self.sizes:
            Size.parse(size)
        if self.tiny and self.stand_in:
            raise InputError("tiny and stand_in are two sizes of stand-in weights: choose one.")
        if type(self.gpus) is not int or self.gpus not in GPU_COUNTS:
            raise InputError(f"gpus must be 1, 2, 4 or 8, not {self.gpus!r}.")
        if self.gpus > 1 and (self.backend == "tensorrt" or self.cuda_graphs):
            raise InputError(f"{'cuda_graphs' if self.cuda_graphs else 'The tensorrt backend'} needs gpus to be 1.")

    @property
    def home(self) -> Path:
        """The part of the workspace in use. Stand-ins live apart, so that they can never pass for the real weights."""
        return self.workspace / ("tiny" if self.tiny else "stand-in" if self.stand_in else "")

    @property
    def paths(self) -> Workspace:
        return Workspace(self.home)

    @property
    def weights_folder(self) -> Path:
        return self.weights or self.paths.weights

    @property
    def has_two_speakers(self) -> bool:
        """Whether the adapter for two speakers is there to be loaded."""
        drawn = self.weights is None and (self.tiny or self.stand_in) and not self.weights_folder.exists()
        return drawn or (self.weights_folder / MULTI_ADAPTER).is_file()

    @property
    def extra_loras(self) -> list[tuple[Path, float]]:
        """The files that are merged after the step-distillation LoRA, in order, each with its strength."""
        return [(path, strength) for path, strength in map(_parse_lora, self.loras) if strength]

    @property
    def default_sizes(self) -> list[Size]:
        sizes = [Size.parse(size) for size in self.sizes or (TINY_SIZES if self.tiny else FULL_SIZES)]
        # Engines take only the area that they were built for.
        return [size for size in sizes if self.backend != "tensorrt" or math.prod(size) == math.prod(sizes[0])]

    def size_for(self, picture: Size) -> Size:
        """The first size that lies the way the picture does, or else the one nearest to its shape."""

        def slant(size: Size) -> float:
            return math.log(size.width / size.height)

        def lies(size: Size) -> float:
            return 0 if abs(slant(size)) < math.log(NEARLY_SQUARE) else math.copysign(1, slant(size))

        alike = (size for size in self.default_sizes if lies(size) == lies(picture))
        return next(alike, min(self.default_sizes, key=lambda size: abs(slant(size) - slant(picture))))


def _parse_lora(text: str) -> tuple[Path, float]:
    """What follows the last colon is the strength, if it looks like a number: a path may have colons of its own."""
    match = re.fullmatch(r"(.*):\s*([-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+))\s*", text)
    path, strength = (match[1], float(match[2].replace(",", "."))) if match else (text, 1.0)
    if not path.strip() or "\0" in path:
        raise InputError(f"a LoRA must be PATH or PATH:STRENGTH, not {text!r}.")
    return _expanded(path), strength


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises on an unknown ~user)
