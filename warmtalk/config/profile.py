"""How the models are loaded and run: everything that outlives a request."""

import math
import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from warmtalk.config.attention import ATTENTION_SPECS, AttentionName
from warmtalk.config.geometry import MAX_WINDOW, Size
from warmtalk.config.limits import DEFAULT_LIMITS, Limits
from warmtalk.config.models import MODELS, LayoutName, ModelName, ModelSpec
from warmtalk.config.options import Validated, option
from warmtalk.config.precision import EightBitFormat
from warmtalk.config.weight_files import FOUND_FORMAT, NO_FILES, WeightFiles
from warmtalk.config.workspace import Workspace
from warmtalk.errors import InputError, WeightsError
from warmtalk.system.records import read_record

WeightsKind = Literal["published", "stand-in", "tiny"]
BackendName = Literal["auto", "reference", "int8", "fp8", "tensorrt"]
TENSORRT: BackendName = "tensorrt"

FULL_SIZES = ("832x448", "448x832", "640x640")
TINY_SIZES = ("48x32", "32x48", "32x32")
FACE_SIZE, TINY_FACE_SIZE = "512x512", "64x64"
# A dub's source holds all but the mouth in place, so it needs less context. Attention is quadratic in the window.
FACE_WINDOW, FACE_MOTION_FRAMES = 49, 5
GPU_COUNTS = (1, 2, 4, 8)
NEARLY_SQUARE = 1.15  # the longer side over the shorter

_file_only = partial(option, has_flag=False)


class _ModelDefault(int):
    """A length that the model chose, so that `replace(profile, model=…)` lets the other model choose again."""


def expand_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises on an unknown ~user)


def _parse_lora(text: str) -> tuple[Path, float]:
    """What follows the last colon is the strength, if it looks like a number: a path may have colons of its own."""
    match = re.fullmatch(r"(.*):\s*([-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+))\s*", text)
    path, strength = (match[1], float(match[2].replace(",", "."))) if match else (text, 1.0)
    if not path.strip() or "\0" in path:
        raise InputError(f"a LoRA must be PATH or PATH:STRENGTH, not {text!r}.")
    if abs(strength) > 4:
        raise InputError(f"the strength of the LoRA {path} must be a number from -4 to 4, not {strength}.")
    return expand_home(path), strength


@dataclass(frozen=True, kw_only=True)
class Profile(Validated):
    """Each field is a key of the profile's file. Those with a flag have a WARMTALK_* variable too."""

    model: ModelName = option("infinitetalk", "Which model to run; flashtalk was trained for live video.")
    workspace: Path = option(Path("workspace"), "The folder for weights, prepared files and jobs.")
    weights: Path | None = option(
        None, "A folder of weights: the published files, or ComfyUI's models.", when_unset="the workspace's"
    )
    files: WeightFiles = _file_only(NO_FILES, "A file of your own for any part of the model.")
    tiny: bool = option(False, "Small stand-in weights that run on any CPU. The video is coloured noise.")
    stand_in: bool = option(False, "Full-size stand-in weights, for timing a GPU. The video is coloured noise.")
    lora_scale: float = option(1.0, "The step-distillation LoRA's strength; 0 leaves it out.", minimum=0, maximum=4)
    loras: tuple[str, ...] = option(
        (), "A further LoRA, as PATH or PATH:STRENGTH.", check=_parse_lora, flag="--lora", metavar="PATH"
    )
    two_speakers: bool = option(False, "Also restore the adapter for two speakers.")
    face_detector: Path | None = option(None, "The face detector's ONNX file.", when_unset="the workspace's")

    backend: BackendName = option("auto", "How the transformer runs; auto takes the best that works here.")
    attention: AttentionName = option("auto", "The self-attention kernel; auto takes the fastest that works here.")
    max_layer_error: float = _file_only(
        0.1, "The relative error that 8 bits may cost a layer before it is promoted.", minimum=0, maximum=1
    )
    compile: bool = _file_only(True, "Use the compiled kernels, and not their plain PyTorch equivalents.")
    cuda_graphs: bool = _file_only(False, "Replay each forward pass as a CUDA graph.")
    gpu_memory_gb: float | None = _file_only(
        None, "The most GPU memory to take, with CUDA's own.", minimum=1, when_unset="all that is free"
    )
    gpus: int = option(1, "Split each clip across 2, 4 or 8 of this machine's GPUs.")

    sizes: tuple[str, ...] = _file_only(
        (),
        "The sizes that a server warms up. A picture gets the first with the same orientation.",
        check=Size.parse,
        when_unset=", ".join(FULL_SIZES),
    )
    window: int = _file_only(
        None,
        "Frames generated at once: 4k + 1.",
        minimum=5,
        maximum=MAX_WINDOW,
        when_unset="81, flashtalk's 33, or for a face 49",
    )
    motion_frames: int = _file_only(
        None,
        "Frames that a window takes over from the one before: 4k + 1.",
        minimum=1,
        maximum=MAX_WINDOW,
        when_unset="9, or 5 for flashtalk or a face",
    )
    first_window: int | None = _file_only(
        None,
        "A shorter first window, so that the first frames arrive sooner: 4k + 1.",
        minimum=5,
        maximum=MAX_WINDOW,
        when_unset="as the window",
    )
    limits: Limits = _file_only(DEFAULT_LIMITS, "The largest inputs that are accepted.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "workspace", expand_home(self.workspace))
        object.__setattr__(self, "weights", expand_home(self.weights) if self.weights else None)
        object.__setattr__(self, "face_detector", expand_home(self.face_detector) if self.face_detector else None)
        object.__setattr__(self, "loras", tuple(map(str, self.loras)))
        unset = [name for name in ("window", "motion_frames") if isinstance(getattr(self, name), _ModelDefault | None)]
        super().__post_init__()
        model = self.model_spec
        for name in unset:
            object.__setattr__(self, name, _ModelDefault(getattr(model, name)))
        model.check_windows(self.window, self.first_window, self.motion_frames)
        if self.two_speakers:
            model.check_two_speakers("two_speakers")
        if not model.adapter and (self.files.adapter or self.files.two_speaker_adapter):
            raise InputError(f"files names an adapter, and {model.name} takes none.", "files")
        if not model.distillation_lora and self.lora_scale not in (0, 1):
            raise InputError(f"lora_scale has no effect on {model.name}, which needs no LoRA.", "lora_scale")
        if self.tiny and self.stand_in:
            raise InputError("tiny and stand_in are two sizes of stand-in weights: choose one.", "stand_in")
        if self.gpus not in GPU_COUNTS:
            raise InputError(f"gpus must be 1, 2, 4 or 8, not {self.gpus!r}.", "gpus")
        if self.gpus > 1 and (self.needs_engines or self.cuda_graphs):
            culprit = "cuda_graphs" if self.cuda_graphs else "The tensorrt backend"
            raise InputError(f"{culprit} needs gpus to be 1.", "gpus")
        if self.cuda_graphs and self.attention != "auto" and not ATTENTION_SPECS[self.attention].recordable:
            raise InputError(f"cuda_graphs cannot record the {self.attention} attention.", "attention")

    @property
    def model_spec(self) -> ModelSpec:
        return MODELS[self.model]

    @property
    def needs_engines(self) -> bool:
        """TensorRT was asked for by name, so no other backend takes the requests that its engines do not fit."""
        return self.backend == TENSORRT

    @property
    def named_format(self) -> EightBitFormat | None:
        """That of the backend, if an 8-bit one was asked for by name."""
        formats: dict[str, EightBitFormat] = {"int8": "int8", "fp8": "fp8", TENSORRT: "fp8"}
        return formats.get(self.backend)

    @property
    def weights_kind(self) -> WeightsKind:
        return "tiny" if self.tiny else "stand-in" if self.stand_in else "published"

    @property
    def uses_stand_ins(self) -> bool:
        return self.tiny or self.stand_in

    @property
    def layout_name(self) -> LayoutName:
        """Full-size stand-ins have the published weights' shapes."""
        return "tiny" if self.tiny else "published"

    @property
    def home(self) -> Path:
        """The part of the workspace in use. Stand-ins are kept apart, so that they never pass for real weights."""
        return self.workspace if self.weights_kind == "published" else self.workspace / self.weights_kind

    @property
    def paths(self) -> Workspace:
        return Workspace(self.home, self.model)

    @property
    def weights_folder(self) -> Path:
        return self.weights or self.paths.weights

    @property
    def found_weights(self) -> dict[str, Any]:
        """A restore's record of the user's own files. Empty for the published layout, and before a restore."""
        record = read_record(self.paths.found_weights, FOUND_FORMAT)
        is_whole = {"folder", "is_searched", "named", "sought", "parts"} <= record.keys()
        return record if is_whole and record["folder"] == str(self.weights_folder.resolve()) else {}

    @property
    def own_files(self) -> dict[str, Path]:
        """By part: those that `files` names, and those that a restore found in the weights folder."""
        record = self.found_weights
        found = {part: Path(it["path"]) for part, it in record.get("parts", {}).items() if part not in record["named"]}
        return found | self.files.named

    @property
    def download_folder(self) -> Path:
        """Where the published files are kept. Another program's folder is never written to."""
        return self.paths.weights if self.found_weights.get("is_searched") else self.weights_folder

    @property
    def draws_weights(self) -> bool:
        """Whether stand-ins can be drawn as they are read, with no files."""
        return self.uses_stand_ins and self.weights is None and not self.files.named

    @property
    def has_two_speakers(self) -> bool:
        """Whether the adapter for two speakers can be loaded."""
        adapter = self.model_spec.two_speaker_adapter
        if adapter is None:
            return False
        is_drawn = self.draws_weights and not self.weights_folder.exists()
        return is_drawn or self.own_files.get("two_speaker_adapter", self.download_folder / adapter).is_file()

    @property
    def distillation_strength(self) -> float:
        return float(self.lora_scale) if self.model_spec.distillation_lora else 0.0

    @property
    def extra_loras(self) -> list[tuple[Path, float]]:
        """The files that are merged after the step-distillation LoRA, in order, each with its strength."""
        return [(path, strength) for path, strength in map(_parse_lora, self.loras) if strength]

    @property
    def default_sizes(self) -> list[Size]:
        sizes = [Size.parse(size) for size in self.sizes or (TINY_SIZES if self.tiny else FULL_SIZES)]
        # Engines take only the area that they were built for.
        return [size for size in sizes if not self.needs_engines or math.prod(size) == math.prod(sizes[0])]

    @property
    def largest_size(self) -> Size:
        return max(self.default_sizes, key=math.prod)

    def for_faces(self) -> "Profile":
        """With the size and the window for `region` face, unless this profile has chosen its own window."""
        profile = replace(self, sizes=(TINY_FACE_SIZE if self.tiny else FACE_SIZE,))
        is_default = isinstance(self.window, _ModelDefault) and isinstance(self.motion_frames, _ModelDefault)
        if is_default and not (self.model_spec.has_fixed_window or self.first_window):
            return replace(profile, window=FACE_WINDOW, motion_frames=FACE_MOTION_FRAMES)
        return profile

    def size_for(self, picture: Size) -> Size:
        """The first size with the picture's orientation, or else the one with the nearest aspect ratio."""

        def log_aspect(size: Size) -> float:
            return math.log(size.width / size.height)

        def orientation(size: Size) -> float:
            return 0 if abs(log_aspect(size)) < math.log(NEARLY_SQUARE) else math.copysign(1, log_aspect(size))

        matching = (size for size in self.default_sizes if orientation(size) == orientation(picture))
        return next(matching, min(self.default_sizes, key=lambda size: abs(log_aspect(size) - log_aspect(picture))))


def check_weights_folder(profile: Profile) -> None:
    """Loading would find this out too, but only after torch's import. The usual cause is another working folder."""
    if profile.face_detector and not os.path.isfile(profile.face_detector):  # noqa: PTH113
        raise WeightsError(f"There is no face detector at {profile.face_detector}: check --face-detector.")
    folder = profile.weights_folder.absolute()
    if os.path.isdir(folder):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return
    if profile.weights:
        raise WeightsError(f"There is no folder of weights at {folder}: check --weights.")
    if profile.weights_kind != "published":  # stand-ins need no files
        return
    kind = next((kind for kind in ("tiny", "stand-in") if os.path.isdir(profile.workspace / kind)), None)  # noqa: PTH112
    if kind:
        raise WeightsError(
            f"There are no weights in {folder}: add --{kind} for the stand-ins in this workspace, "
            "or fetch the published ones with `warmtalk restore`."
        )
    raise WeightsError(
        f"There are no weights in {folder}: name a restored workspace with --workspace, "
        "or if you have none, make one with `warmtalk restore`."
    )
